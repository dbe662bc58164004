"""`BudgetSampler` beside OOMptimizer's tables and Lhotse, on LibriSpeech's lengths.

    python benchmarks/packing.py compare MANIFEST... [--models t5 transducer]
    python benchmarks/packing.py epoch MANIFEST... [--models t5 audio_lm] [--table] [--seeds 3]
    python benchmarks/packing.py speed MANIFEST...

A manifest has a `duration` and a `text` on each line. With no GPU, `compare` and `epoch` run
themselves on the null GPU. Each exits with 1 if it misses its target.
"""

import argparse
import gc
import json
import math
import os
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import bucketing
import numpy as np
import oomless
from bucketing import Batches, Column

Lengths = dict[str, Column]

FRAMES_A_SECOND = {"t5": 25, "transducer": 25, "audio_lm": 12.5}
# This gives LibriSpeech the mean that T5's tokenizer does: 26.8 tokens, with the one that ends it.
LETTERS_A_TOKEN = 4.23
OUTLIER_SHARE, OUTLIER_TIMES = 0.001, 8
LEAST_RATIOS = {"t5": 1.8, "transducer": 2.8}
TABLES_2D = [(count, parts) for count in (10, 20, 30, 50) for parts in (2, 3, 5, 8)]
QUADRATIC_DURATIONS = (None, 200.0, 60.0, 15.0)
LHOTSE_TRIES = 6
MOST_SECONDS, MOST_MIB, LEAST_SPEEDUP = 3.0, 500, 20
LHOTSE_EXAMPLES = 200_000
EXPANDABLE = "expandable_segments:True"


def resampled(options: argparse.Namespace, model: str, outliers: float, seed: int = 0) -> Lengths:
    """Each utterance's duration is stretched a little, so that it does not come back the same."""
    lines = [line for path in options.manifests for line in path.read_text().splitlines()]
    rows, random = list(map(json.loads, lines)), np.random.default_rng(seed)
    rate = FRAMES_A_SECOND.get(model, 25)
    frames = np.array([row["duration"] * rate for row in rows])
    tokens = np.array([math.ceil(len(row["text"]) / LETTERS_A_TOKEN) + 1 for row in rows])
    audio, text = np.empty((2, options.examples), np.int64)
    for some_audio, some_text in zip(*(np.array_split(c, 20) for c in (audio, text)), strict=True):
        drawn = random.integers(len(rows), size=len(some_audio))
        some_audio[:] = np.ceil(frames[drawn] * random.uniform(0.97, 1.03, len(drawn)))
        some_text[:] = tokens[drawn]
        some_text[random.random(len(drawn)) < outliers] *= OUTLIER_TIMES
    return {"audio": audio, "text": text} | ({"total": audio + text} if model == "audio_lm" else {})


def prepared(model: str, lengths: Lengths) -> tuple[Any, oomless.Profile]:
    gc.collect()
    case = import_module("models").MODELS[model]("cuda")
    dims = {name: int(np.max(column)) for name, column in lengths.items()}
    return case, oomless.profile(case.model, case.optimizer, case.loss, dims, progress=False)


def runs(case: Any, *shape: int) -> bool:
    try:
        case.step(*shape)
    except import_module("torch").OutOfMemoryError:
        case.optimizer.zero_grad()
        return False
    return True


def shape_of(batch: Sequence[int] | Column, lengths: Lengths) -> dict[str, int]:
    return {name: int(np.max(column[batch])) for name, column in lengths.items()}


def oomptimizer(case: Any, model: str, lengths: Lengths, audio_share: float) -> Batches:
    """Its table, found by real steps. For a language model it has buckets of tokens."""
    cuda, column = import_module("torch").cuda, lengths.get("total", lengths["audio"])
    bounds = bucketing.bins(column)
    if "total" in lengths:
        heard = [max(int(bound * audio_share), 1) for bound in bounds]
        shapes: list[tuple[int, ...]] = [(a, b - a, b) for a, b in zip(heard, bounds, strict=True)]
    else:
        rate = bucketing.TOKENS_A_SECOND / FRAMES_A_SECOND[model]
        shapes = [(bound, math.ceil(bound * rate)) for bound in bounds]
    cuda.empty_cache()
    # By default it holds a second model, in place of DDP's buffers.
    twin = [weight.detach().clone() for weight in case.model.parameters()]
    cuda.set_per_process_memory_fraction(bucketing.MEMORY_FRACTION)
    sizes = bucketing.search(shapes, partial(runs, case))
    del twin
    cuda.set_per_process_memory_fraction(1.0)
    cuda.empty_cache()
    return bucketing.batches([column], [[bound] for bound in bounds], sizes, 0)


