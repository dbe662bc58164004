"""`read_frames` gives the right frames of any ordinary video."""

import platform
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import oomless
import pytest
from helpers import JOBS, call
from videos import H264, decode_all, remux, write_kinds, write_video

WHEEL_FFMPEG = Path(__file__).parents[1] / "benchmarks" / "wheel_ffmpeg.py"
# torchcodec loses or misplaces frames of these, so they are compared with playing the whole file.
BEYOND_TORCHCODEC = {"h264.avi", "mpeg4.avi", "h264.ts", "h264-stripes.mp4"}
# On other processors swscale rounds differently.
LEVELS = 0 if platform.machine() == "x86_64" else 3


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    return {path.name: path for path in write_kinds(tmp_path_factory.mktemp("videos"))}


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(np.asarray(a, np.int16) - np.asarray(b)).max()


def test_frames_equal_torchcodecs_by_index_and_by_time(kinds, tmp_path):
    paths = [path for name, path in kinds.items() if name not in BEYOND_TORCHCODEC]
    environment = runpy.run_path(WHEEL_FFMPEG)["environment"](tmp_path / "ffmpeg")
    peer = call(sys.executable, JOBS / "torchcodec_frames.py", *paths, env=environment)
    assert peer.returncode == 0, peer.stderr
    for path in paths:
        theirs = np.load(f"{path}.npz")
        count = len(theirs["frames"])
        assert distance(oomless.read_frames(path, range(count)), theirs["frames"]) <= LEVELS, path
        played = oomless.read_frames(path, timestamps=theirs["times"])
        assert distance(played, theirs["played"]) <= LEVELS, path
        with pytest.raises(IndexError, match=f"it has {count} frames"):
            oomless.read_frames(path, [count])


@pytest.mark.parametrize("name", sorted(BEYOND_TORCHCODEC))
def test_frames_without_usable_times_or_keyframes_equal_those_of_playing_the_file(kinds, name):
    frames, _ = decode_all(kinds[name])
    assert distance(oomless.read_frames(kinds[name], range(len(frames))), frames) <= LEVELS


def test_a_frame_does_not_depend_on_what_was_read_before_or_with_it(kinds):
    chance = random.Random(0)
    whole = {
        path: oomless.read_frames(path, range(len(decode_all(path)[1]))) for path in kinds.values()
    }
    for path, frames in whole.items():
        count = len(frames)
        for index in [*range(count), *reversed(range(count)), *range(0, count, 3)]:
            assert oomless.read_frames(path, [index])[0].equal(frames[index]), (path, index)
    for path in chance.choices(list(whole), k=600):
        count = len(whole[path])
        indices = chance.choices(range(-count, count), k=chance.choice([1, 2, 5, 40]))
        frames = oomless.read_frames(path, indices, threads=chance.choice([1, 3]))
        assert frames.equal(whole[path][indices]), (path, indices)


def test_threads_give_the_same_frames():
    path = write_video("large.mp4", frames=40, size=(240, 320), options=H264)
    indices = [39, 3, 3, 17, 25, 8, 31]
    frames = oomless.read_frames(path, indices, threads=4)
    assert distance(frames, decode_all(path)[0][indices]) <= LEVELS


@pytest.mark.parametrize("size", [(224, 224), (32, 48), (17, 5), (64, 31), (9, 96), (1, 1)])
def test_resized_frames_are_within_2_levels_of_torchvisions(kinds, size):
    from torchvision.transforms.v2.functional import resize

    for name in ("av1-lerobot.mp4", "h264-narrow.mp4", "h264-444.mp4", "turned-1.mp4"):
        native = oomless.read_frames(kinds[name], [0, 9])
        resized = oomless.read_frames(kinds[name], [0, 9], resize=size)
        assert distance(resized, resize(native, size, antialias=True)) <= 2, name
        assert distance(resized, resize(native.float(), size, antialias=True)) <= 0.6, name


def test_frames_are_a_plain_tensor_for_any_kind_of_list(kinds):
    import torch

    path = kinds["h264.mp4"]
    frames = oomless.read_frames(str(path), indices=[7, 3])
    assert (frames.dtype, frames.shape) == (torch.uint8, (2, 3, 64, 96))
    assert frames.is_contiguous()
    for indices in (np.array([7, 3]), torch.tensor([7, 3]), iter([np.int32(7), -21])):
        assert oomless.read_frames(path, indices).equal(frames)
    assert oomless.read_frames(path, []).shape == (0, 3, 64, 96)
    assert oomless.read_frames(path, [0], resize=8).shape == (1, 3, 8, 8)


def test_a_time_that_was_stored_in_32_bits_gives_its_own_frame(kinds):
    path, times = kinds["av1-lerobot.mp4"], np.arange(24, dtype=np.float32) / np.float32(30)
    assert (times < np.arange(24) / 30).any()
    assert oomless.read_frames(path, timestamps=times).equal(oomless.read_frames(path, range(24)))


def test_the_gr00t_adapter_gives_the_nearest_frames_with_channels_last(kinds):
    from oomless.integrations.gr00t import get_frames_by_indices, get_frames_by_timestamps

    path = str(kinds["h264-uneven.mp4"])
    frames, starts = decode_all(path)
    times = np.random.default_rng(0).uniform(-0.01, starts[-1] + 0.01, 40)
    nearest = np.abs(np.array(starts)[:, None] - times).argmin(axis=0)
    found = get_frames_by_timestamps(path, times, video_backend="decord", video_backend_kwargs={})
    assert isinstance(found, np.ndarray) and found.flags.c_contiguous and found.dtype == np.uint8
    assert distance(found, frames[nearest].transpose(0, 2, 3, 1)) <= LEVELS
    assert np.array_equal(get_frames_by_indices(path, nearest), found)


def test_a_stream_that_was_cut_within_a_group_starts_at_its_first_keyframe(kinds):
    path = remux(kinds["h264.mp4"], "cut.mkv", skip=3)
    assert oomless.read_frames(path, range(14)).equal(
        oomless.read_frames(kinds["h264.mp4"], range(10, 24))
    )


def test_joined_clips_of_two_sizes_come_at_the_size_of_the_first():
    clips = [write_video(Path(f"{n}.h264"), size=(64 * n, 96), options=H264) for n in (1, 2)]
    Path("joined.h264").write_bytes(b"".join(clip.read_bytes() for clip in clips))
    late, early = oomless.read_frames("joined.h264", [30, 6])
    assert early.equal(oomless.read_frames(clips[0], [6])[0])
    assert late.equal(oomless.read_frames(clips[1], [6], resize=(64, 96))[0])


def test_the_frames_decide_the_size_when_the_container_is_wrong(kinds):
    data = bytearray(kinds["h264.mp4"].read_bytes())
    size = data.rindex(b"avc1") + 28
    assert data[size : size + 4] == bytes([0, 96, 0, 64])
    data[size : size + 4] = bytes([0, 200, 0, 100])
    Path("wrong.mp4").write_bytes(data)
    assert oomless.read_frames("wrong.mp4", [5]).equal(oomless.read_frames(kinds["h264.mp4"], [5]))
