"""Compares profiles with measured peaks, on shapes that they have not seen.

    python benchmarks/profiles.py [--device cuda|cpu] [--shapes 100] [--save FOLDER] [MODEL...]

With no GPU, it runs itself on the null GPU. On the CPU the models are small. It exits with 1 if a
prediction is too low, a median is over 2%, or a profile takes too many steps.
"""

import argparse
import gc
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import oomless
import torch
from models import MODELS, Case

MOST_MEDIAN = 0.02
MOST_STEPS = {1: 20, 2: 20, 3: 32}
LOOPS = {"lstm_decoder", "tacotron"}
SHORTEST = 8


def shapes(case: Case, count: int, seed: int) -> Iterator[tuple[int, dict[str, int]]]:
    """One in ten is a single example, and one in ten has the largest lengths."""
    chance = random.Random(seed)
    ranges = {
        name: given if isinstance(given, range) else range(SHORTEST, given + 1)
        for name, given in case.dims.items()
    }
    for number in range(count):
        batch = 1 if number % 10 == 0 else chance.randint(2, case.most)
        lengths = {
            name: each[-1] if number % 11 == 0 else chance.choice(each)
            for name, each in ranges.items()
        }
        if "total" in lengths:
            parts = lengths["audio"], lengths["text"]
            lengths["total"] = chance.randint(max(parts), min(sum(parts), ranges["total"][-1]))
        yield batch, lengths


def peak_on_the_gpu(case: Case, *shape: int) -> int:
    torch.cuda.reset_peak_memory_stats()
    case.step(*shape)
    return torch.cuda.max_memory_allocated()


def peak_on_the_cpu(case: Case, *shape: int) -> int:
    state = [part for each in case.optimizer.state.values() for part in each.values()]
    held = sum(
        tensor.nbytes for tensor in [*case.model.parameters(), *case.model.buffers(), *state]
    )
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)  # type: ignore[no-untyped-call, unused-ignore]
    with profiler:
        case.step(*shape)
    events = [each for each in profiler.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(held + max(accumulate(event.nbytes() for event in events)))


def check(name: str, options: argparse.Namespace) -> bool:
    on_gpu = options.device == "cuda"
    case, calls = MODELS[name](options.device, small=not on_gpu), []

    def counted(*shape: int) -> torch.Tensor:
        calls.append(shape)
        return case.loss(*shape)

    began = time.process_time()
    profile = oomless.profile(case.model, case.optimizer, counted, case.dims, progress=False)
    seconds = time.process_time() - began
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
        profile.save(options.save / f"{name}.json")
    case.step(*calls[0])
    errors = []
    for number, (batch, lengths) in enumerate(shapes(case, options.shapes, options.seed)):
        # Blocks are carved one way from an empty cache, and another from what earlier steps left.
        if on_gpu and number % 4 == 0:
            torch.cuda.empty_cache()
        measured = (peak_on_the_gpu if on_gpu else peak_on_the_cpu)(case, batch, *lengths.values())
        errors.append(profile.peak(batch, **lengths) / measured - 1)
        if errors[-1] < 0:
            print(f"  {name} is {-errors[-1]:.2%} too low at batch={batch}, {lengths}")
    median = statistics.median(errors)
    figures = " ".join(f"{error:+8.2%}" for error in (min(errors), median, max(errors)))
    print(f"{name:18} {len(calls):5} {seconds:7.1f} {figures}", flush=True)
    is_quick = name in LOOPS or len(calls) <= MOST_STEPS[len(case.dims)]
    return min(errors) >= 0 and median <= MOST_MEDIAN and is_quick


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shapes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        command = Path(sys.executable).with_name("oomless")
        fit = [str(command), "fit", "--gpu", "256GiB", "--steps", "1000000"]
        return int(subprocess.run([*fit, "--", sys.executable, *sys.argv]).returncode != 0)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    print(f"{'':18} steps seconds   lowest   median  highest")
    passed = []
    for name in options.models or MODELS:
        passed.append(check(name, options))
        gc.collect()
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