def best_table(profile: oomless.Profile, live: int, lengths: Lengths) -> tuple[str, Batches]:
    """Each bucket gets the most that fits, with no gap and all the memory that the sampler has."""
    columns, found = list(lengths.values()), {}
    for count, parts in TABLES_2D:
        bounds = bucketing.bins_2d(lengths["audio"], lengths["text"], count, parts)
        sizes = [profile.max_batch(live, audio=audio, text=text) for audio, text in bounds]
        found[f"2-D table, {count} x {parts}"] = bucketing.batches(columns, bounds, sizes, 0)
    return max(found.items(), key=lambda item: mean_size(item[1]))


def best_lhotse(profile: oomless.Profile, live: int, lengths: Lengths) -> tuple[str, Batches]:
    """The `max_duration` is scaled by the fullest batch, until that just fits."""
    cuts, found = bucketing.cuts((lengths["audio"] / FRAMES_A_SECOND["t5"]).tolist()), {}
    for quadratic in QUADRATIC_DURATIONS:
        most = 1000.0
        for _ in range(LHOTSE_TRIES):
            batches = list(bucketing.lhotse_batches(cuts, most, quadratic))
            room = min(profile.max_batch(live, **shape_of(b, lengths)) / len(b) for b in batches)
            if room >= 1:
                found[f"Lhotse, {most:.0f} s, quadratic {quadratic}"] = batches
            if 1 <= room < 1.02:
                break
            most *= room * 0.995
    return max(found.items(), key=lambda item: mean_size(item[1]))


def mean_size(batches: Batches) -> float:
    return sum(map(len, batches)) / len(batches)


def show(name: str, batches: Batches, lengths: Lengths, profile: Any, room: int) -> None:
    shapes = [(len(batch), shape_of(batch, lengths)) for batch in batches]
    kept = np.concatenate(batches)
    padding = [
        1 - column[kept].sum() / sum(size * shape[dim] for size, shape in shapes)
        for dim, column in lengths.items()
    ]
    over = sum(profile.peak(size, **shape) > room for size, shape in shapes) / len(batches)
    cells = f"{mean_size(batches):.1f} | {' / '.join(f'{share:.1%}' for share in padding)}"
    print(f"| {name} | {cells} | {over:.1%} | {len(lengths['audio']) - len(kept)} |", flush=True)


def compare(options: argparse.Namespace, model: str) -> bool:
    sets = {share: resampled(options, model, share) for share in (0, OUTLIER_SHARE)}
    case, profile = prepared(model, sets[OUTLIER_SHARE])
    table, passed = oomptimizer(case, model, sets[0], options.audio_share), True
    for share, lengths in sets.items():
        print(f"\n| {model}, {share:.1%} outliers | A step | Padding | Too large | Dropped |")
        sampler = oomless.BudgetSampler(lengths, profile, options.budget)
        ours = [np.array(batch) for batch in sampler]
        peers = [best(profile, sampler.live_bytes, lengths) for best in (best_table, best_lhotse)]
        ratio = mean_size(ours) / mean_size(table)
        for name, batches in [("OOMptimizer", table), *peers, (f"oomless, {ratio:.2f}x", ours)]:
            show(name, batches, lengths, profile, sampler.budget)
        if share == 0 and options.allocator == "expandable":
            passed = ratio >= LEAST_RATIOS.get(model, 0)
            passed &= all(mean_size(ours) >= mean_size(batches) for _, batches in peers)
    return passed


