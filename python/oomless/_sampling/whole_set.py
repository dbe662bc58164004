"""The epochs of examples whose lengths are all known."""

from collections.abc import Iterator
from typing import Any

from oomless._native import Lengths, Profile

# The seed, the number of ranks, the largest batch, and whether outliers go alone.
Packing = tuple[int, int, int | None, bool]

SEEDS = 1 << 64


class WholeSet:
    def __init__(self, lengths: Lengths) -> None:
        if not lengths:
            raise ValueError("there are no examples to sample")
        self.lengths = lengths
        self.identity = {"examples": len(lengths), "lengths": f"{lengths.fingerprint():016x}"}

    def __getstate__(self) -> tuple[Any, ...]:
        return self.lengths, self.identity, self._arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.lengths, self.identity, arguments = state
        self.pack(*arguments)

    def pack(self, profile: Profile, live: int, packing: Packing) -> None:
        self._arguments = profile, live, packing
        self._packer, first = self.lengths.pack(*self._arguments)
        self._last, self.steps = (0, first), len(first)
        if not self.steps:
            raise ValueError(f"all {len(self.lengths)} examples are outliers, so none is left")

    def batches(self, epoch: int, step: int, rank: int) -> Iterator[list[int]]:
        if self._last[0] != epoch:
            self._last = epoch, self._packer.epoch(epoch % SEEDS)
        packed = self._last[1]
        return (packed.batch(at, rank) for at in range(step, self.steps))
