"""`read_frames` beside torchcodec and PyAV, on generated videos and on any that are named.

Every reader uses the FFmpeg in PyAV's wheel. A peer's time is its better one, of one thread and
all. Peers keep their file open between calls, except where each call has a new file.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import av
import numpy as np
import oomless
import torch
import wheel_ffmpeg
from torch.nn.functional import interpolate

ROUNDS = 3
SMALL = (224, 224)
# The codec, its options, the height and width, and the number of frames.
GENERATED = {
    "AV1 96p, groups of 2": ("libsvtav1", {"g": "2", "preset": "12"}, (96, 96), 300),
    "AV1 480p, groups of 2": ("libsvtav1", {"g": "2", "preset": "12"}, (480, 640), 150),
    "H.264 480p, groups of 30": ("libx264", {"g": "30", "preset": "veryfast"}, (480, 640), 150),
    "H.264 1080p, groups of 30": ("libx264", {"g": "30", "preset": "veryfast"}, (1080, 1920), 60),
}

Reader = Callable[[list[int]], torch.Tensor]
Opener = Callable[[Path, tuple[int, int] | None], Reader]


@dataclass
class Workload:
    name: str
    calls: list[list[int]]
    resize: tuple[int, int] | None = None
    has_new_files: bool = False


def generate(
    path: Path, codec: str, options: dict[str, str], size: tuple[int, int], frames: int
) -> None:
    """A slow pan over a texture that has detail at two scales."""
    height, width = size
    whole = (height + frames, width + 2 * frames)
    noise = [torch.rand(1, 3, whole[0] // scale, whole[1] // scale) for scale in (32, 4)]
    coarse, fine = (interpolate(layer, whole, mode="bilinear") for layer in noise)
    scene = (215 * coarse + 40 * fine)[0].permute(1, 2, 0).byte().numpy()
    with av.open(str(path), "w") as file:
        stream: Any = file.add_stream(codec, rate=30, options=options)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = height, width, "yuv420p"
        for n in range(frames):
            pixels = np.ascontiguousarray(scene[n : n + height, 2 * n : 2 * n + width])
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        file.mux(stream.encode())


def resized(frames: torch.Tensor, size: tuple[int, int] | None) -> torch.Tensor:
    return interpolate(frames, size, mode="bilinear", antialias=True) if size else frames


def ours(threads: int | None, path: Path, size: tuple[int, int] | None) -> Reader:
    return lambda indices: oomless.read_frames(path, indices, resize=size, threads=threads)


def torchcodec(threads: int, path: Path, size: tuple[int, int] | None) -> Reader:
    decoders = import_module("torchcodec.decoders")
    decoder = decoders.VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=threads)
    return lambda indices: resized(decoder.get_frames_at(indices).data, size)


def pyav(threads: int, path: Path, size: tuple[int, int] | None) -> Reader:
    file = av.open(str(path))
    stream: Any = file.streams.video[0]
    stream.codec_context.thread_count, stream.codec_context.thread_type = threads, "AUTO"
    ticks = 1 / (stream.average_rate * stream.time_base)

    def read(indices: list[int]) -> torch.Tensor:
        found: dict[int, Any] = {}
        frames: Iterator[Any] = iter(())
        for index in sorted(set(indices)):
            if index - 1 not in found:
                file.seek(round(index * ticks), stream=stream)
                frames = file.decode(stream)
            frame = next(frame for frame in frames if round(frame.pts / ticks) == index)
            found[index] = frame.to_ndarray(format="rgb24")
        stacked = torch.from_numpy(np.stack([found[index] for index in indices]))
        return resized(stacked.permute(0, 3, 1, 2), size)

    return read


READERS: dict[str, list[Opener]] = {
    "oomless": [partial(ours, None)],
    "on 1 thread": [partial(ours, 1)],
    "torchcodec": [partial(torchcodec, 1), partial(torchcodec, 0)],
    "PyAV": [partial(pyav, 1), partial(pyav, 0)],
}


def workloads(frames: int, calls: int) -> list[Workload]:
    choose = random.Random(0).sample
    scattered = [choose(range(frames), min(frames, 8)) for _ in range(max(calls // 4, 1))]
    single = [choose(range(frames), 1) for _ in range(calls)]
    return [
        Workload("1 frame, new file", single, has_new_files=True),
        Workload("8 scattered", scattered),
        Workload("8 scattered, to 224", scattered, SMALL),
        Workload("whole clip", [list(range(min(frames, 150)))]),
    ]


def milliseconds(opener: Opener, path: Path, work: Workload) -> float:
    """For one call."""
    with tempfile.TemporaryDirectory() as folder:
        # `read_frames` knows an index by its path too, so a new link is indexed anew.
        links = [Path(folder, f"{n}{path.suffix}") for n in range(len(work.calls))]
        for link in links:
            link.symlink_to(path.resolve())
        kept = opener(path, work.resize)
        kept([0])
        started = time.perf_counter()
        for link, indices in zip(links, work.calls, strict=True):
            (opener(link, work.resize) if work.has_new_files else kept)(indices)
        return 1000 * (time.perf_counter() - started) / len(work.calls)


def compare(name: str, path: Path, calls: int) -> None:
    frames = len(import_module("torchcodec.decoders").VideoDecoder(path))
    for work in workloads(frames, calls):
        own, theirs = (read(1, path, work.resize)(work.calls[0]) for read in (ours, torchcodec))
        levels = int((torch.maximum(own, theirs) - torch.minimum(own, theirs)).max())
        del own, theirs
        best = dict.fromkeys(READERS, float("inf"))
        for _ in range(ROUNDS):
            for reader, openers in READERS.items():
                best[reader] = min(best[reader], *(milliseconds(o, path, work) for o in openers))
        ratio = min(best["torchcodec"], best["PyAV"]) / best["oomless"]
        times = " | ".join(f"{value:.2f}" for value in best.values())
        print(f"| {name} | {work.name} | {times} | {ratio:.1f} | {levels} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="constant rate, starting at time 0")
    parser.add_argument("--calls", type=int, default=16, help="single frames in each round")
    parser.add_argument("--folder", type=Path, help="where to keep the generated videos")
    parser.add_argument("--linked", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.linked:
            environment = wheel_ffmpeg.environment(Path(scratch)) | {"SVT_LOG": "0"}
            sys.exit(subprocess.call([sys.executable, *sys.argv, "--linked"], env=environment))
        torch.manual_seed(0)
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        print(f"| Video | Call | {' | '.join(READERS)} | Ratio | Levels from torchcodec |")
        print("|---" * (len(READERS) + 4) + "|")
        for number, (name, settings) in enumerate(GENERATED.items()):
            path = Path(arguments.folder or scratch, f"{number}.mp4")
            if not path.exists():
                generate(path, *settings)
            compare(name, path, arguments.calls)
        for path in arguments.videos:
            compare(path.name, path, arguments.calls)


if __name__ == "__main__":
    main()