def epoch(options: argparse.Namespace, model: str) -> bool:
    cuda, passed = import_module("torch").cuda, True
    for seed in range(options.seeds):
        lengths = resampled(options, model, OUTLIER_SHARE, seed)
        case, profile = prepared(model, lengths)
        sampler = oomless.BudgetSampler(lengths, profile, options.budget, seed)
        batches: list[Any] = (
            oomptimizer(case, model, lengths, options.audio_share)
            if options.table
            else list(sampler)
        )
        dropped = options.examples - len(set(np.concatenate(batches).tolist()))
        cuda.reset_peak_memory_stats()
        shapes = [(len(batch), *shape_of(batch, lengths).values()) for batch in batches]
        failures = [not runs(case, *shape) for shape in shapes[: options.steps]]
        print(
            f"{model}, {options.allocator}, seed {seed}: {sum(failures)} of {len(failures)} steps "
            f"ran out of memory, {dropped} examples dropped, {mean_size(batches):.1f} a step, "
            f"peak {cuda.max_memory_allocated() / sampler.budget:.1%} of the budget",
            flush=True,
        )
        passed &= not any(failures) and not dropped
        del case
    return passed


def seconds_for(batches: Iterable[Any], examples: int, began: float) -> float:
    assert sum(map(len, batches)) == examples
    return time.perf_counter() - began


def speed(options: argparse.Namespace, model: str) -> bool:
    """From arrays to the last batch as a Python list. The memory is the whole process's."""
    profile = oomless.Profile.load(options.profiles / f"{model}.json")
    lengths = resampled(options, model, OUTLIER_SHARE)
    for name, column in lengths.items():
        column.clip(max=profile.dims[name], out=column)
    make, began = oomless.BudgetSampler, time.perf_counter()
    sampler = make(lengths, profile, options.budget)
    first = seconds_for(sampler, options.examples, began)
    later = seconds_for(sampler, options.examples, time.perf_counter())
    mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    size = options.examples / len(sampler)

    seconds = lengths["audio"][:LHOTSE_EXAMPLES] / FRAMES_A_SECOND.get(model, 25)
    cuts = bucketing.cuts(seconds.tolist())
    began = time.perf_counter()
    batches = bucketing.lhotse_batches(cuts, max(size * seconds.mean(), float(np.max(seconds))))
    theirs = seconds_for(batches, len(seconds), began) / len(seconds)
    speedup = theirs * options.examples / first
    print(
        f"{model}, {len(lengths)} dimensions, {options.examples:,} examples, {size:.0f} a step: "
        f"{first:.4f} s, a later epoch {later:.4f} s, {mib:.0f} MiB. "
        f"Lhotse does {1 / theirs:,.0f} a second, and this is {speedup:.0f} times as fast."
    )
    is_small = options.examples < LHOTSE_EXAMPLES
    return first < MOST_SECONDS and mib < MOST_MIB and (is_small or speedup >= LEAST_SPEEDUP)


def main() -> int:
    verbs = {"compare": compare, "epoch": epoch, "speed": speed}
    models = {"compare": ["t5", "transducer"], "epoch": ["t5", "audio_lm"], "speed": ["t5"]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verb", choices=verbs)
    parser.add_argument("manifests", nargs="+", type=Path)
    parser.add_argument("--models", nargs="+", help="`speed` measures memory for the first only")
    parser.add_argument("--examples", type=int, help="100,000, or 10 million for `speed`")
    parser.add_argument("--budget", default="20GiB", help="and the null GPU's size")
    parser.add_argument("--allocator", choices=["expandable", "default"], default="expandable")
    parser.add_argument("--table", action="store_true", help="run OOMptimizer's batches instead")
    parser.add_argument("--audio-share", type=float, default=bucketing.AUDIO_SHARE, help="in that")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, help="stop each epoch early")
    parser.add_argument("--profiles", type=Path, default=Path(), help="from profiles.py --save")
    options = parser.parse_args()
    options.examples = options.examples or (10**7 if options.verb == "speed" else 10**5)
    warnings.filterwarnings("ignore", module="lhotse")
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = EXPANDABLE * (options.allocator == "expandable")
    if options.verb != "speed" and not import_module("torch").cuda.is_available():
        command = Path(sys.executable).with_name("oomless")
        fit = [str(command), "fit", "--gpu", options.budget, "--steps", "1000000"]
        job = subprocess.run([*fit, "--", sys.executable, *sys.argv])
        return int(job.returncode != 0)
    run = verbs[options.verb]
    return int(not all([run(options, model) for model in options.models or models[options.verb]]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
