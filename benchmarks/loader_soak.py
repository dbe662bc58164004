"""`LeRobotLoader` over 200,000 samples from 5,000 videos and 5,000 tables, under real limits.

It needs root and cgroup v1 for the limits, and exits 1 if anything grows or is late.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from oomless import LeRobotLoader

FPS, EPISODE_FRAMES = 30, 40
SIZE = (96, 128)
LIMITS = {"nofile": 64, "pids": 32, "shm": 1}
ALLOWANCE = 1.1
FIRST_BATCH_SECONDS = 2.0


def status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) if found else 0


def soak(root: Path, memory: int) -> bool:
    idle = status("VmRSS")
    # This resets the kernel's record of the peak.
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    windows = {"action": [step / FPS for step in range(50)]}
    loader = LeRobotLoader(root, delta_timestamps=windows, memory=memory << 20)
    first, samples, threads, descriptors = 0.0, 0, [], []
    for batch in loader:
        first = first or time.perf_counter() - start
        samples += len(batch["index"])
        threads.append(status("Threads"))
        descriptors.append(len(os.listdir("/proc/self/fd")))
    peak = (status("VmHWM") - idle) >> 10
    print(f"{samples} samples in {time.perf_counter() - start:.0f} s, the first in {first:.2f} s")
    print(f"peak {peak} MiB above the idle process, with memory={memory}MiB")
    print(f"threads {min(threads)} to {max(threads)}")
    print(f"descriptors {min(descriptors)} to {max(descriptors)}")
    # Each thread may have a file open that is not yet among those kept.
    is_flat = len(set(threads)) == 1 and max(descriptors) - min(descriptors) <= 2 * threads[0]
    return is_flat and peak <= ALLOWANCE * memory and first <= FIRST_BATCH_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--memory", type=int, default=256, help="in MiB")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        sys.exit(not soak(options.inside, options.memory))

    # These load FFmpeg, which must not count as part of the idle process.
    import robot_footage
    from read_frames import generate

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    confinement = import_module("limits").Confinement(**LIMITS)
    try:
        with tempfile.TemporaryDirectory() as name:
            clip, root = Path(name, "clip.mp4"), Path(name, "dataset")
            generate(clip, "libsvtav1", {"g": "2", "preset": "12"}, SIZE, EPISODE_FRAMES)
            robot_footage.wrap(root, [[clip]] * options.files, "v2.1")
            command = [sys.executable, __file__, f"--memory={options.memory}", f"--inside={root}"]
            few_threads = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            sys.exit(subprocess.call([*confinement.prefix, *command], env=few_threads))
    finally:
        confinement.remove()


if __name__ == "__main__":
    main()
