"""Writes small LeRobot datasets with pyarrow and PyAV, and says what their batches should hold."""

import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from videos import decode_all, picture, write_video

FPS = 30
UP, SIDE, STILL = "observation.images.up", "observation.images.side", "observation.images.still"
TASKS = ["pick it up", "put it d\N{LATIN SMALL LETTER O WITH DIAERESIS}wn"]
# Groups of two, as LeRobot writes them, and longer ones with B-frames.
CODECS = {
    UP: {"codec": "libsvtav1", "options": {"g": "2"}},
    SIDE: {"options": {"x264-params": "keyint=7:bframes=2:b-adapt=0:scenecut=0"}},
}
PATHS = {
    "v3.0": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
    "v2.1": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/ep_{episode_index:06d}.mp4",
    },
}


@dataclass
class Written:
    root: Path
    version: str
    # Each feature's value in every row.
    rows: dict

    def file(self, number, camera=None):
        template = PATHS[self.version]["video_path" if camera else "data_path"]
        places = {"chunk_index": 0, "episode_chunk": 0, "file_index": number}
        path = self.root / template.format(video_key=camera, episode_index=number, **places)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def check(self, batch, windows=None):
        """The batch has exactly the keys, types, shapes and values that its indices call for."""
        index, episode = batch["index"], self.rows["episode_index"]
        first = torch.searchsorted(episode, episode[index])[:, None]
        last = torch.searchsorted(episode, episode[index], right=True)[:, None] - 1
        expected = {key: rows[index] for key, rows in self.rows.items()}
        for key, seconds in (windows or {}).items():
            wanted = index[:, None] + torch.tensor([round(time * FPS) for time in seconds])
            expected[key] = self.rows[key][wanted.clamp(first, last)]
            expected[f"{key}_is_pad"] = (wanted < first) | (wanted > last)
        assert batch.keys() == {*expected, "task"}
        assert batch["task"] == [TASKS[task] for task in expected["task_index"]]
        for key, value in expected.items():
            torch.testing.assert_close(batch[key], value, rtol=0, atol=0, msg=key)


def write_dataset(root, version="v3.0", lengths=(13, 8, 17, 12), size=(64, 96), cameras=CODECS):
    """In v3.0 each file holds two episodes. `STILL` among the cameras is kept as images."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    ends = np.cumsum(lengths)
    frame = np.arange(ends[-1]) - (ends - lengths)[episode]
    columns = {
        "action": np.random.default_rng(0).standard_normal((ends[-1], 6), np.float32),
        "next.done": frame == np.array(lengths)[episode] - 1,
        "timestamp": (frame / FPS).astype(np.float32),
        "frame_index": frame,
        "episode_index": episode,
        "index": np.arange(ends[-1]),
        "task_index": episode % len(TASKS),
    }
    features = {
        key: {"dtype": str(rows.dtype), "shape": list(rows.shape[1:]) or [1]}
        for key, rows in columns.items()
    }
    for key in cameras:
        features[key] = {"dtype": "image" if key == STILL else "video", "shape": [*size, 3]}
    written = Written(Path(root), version, {k: torch.from_numpy(v) for k, v in columns.items()})
    files = np.arange(len(lengths)) // (2 if version == "v3.0" else 1)

    frames = {key: [] for key in cameras}
    for number in map(int, np.unique(files)):
        rows = np.flatnonzero(files[episode] == number)
        table = {
            key: pa.array(list(column[rows]) if column.ndim > 1 else column[rows])
            for key, column in columns.items()
        }
        for key in cameras:
            if key == STILL:
                stills = [picture(row, size) for row in rows]
                table[key] = [{"bytes": png(still), "path": None} for still in stills]
                frames[key].append(np.stack(stills).transpose(0, 3, 1, 2) / np.float32(255))
            else:
                path = written.file(number, key)
                write_video(path, frames=len(rows), size=size, seed=number, **CODECS[key])
                frames[key].append(decode_all(path)[0])
        pq.write_table(pa.table(table), written.file(number), row_group_size=15)
    written.rows |= {key: torch.from_numpy(np.concatenate(frames[key])) for key in cameras}

    meta = written.root / "meta"
    meta.mkdir()
    info = {"codebase_version": version, "fps": FPS, "features": features, **PATHS[version]}
    (meta / "info.json").write_text(json.dumps(info))
    if version == "v2.1":
        lines(meta / "tasks.jsonl", ({"task_index": n, "task": t} for n, t in enumerate(TASKS)))
        listed = ({"episode_index": n, "length": length} for n, length in enumerate(lengths))
        lines(meta / "episodes.jsonl", listed)
        return written
    tasks = {"task_index": range(len(TASKS)), "__index_level_0__": TASKS}
    pq.write_table(pa.table(tasks), meta / "tasks.parquet")
    starts = ends - lengths
    listed = {"episode_index": range(len(ends)), "dataset_from_index": starts}
    listed["dataset_to_index"] = ends
    for kind in ["data", *(f"videos/{key}" for key in cameras)]:
        listed |= {f"{kind}/chunk_index": 0 * files, f"{kind}/file_index": files}
        listed[f"{kind}/from_timestamp"] = (starts - starts[2 * files]) / FPS
    (meta / "episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.table(listed), meta / "episodes/chunk-000/file-000.parquet")
    return written


def png(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "png")
    return encoded.getvalue()


def lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))


def change_table(path, key, change):
    table = pq.read_table(path).to_pydict()
    table[key] = change(table[key])
    pq.write_table(pa.table(table), path)
