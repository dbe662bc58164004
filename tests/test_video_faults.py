"""A bad video is an error that names it. Reading is safe in workers, and leaks nothing."""

import json
import os
import random
import socket
import sys
import time
from pathlib import Path

import av
import oomless
import pytest
from helpers import JOBS, call
from videos import H264, KINDS, packets, write_video

FRAMES = range(24)
FAST_START = {"container": {"movflags": "faststart"}}


def write(name, **more):
    return write_video(Path(name), **KINDS[name] | more)


def overwrite(path, position, data):
    old = path.read_bytes()
    path.write_bytes(old[:position] + data + old[position + len(data) :])


def refused_frames(path, whole):
    """Reads each frame alone. Those that are given must be right."""
    refused = []
    for index, frame in enumerate(whole):
        try:
            assert oomless.read_frames(path, [index])[0].equal(frame), index
        except ValueError as error:
            assert f"frame {index} of {path}" in str(error)
            refused.append(index)
    return refused


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("h264.mp4", {}),
        ("av1-lerobot.mp4", FAST_START),
        ("h264-fragments.mp4", {}),
        ("vp9.webm", {}),
        ("mpeg4.avi", {}),
    ],
)
def test_a_truncated_video_is_refused(name, more):
    path = write(name, **more)
    os.truncate(path, sum(packets(path)[15]) - 3)
    with pytest.raises(ValueError, match=f"frame 2 of {name}: it is truncated"):
        oomless.read_frames(path, [2])


