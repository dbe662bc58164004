"""Damaged datasets, odd ones and wrong arguments."""

import json
import random
import re
import shutil
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from oomless import LeRobotLoader
from robot_data import CODECS, SIDE, STILL, UP, change_table, write_dataset
from videos import packets, write_video

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    cameras = [*CODECS, STILL]
    folder = tmp_path_factory.mktemp
    return {name: write_dataset(folder("data"), name, cameras=cameras) for name in ("v2.1", "v3.0")}


@pytest.fixture(params=["v2.1"])
def data(originals, request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    original = originals[request.param]
    return replace(original, root=shutil.copytree(original.root, tmp_path / "data"))


def outcomes(data, **options):
    """For each frame in order, None if it was served rightly, or else its error."""
    batches = iter(LeRobotLoader(data.root, 1, shuffle=False, **options))
    found = []
    for _ in range(len(batches)):
        try:
            data.check(next(batches))
            found.append(None)
        except (ValueError, OSError) as error:
            found.append(str(error))
    return found


def edit_info(data, change):
    path = data.root / "meta/info.json"
    info = json.loads(path.read_text())
    change(info)
    path.write_text(json.dumps(info))


DAMAGE = {
    "No such file": lambda path: path.unlink(),
    "Git LFS pointer": lambda path: path.write_bytes(LFS_POINTER),
    "truncated|never finished": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "32 x 48.*resize=": lambda path: write_video(path, size=(32, 48)),
    "within tolerance_s": lambda path: write_video(path, times=range(100, 130)),
}


@pytest.mark.parametrize("words", DAMAGE)
@pytest.mark.parametrize(("episode", "frames"), [(0, range(13)), (2, range(21, 38))])
def test_a_bad_video_fails_only_its_own_batches_and_is_named(data, words, episode, frames):
    path = data.file(episode, UP)
    DAMAGE[words](path)
    found = outcomes(data)
    assert [row for row, error in enumerate(found) if error] == list(frames)
    for frame, row in enumerate(frames):
        assert found[row].startswith(f"episode {episode}, frame {frame}: ")
        assert str(path) in found[row] and re.search(words, found[row])


def test_a_corrupt_frame_does_not_fail_the_keyframe_before_it(data):
    path = data.file(1, UP)
    position, size = packets(path)[3]
    with path.open("r+b") as file:
        file.seek(position)
        file.write(b"\xff" * size)
    found = outcomes(data)
    assert [row for row, error in enumerate(found) if error] == [16]
    assert "episode 1, frame 3" in found[16] and "corrupt" in found[16]


def test_a_bad_row_fails_its_own_batch(data):
    change_table(data.file(0), "timestamp", lambda times: [times[0] + 0.003, *times[1:]])
    change_table(data.file(1), "task_index", lambda tasks: [9, *tasks[1:]])
    change_table(data.file(2), STILL, lambda stills: [{"bytes": b"?", "path": None}, *stills[1:]])
    data.rows = data.rows | {"timestamp": data.rows["timestamp"].clone()}
    data.rows["timestamp"][0] += 0.003
    errors = {row: error for row, error in enumerate(outcomes(data)) if error}
    assert list(errors) == [0, 13, 21]
    assert "episode 0, frame 0" in errors[0] and "tolerance_s" in errors[0]
    assert "episode_000001.parquet" in errors[13] and "task_index 9" in errors[13]
    assert "episode 2, frame 0" in errors[21] and "not a PNG" in errors[21]
    assert outcomes(data, tolerance_s=0.004)[0] is None


def shorten(path):
    pq.write_table(pq.read_table(path).slice(1), path)


def lose_a_value(path):
    change_table(path, "action", lambda rows: [*rows[:2], [None, *rows[2][1:]], *rows[3:]])


@pytest.mark.parametrize("data", ["v2.1", "v3.0"], indirect=True)
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(LFS_POINTER), "git lfs pull"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged or cut short"),
        (shorten, r"frames of episode \d, and the metadata says"),
        (lose_a_value, r"action has 5 values in episode \d, frame 2, and should have 6"),
    ],
)
def test_a_bad_table_is_refused_by_name(data, damage, words):
    damage(data.file(1))
    with pytest.raises(ValueError, match=f"{data.file(1).name}: .*{words}"):
        LeRobotLoader(data.root)


