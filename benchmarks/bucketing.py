"""The bucket tables and Lhotse settings that the packer is compared with.

The tables follow NeMo's `oomptimizer.py` scripts and bin estimators, with their defaults.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.int64]
Batches = list[Column]

BUCKETS = 30
MEMORY_FRACTION = 0.9
FIRST_BATCH = 32
GAP = 0.05
TOKENS_A_SECOND = 12
# SpeechLM2 tries each token bucket with this share of it as audio.
AUDIO_SHARE = 0.8
# The 2-D estimator leaves out a rate of tokens that is this many deviations above its bucket's.
DEVIATIONS = 4


def bins(lengths: Column, count: int = BUCKETS) -> list[int]:
    """Upper bounds that give each bucket an equal share of the total length."""
    ordered = np.sort(lengths)
    cuts = np.searchsorted(ordered.cumsum(), ordered.sum() * np.arange(1, count) / count)
    return sorted({*ordered[cuts].tolist(), int(ordered[-1])})


def bins_2d(audio: Column, text: Column, count: int, parts: int) -> list[tuple[int, int]]:
    bounds, found = bins(audio, count), []
    homes = np.searchsorted(bounds, audio)
    for home, bound in enumerate(bounds):
        tokens = text[homes == home]
        rates = tokens / audio[homes == home]
        usual = tokens[rates <= rates.mean() + DEVIATIONS * rates.std()]
        found += [(bound, most) for most in bins(usual, parts)]
    return found


def search(shapes: Sequence[tuple[int, ...]], runs: Callable[..., bool]) -> list[int]:
    """A batch size for each shape, longest first: by doubling, then bisection to within the gap."""
    sizes, batch = list[int](), FIRST_BATCH
    for shape in reversed(shapes):
        fits, fails = 0, math.inf
        while fails == math.inf or (fails - fits > 1 and (fails - fits) / fails > GAP):
            fits, fails = (batch, fails) if runs(batch, *shape) else (fits, batch)
            batch = 2 * fits if fails == math.inf else round((fits + fails) / 2)
        sizes.insert(0, max(fits, 1))
        batch = 2 * sizes[0]
    return sizes


def batches(
    columns: Sequence[Column], bounds: Sequence[Sequence[int]], sizes: Sequence[int], seed: int
) -> Batches:
    """Each example goes to the first bucket that holds it, and is dropped if none does."""
    random, found = np.random.default_rng(seed), []
    left = random.permutation(len(columns[0]))
    for bound, size in zip(bounds, sizes, strict=True):
        held = np.all([c[left] <= most for c, most in zip(columns, bound, strict=True)], axis=0)
        members, left = left[held], left[~held]
        found += [members[start : start + size] for start in range(0, len(members), size)]
    return [found[at] for at in random.permutation(len(found))]


def cuts(seconds: Sequence[float]) -> Any:
    lhotse = import_module("lhotse")
    made = (lhotse.MonoCut(str(at), 0.0, each, 0) for at, each in enumerate(seconds))
    return lhotse.CutSet.from_cuts(made)


def lhotse_batches(cuts: Any, most: float, quadratic: float | None = None) -> Iterator[Column]:
    sampler = import_module("lhotse.dataset").DynamicBucketingSampler(
        cuts,
        max_duration=most,
        quadratic_duration=quadratic,
        num_buckets=BUCKETS,
        shuffle=True,
        # It wants room to fill a batch in every bucket.
        buffer_size=50_000,
    )
    return (np.array([int(cut.id) for cut in batch]) for batch in sampler)