@pytest.mark.parametrize("name", ["av1-lerobot.mp4", "h264.mp4", "hevc-open.mp4", "mpeg4.mp4"])
def test_a_hole_spoils_only_the_frames_that_are_built_on_it(name):
    path = write(name, size=(128, 192), frames=24)
    whole = oomless.read_frames(path, FRAMES)
    position, size = max(packets(path)[11:16], key=lambda packet: packet[1])
    overwrite(path, position + size // 2, bytes(24))
    refused = refused_frames(path, whole)
    assert refused and 0 not in refused
    with pytest.raises(ValueError, match="corrupt"):
        oomless.read_frames(path, FRAMES)


def test_a_b_frame_is_refused_when_a_later_frame_that_it_needs_was_concealed():
    path = write("h264.mp4", size=(128, 192))
    whole = oomless.read_frames(path, FRAMES)
    # The second packet is frame 4. Its slice is made to end early, and filler takes the rest.
    position, size = packets(path)[1]
    kept = size // 3
    overwrite(path, position, (kept - 4).to_bytes(4, "big"))
    filler = b"\x0c" + b"\xff" * (size - kept - 6) + b"\x80"
    overwrite(path, position + kept, len(filler).to_bytes(4, "big") + filler)
    assert refused_frames(path, whole) == list(range(1, 10))


@pytest.mark.parametrize("name", ["vp9.webm", "h264-audio.mkv", "mpeg4-plain.avi"])
def test_lost_packets_do_not_renumber_the_frames_after_them(name):
    path = write(name)
    whole = oomless.read_frames(path, FRAMES)
    start, end = packets(path)[9][0] - 8, packets(path)[12][0] - 8
    overwrite(path, start, bytes(end - start))
    assert {9, 10, 11} <= set(refused_frames(path, whole))


def test_random_damage_never_crashes_prints_or_spoils_another_file(capfd):
    chance, level = random.Random(0), av.logging.get_level()
    for name in ("av1.mkv", "h264.mp4", "h264.ts", "hevc-open.mp4", "vp9.webm", "mpeg4.avi"):
        path = write(name)
        whole, damaged = oomless.read_frames(path, FRAMES), Path(f"damaged-{name}")
        capfd.readouterr()
        for _ in range(40):
            damaged.write_bytes(path.read_bytes())
            position = chance.randrange(path.stat().st_size)
            overwrite(damaged, position, chance.randbytes(chance.choice([1, 4, 200])))
            try:
                oomless.read_frames(damaged, [0, 13, -1], resize=16)
            except (ValueError, IndexError) as error:
                assert damaged.name in str(error)
            assert oomless.read_frames(path, [1, 13]).equal(whole[[1, 13]])
        assert capfd.readouterr() == ("", "")
    assert av.logging.get_level() == level


def test_what_is_not_a_video_is_named():
    Path("pointer.mp4").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    Path("page.mp4").write_text("<html>Sign in</html>")
    Path("empty.mp4").touch()
    os.mkfifo("pipe.mp4")
    for name, words in {
        "pointer.mp4": "git lfs pull",
        "page.mp4": "not a video",
        "empty.mp4": "empty",
        "pipe.mp4": "pipe",
        ".": "folder",
    }.items():
        with pytest.raises(ValueError, match=f"frame 0 of {name}: .*{words}"):
            oomless.read_frames(name, [0])
    with pytest.raises(FileNotFoundError, match=r"frame 3 of missing\.mp4"):
        oomless.read_frames("missing.mp4", [3])


def test_no_url_or_playlist_is_followed():
    write_video("other.mp4")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/video.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        Path("list.m3u8").write_text(playlist)
        Path("list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
        for path in (url, "list.m3u8", "list.mp4"):
            with pytest.raises(ValueError, match=r"only local files|not a video"):
                oomless.read_frames(path, [0])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert len(oomless.read_frames(Path("other.mp4").rename("http:50% é.mp4"), [0])) == 1


def test_a_request_that_makes_no_sense_is_refused():
    path = write_video("a.mp4")
    for arguments, error, words in [
        ({"indices": [24]}, IndexError, "a.mp4: index 24 is out of range"),
        ({"indices": [-25]}, IndexError, "index -25"),
        ({"timestamps": [0.8]}, IndexError, "a.mp4: it has no frame at 0.8 s"),
        ({"timestamps": [-0.001]}, IndexError, "from 0 s to 0.8 s"),
        ({"timestamps": [0.9], "nearest": True}, IndexError, "0.9 s"),
        ({"timestamps": [float("nan")]}, IndexError, "NaN"),
        ({}, ValueError, "either indices or timestamps"),
        ({"indices": [0], "timestamps": [0]}, ValueError, "either"),
        ({"indices": [0.5]}, TypeError, "integer"),
        ({"indices": 3}, TypeError, "give a list"),
        ({"indices": [True, False]}, TypeError, "mask"),
        ({"indices": [0], "resize": (0, 8)}, ValueError, "resize"),
        ({"indices": [0], "threads": 0}, ValueError, "threads"),
    ]:
        with pytest.raises(error, match=words):
            oomless.read_frames(path, **arguments)


def test_a_file_that_is_replaced_or_rewritten_is_read_anew():
    path, other = write_video(Path("a.mp4")), write_video(Path("b.mp4"), frames=9, seed=1)
    first, last = path.read_bytes(), oomless.read_frames(other, [-1])
    time.sleep(0.05)
    before = oomless.read_frames(path, [-1])
    other.replace(path)
    assert oomless.read_frames(path, [-1]).equal(last)
    path.write_bytes(first)
    assert oomless.read_frames(path, [-1]).equal(before)


def test_forked_workers_read_beside_their_parent_and_nothing_accumulates():
    paths = [write("av1-lerobot.mp4"), write("h264.ts"), write("hevc.mp4"), write("vp9.webm")]
    paths.append(write_video("large.mp4", size=(240, 320), options=H264))
    job = call(sys.executable, "-W", "ignore", JOBS / "forked_readers.py", *paths)
    assert (job.returncode, job.stderr) == (0, "")
    found = json.loads(job.stdout)
    assert found["parent"] and found["forked"] == [True] * 48
    before, after = found["before"], found["after"]
    # A thread that has been joined may be listed a moment longer, and a decoder may hold a file.
    assert after["task"] <= before["task"] + 1 and after["fd"] <= before["fd"] + 2
    assert after["bytes"] < before["bytes"] + (24 << 20)