@pytest.mark.parametrize("data", ["v2.1", "v3.0"], indirect=True)
def test_random_damage_to_tables_and_metadata_gives_batches_or_a_plain_error(data):
    files = sorted(path for path in data.root.rglob("*.*") if path.suffix[1:2] in ("p", "j"))
    chance, refused = random.Random(0), 0
    for _ in range(150):
        path = chance.choice(files)
        original = path.read_bytes()
        damaged = bytearray(original)
        damaged[-1 - chance.randrange(min(len(damaged), 3000))] = chance.choice(b"\0\1\xff9-}")
        path.write_bytes(damaged)
        try:
            list(LeRobotLoader(data.root, exclude=[UP, SIDE], threads=1))
        except (ValueError, OSError):
            refused += 1
        path.write_bytes(original)
    assert 20 < refused < 150


@pytest.mark.parametrize("data", ["v2.1", "v3.0"], indirect=True)
def test_files_as_other_tools_save_them_give_the_same_batches(data):
    for path in data.root.glob("meta/*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    for folder in data.root.glob("meta/episodes/*"):
        (folder / "._file-000.parquet").write_bytes(b"\0\5\26\7")
    for number, compression in enumerate(["zstd", "gzip"]):
        table = pq.read_table(data.file(number))
        wider = table["action"].cast(pa.list_(pa.float64(), 6))
        table = table.drop_columns("action").append_column("action", wider)
        pq.write_table(table, data.file(number), compression=compression, data_page_version="2.0")
    assert not any(outcomes(data))


def test_tables_larger_than_memory_are_served_from_disk(data):
    wide = torch.rand(50, 100_000)
    for episode in range(4):
        rows = wide[data.rows["episode_index"] == episode].numpy()
        column = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
        table = pq.read_table(data.file(episode)).append_column("cloud", column)
        pq.write_table(table, data.file(episode), use_dictionary=False)
    data.rows = data.rows | {"cloud": wide}
    assert not any(outcomes(data, memory="48MiB", threads=1))


def test_a_camera_that_cannot_be_served_exactly_is_refused_by_name(data):
    edit_info(data, lambda info: info["features"][STILL].update(info={"is_depth_map": True}))
    with pytest.raises(ValueError, match=rf'{STILL} is depth.*exclude=\["{STILL}"\]'):
        LeRobotLoader(data.root)
    assert STILL not in next(iter(LeRobotLoader(data.root, exclude=[STILL])))
    edit_info(data, lambda info: info.update(codebase_version="v1.6"))
    with pytest.raises(ValueError, match=r"info\.json.*v3\.0 or v2\.1.*v1\.6"):
        LeRobotLoader(data.root)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"threads": -1}, "threads is -1"),
        ({"memory": "lots"}, "not a size"),
        ({"resize": (0, 3)}, "resize is"),
        ({"episodes": [4]}, "no episode 4: there are 4"),
        ({"episodes": []}, "no frames"),
        ({"exclude": ["wrist"]}, "no wrist to exclude"),
        ({"delta_timestamps": {"action": [0.01]}}, "0.01 is not a multiple of 1/30"),
        ({"delta_timestamps": {"action": [float("nan")]}}, "NaN is not a multiple"),
        ({"delta_timestamps": {"state": [0]}}, "must be of one of .*action"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
    ],
)
def test_a_wrong_argument_is_named(originals, options, words):
    with pytest.raises(ValueError, match=words):
        LeRobotLoader(originals["v3.0"].root, **options)
