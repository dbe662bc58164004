"""`LeRobotLoader` beside LeRobot's loader and hand-tuned torchcodec, in the same shuffled order.

Run it where lerobot is installed. Every side decodes with the FFmpeg in PyAV's wheel. A figure is
the median epoch after the first. It exits 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import oomless
import robot_footage
import torch
import wheel_ffmpeg
from read_frames import generate

BATCH = 64
CPUS = len(os.sched_getaffinity(0))
SIZES = {"native": None, "224": (224, 224)}
# LeRobot's default encoding, for two cameras.
ENCODING = {"g": "2", "crf": "30", "preset": "12"}
CAMERAS, EPISODES, EPISODE_FRAMES = 2, 8, 128
CACHES = {"none": 0.0, "half": 0.5, "all": 1.0}
AGAINST_TORCHCODEC = {"none": 0.95, "half": 2.0, "all": 6.0}
AGAINST_LEROBOT, SHARE_OF_ITS_MEMORY = 2.5, 1 / 3
MEMORY_SECONDS = 0.25

Size = tuple[int, int] | None
Epoch = Callable[[], None]


def held(process: int) -> int:
    """The proportional set size of a process and its descendants, in MiB."""
    with suppress(OSError, IndexError):
        own = int(Path(f"/proc/{process}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        lists = Path(f"/proc/{process}/task").glob("*/children")
        children = [int(child) for path in lists for child in path.read_text().split()]
        return (own >> 10) + sum(map(held, children))
    return 0


def peak_over(epoch: Epoch) -> int:
    """Walking page tables is slow, so memory is measured in an epoch that is not timed."""
    with ThreadPoolExecutor(1) as thread:
        running, peak = thread.submit(epoch), 0
        while not running.done():
            time.sleep(MEMORY_SECONDS)
            peak = max(peak, held(os.getpid()))
        running.result()
    return peak


def seconds(epoch: Epoch) -> float:
    start = time.perf_counter()
    epoch()
    return time.perf_counter() - start


def looping(batches: Iterable[object]) -> Epoch:
    """Holds each batch until it has the next, as a training loop does."""

    def epoch() -> None:
        for _batch in batches:
            pass

    return epoch


def caching(root: Path, size: Size, share: float) -> oomless.LeRobotLoader:
    """The loader with the least `memory` that caches this share of the frames."""
    loader = oomless.LeRobotLoader(root, BATCH, resize=size)
    low, high = loader.stats()["least_memory"] - 1, 1 << 36
    while high - low > 1:
        middle = (low + high) // 2
        stats = oomless.LeRobotLoader(root, BATCH, resize=size, memory=middle).stats()
        is_enough = stats["cache_frames"] >= int(share * loader.num_frames)
        low, high = (low, middle) if is_enough else (middle, high)
    return oomless.LeRobotLoader(root, BATCH, resize=size, memory=high)


def tuned(root: Path, size: Size, resizes_in_decoder: bool) -> Epoch:
    """Video alone. Each thread has single-threaded decoders, and never waits for a batch to end.

    The buffers are reused, and keep torchcodec's own channels-last layout.
    """
    decoder = import_module("torchcodec.decoders").VideoDecoder
    info = json.loads((root / "meta/info.json").read_text())
    keys = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    options: dict[str, Any] = {"num_ffmpeg_threads": 1, "seek_mode": "approximate"}
    if resizes_in_decoder:
        options["transforms"] = [import_module("torchcodec.transforms").Resize(size)]
    episodes = range(info["total_episodes"])
    files = [[robot_footage.video(root, key, episode) for key in keys] for episode in episodes]
    decoders = [[[decoder(path, **options) for path in own] for own in files] for _ in range(CPUS)]
    shape = (len(keys), 2 * BATCH, *(size or info["features"][keys[0]]["shape"][:2]), 3)
    buffers = torch.zeros(shape, dtype=torch.uint8).permute(0, 1, 4, 2, 3)
    rows = oomless.LeRobotLoader(root, info["total_frames"], exclude=keys)

    def work(own: list[list[Any]], samples: Iterator[tuple[int, tuple[int, int]]]) -> None:
        for turn, (episode, number) in samples:
            for camera, one in enumerate(own[episode]):
                frame = one[number]
                if size and not resizes_in_decoder:
                    batched = frame.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
                    frame = torch.nn.functional.interpolate(
                        batched, size, mode="bilinear", antialias=True
                    )[0]
                buffers[camera, turn % (2 * BATCH)].copy_(frame)

    def epoch() -> None:
        (order,) = rows
        places = order["episode_index"].tolist(), order["frame_index"].tolist()
        samples = enumerate(zip(*places, strict=True))
        with ThreadPoolExecutor(CPUS) as threads:
            list(threads.map(work, decoders, [samples] * CPUS))

    return epoch


def ours_and_torchcodec(root: Path, size: Size, epochs: int) -> dict[str, Any]:
    loader = caching(root, size, CACHES["none"])
    frames, sides = loader.num_frames, {"none": looping(loader)}
    figures = {"peak": peak_over(sides["none"]), "memory none": loader.stats()["memory"] >> 20}
    peers = [tuned(root, size, in_decoder) for in_decoder in ([False, True] if size else [False])]
    sides["torchcodec"] = min(peers, key=seconds)
    for name in "half", "all":
        loader = caching(root, size, CACHES[name])
        sides[name], figures[f"memory {name}"] = looping(loader), loader.stats()["memory"] >> 20
        sides[name]()
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(epochs):
        for name, epoch in sides.items():
            # Ours works ahead into the next epoch, so its time runs until its threads are idle.
            times[name].append(seconds(epoch) + until_idle())
    return figures | {name: frames / median(taken) for name, taken in times.items()}


def until_idle() -> float:
    start = time.perf_counter()
    while True:
        used, end = time.process_time(), time.perf_counter()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return end - start


def lerobots(root: Path, size: Size, epochs: int, workers: int) -> dict[str, Any]:
    """As `lerobot-train` sets it up, but forked, which takes less memory than its default."""
    library = import_module("lerobot.datasets")
    resize = size and import_module("torchvision.transforms.v2").Resize(size, antialias=True)
    options = {"return_uint8": True, "video_backend": "torchcodec", "image_transforms": resize}
    dataset = library.LeRobotDataset("local/benchmark", root, **options)
    ends = (dataset.meta.episodes[f"dataset_{end}_index"] for end in ("from", "to"))
    sampler = library.EpisodeAwareSampler(*ends, shuffle=True, seed=0)
    ahead: dict[str, Any] = {"prefetch_factor": 4, "persistent_workers": True} if workers else {}
    loader = torch.utils.data.DataLoader(dataset, BATCH, None, sampler, None, workers, **ahead)
    # Workers are forked from the main thread.
    next(iter(loader))
    peak = peak_over(looping(loader))
    taken = median(seconds(looping(loader)) for _ in range(epochs))
    return {"rate": len(dataset) / taken, "peak": peak, "workers": workers}


def compare(
    name: str, root: Path, options: argparse.Namespace, environment: dict[str, str]
) -> bool:
    def measure(size: str, workers: int | None = None) -> Any:
        epochs = options.epochs if workers is None else 1
        command = [
            sys.executable,
            __file__,
            "--side",
            json.dumps([str(root), size, epochs, workers]),
        ]
        return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])

    results = []

    def row(label: str, figures: str, ratio: float, target: float, is_most: bool = False) -> None:
        results.append(ratio <= target if is_most else ratio >= target)
        verdict = f"{ratio:5.2f} (at {'most' if is_most else 'least'} {target:.2f})"
        print(f"  {label:34}{figures:44}{verdict}{'' if results[-1] else '  MISSED'}", flush=True)

    for size in options.size:
        print(f"{name}, {size}: samples a second")
        ours = measure(size)
        for cache, target in AGAINST_TORCHCODEC.items():
            rates = f"{ours[cache]:.0f} in {ours[f'memory {cache}']} MiB / {ours['torchcodec']:.0f}"
            row(
                f"cache {cache} / tuned torchcodec", rates, ours[cache] / ours["torchcodec"], target
            )
        if theirs := [measure(size, workers) for workers in options.workers]:
            best = max(theirs, key=lambda figures: figures["rate"])
            rates = f"{ours['none']:.0f} / {best['rate']:.0f} with {best['workers']} workers"
            row("cache none / LeRobot", rates, ours["none"] / best["rate"], AGAINST_LEROBOT)
            peaks = f"{ours['peak']} MiB / {best['peak']} MiB"
            row("  peak PSS", peaks, ours["peak"] / best["peak"], SHARE_OF_ITS_MEMORY, is_most=True)
            print(
                "    LeRobot:",
                ", ".join(
                    "{workers} workers {rate:.0f} in {peak} MiB".format(**one) for one in theirs
                ),
            )
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", nargs="*", type=Path, help="real videos; by default generated")
    parser.add_argument("--cameras", type=int, default=1, help="how many show each real video")
    parser.add_argument("--size", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--workers", nargs="*", type=int, default=sorted({0, CPUS, 4}))
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        root, size, epochs, workers = json.loads(options.side)
        setting = Path(root), SIZES[size], epochs
        figures = ours_and_torchcodec(*setting) if workers is None else lerobots(*setting, workers)
        return print(json.dumps(figures))

    with tempfile.TemporaryDirectory() as name:
        folder, episodes = Path(name), [[path] * options.cameras for path in options.footage]
        if not episodes:
            clips = [folder / f"{camera}.mp4" for camera in range(CAMERAS)]
            for clip in clips:
                generate(clip, "libsvtav1", ENCODING, (480, 640), EPISODE_FRAMES)
            episodes = [clips] * EPISODES
        robot_footage.wrap(folder / "dataset", episodes)
        environment = wheel_ffmpeg.environment(folder / "ffmpeg")
        environment |= {"HF_HOME": name, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        environment["PYTHONWARNINGS"] = "ignore:This DataLoader will create"
        kind = "given" if options.footage else "generated"
        sys.exit(not compare(kind, folder / "dataset", options, environment))


if __name__ == "__main__":
    main()
