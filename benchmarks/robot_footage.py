"""Wraps video files in a LeRobot dataset, one episode for each."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import av
import numpy as np

FPS = 30
JOINTS = 6
TASK = "pick and place"
PATHS = {
    "v3.0": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
    "v2.1": {
        "data_path": "data/episode_{episode_index:06d}.parquet",
        "video_path": "videos/{video_key}/episode_{episode_index:06d}.mp4",
    },
}


def cameras(count: int) -> list[str]:
    return [f"observation.images.camera{number}" for number in range(count)]


def video(root: Path, camera: str, episode: int, version: str = "v3.0") -> Path:
    return _path(root, version, "video_path", episode, camera)


def wrap(root: Path, episodes: list[list[Path]], version: str = "v3.0") -> None:
    """Each episode has a file for each camera, at 30 frames a second. They are only linked."""
    shapes = {path: _shape(path) for path in {files[0] for files in episodes}}
    lengths = np.array([shapes[files[0]][0] for files in episodes])
    starts, keys = np.cumsum(lengths) - lengths, cameras(len(episodes[0]))
    for episode, files in enumerate(episodes):
        frames = np.arange(lengths[episode])
        joints = list(np.sin(frames[:, None] + np.arange(JOINTS), dtype=np.float32))
        columns: dict[str, Any] = {
            "action": joints,
            "observation.state": joints,
            "timestamp": (frames / FPS).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full_like(frames, episode),
            "index": starts[episode] + frames,
            "task_index": 0 * frames,
        }
        _write(columns, _path(root, version, "data_path", episode))
        for key, file in zip(keys, files, strict=True):
            video(root, key, episode, version).symlink_to(file.resolve())

    features = {
        key: {"dtype": str(rows[0].dtype), "shape": list(rows[0].shape) or [1], "names": None}
        for key, rows in columns.items()
    }
    shape = [*shapes[episodes[0][0]][1:], 3]
    for key in keys:
        features[key] = {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}
    totals = {"total_episodes": len(lengths), "total_frames": int(lengths.sum()), "total_tasks": 1}
    info = {"codebase_version": version, "fps": FPS, "features": features} | totals | PATHS[version]
    meta = root / "meta"
    (meta / "episodes/chunk-000").mkdir(parents=True)
    (meta / "info.json").write_text(json.dumps(info))
    if version == "v2.1":
        (meta / "tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": TASK}))
        lines = ({"episode_index": n, "length": int(length)} for n, length in enumerate(lengths))
        (meta / "episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return
    tasks = import_module("pandas").DataFrame({"task_index": [0]}, index=[TASK])
    tasks.to_parquet(meta / "tasks.parquet")
    numbers = np.arange(len(lengths))
    listed: dict[str, Any] = {"episode_index": numbers, "length": lengths}
    listed["dataset_from_index"] = starts
    listed["dataset_to_index"] = starts + lengths
    for kind in ["data", *(f"videos/{key}" for key in keys)]:
        listed |= {f"{kind}/chunk_index": 0 * numbers, f"{kind}/file_index": numbers}
        listed[f"{kind}/from_timestamp"] = np.zeros(len(lengths))
    _write(listed, meta / "episodes/chunk-000/file-000.parquet")


def _path(root: Path, version: str, kind: str, episode: int, camera: str = "") -> Path:
    places = {"chunk_index": 0, "file_index": episode, "episode_index": episode}
    path = root / PATHS[version][kind].format(video_key=camera, **places)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _shape(path: Path) -> tuple[int, int, int]:
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        return stream.frames, stream.height, stream.width


def _write(columns: dict[str, Any], path: Path) -> None:
    import_module("pyarrow.parquet").write_table(import_module("pyarrow").table(columns), path)
