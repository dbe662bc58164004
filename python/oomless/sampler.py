"""Batches that fit."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from oomless._native import Lengths, Profile
from oomless._sampling.base import LISTED_OUTLIERS, OnOutlier, Sampler, in_order
from oomless._sampling.base import OutlierError as OutlierError
from oomless._sampling.whole_set import WholeSet


class BudgetSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches are as large as memory allows.

    `lengths` has every example's length in each of the profile's dimensions. `budget` is the memory
    that PyTorch's allocator may reserve, and is never more than the card has. Each pass gives a new
    epoch, in which every example comes once, on one rank.

    An example that cannot fit alone, or lies beyond the profile, raises `OutlierError` here, unless
    `outliers` is "skip" or "alone". `headroom` replaces the share of the budget that is kept for
    fragmentation. With torch.distributed, every rank must make its sampler at the same point,
    unless it gives `rank` and `world_size`.
    """

    _whole: WholeSet
    outliers: list[int]
    """The examples that cannot fit alone, or lie beyond the profile."""

    def __init__(
        self,
        lengths: Mapping[str, Iterable[Any]] | Iterable[Any],
        profile: Profile,
        budget: str | float | None = None,
        seed: int = 0,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        max_batch_size: int | None = None,
        outliers: OnOutlier = "error",
        headroom: float | None = None,
    ) -> None:
        columns = zip(in_order(lengths, profile), profile.dims, strict=True)
        super().__init__(
            profile, budget, seed, rank, world_size, max_batch_size, outliers, headroom
        )
        self._whole = WholeSet(Lengths(profile, (_plain(*column) for column in columns)))
        self._settle()

    @property
    def sampler(self) -> "BudgetSampler":
        """Lightning calls `set_epoch` on `batch_sampler.sampler`."""
        return self

    def __len__(self) -> int:
        """This rank's number of batches, which is the same in every epoch and on every rank."""
        self._follow_torch()
        return self._whole.steps

    def _identity(self) -> dict[str, Any]:
        return self._whole.identity

    def _plan(self) -> None:
        lengths = self._whole.lengths
        self.outliers, faults = lengths.outliers(self.profile, self.live_bytes, LISTED_OUTLIERS)
        self._report(self.outliers, faults)
        self._whole.pack(self.profile, self.live_bytes, self._packing(self.seed))

    def _batches(self, epoch: int, step: int) -> Iterator[list[int]]:
        return self._whole.batches(epoch, step, self.rank)


def _plain(values: Any, name: str) -> Any:
    """Arrays and tensors as int64 or float64 arrays, which Rust reads in place."""
    numpy = sys.modules.get("numpy")
    shape = getattr(values, "shape", None)
    flat = not isinstance(values, str | bytes | Mapping | set) and (
        shape is None or len(shape) == 1
    )
    if not (flat and isinstance(values, Iterable)):
        found = type(values).__name__ + (f" of shape {tuple(shape)}" if shape is not None else "")
        raise TypeError(f'the "{name}" lengths are a {found}: give one number for each example')
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    if numpy is None or not hasattr(values, "__array__"):
        return values
    array = numpy.asanyarray(values)
    if array.dtype.kind not in "iuf" or hasattr(array, "mask"):
        return array.tolist()
    return array if array.dtype == "int64" else array.astype("float64", copy=False)
