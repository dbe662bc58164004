"""`BudgetSampler` for a Lhotse `CutSet`."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, count, islice
from typing import Any, NamedTuple

from lhotse import CutSet
from lhotse.dataset.sampling.base import attach_dataloading_info
from lhotse.lazy import LazyInfiniteApproximateMultiplexer, LazyManifestIterator, LazyRepeater

from oomless._native import Lengths, Profile
from oomless._sampling.base import LISTED_OUTLIERS, OnOutlier, Sampler, in_order, whole
from oomless._sampling.whole_set import WholeSet

Measure = Callable[[Any], float]

WINDOW = 50_000
# A stream is recognised by this many of its first cuts.
OPENING = 100


class _Row(NamedTuple):
    cut: Any
    lengths: list[Any]


class BudgetCutSampler(Sampler[CutSet]):
    """Yields `CutSet`s as large as memory allows, for `DataLoader(sampler=..., batch_size=None)`.

    `lengths` has a function from a cut to its length, for each of the profile's dimensions. A lazy
    `CutSet` is packed `window` cuts at a time, and has no `len`. With `scan`, it is first read
    through for outliers: by default, if it comes from manifest files and has an end. The rest is as
    for `BudgetSampler`.
    """

    outliers: list[str]
    """The ids of the cuts, so far, that cannot fit alone or lie beyond the profile."""

    def __init__(
        self,
        cuts: CutSet,
        lengths: Mapping[str, Measure] | Measure,
        profile: Profile,
        budget: str | float | None = None,
        seed: int = 0,
        *,
        window: int = WINDOW,
        scan: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        max_batch_size: int | None = None,
        outliers: OnOutlier = "error",
        headroom: float | None = None,
    ) -> None:
        self._measures: list[Measure] = in_order(lengths, profile)
        if not isinstance(cuts, CutSet):
            raise TypeError(f"cuts is a {type(cuts).__name__}: give a CutSet")
        if not all(map(callable, self._measures)):
            raise TypeError(
                "give each length as a function of a cut, such as lambda c: c.num_frames"
            )
        super().__init__(
            profile, budget, seed, rank, world_size, max_batch_size, outliers, headroom
        )
        self._cuts, self._window = cuts, whole("window", window, 1)
        self._scan = _is_manifests(cuts) if scan is None else scan
        # The epoch whose stream was last opened or restored, and how that stream began.
        self._opened: tuple[int, str] | None = None
        self._expected: tuple[int, str] | None = None
        self._pass: Iterator[CutSet] | None = None
        if not cuts.is_lazy:
            self._cuts = list(cuts)
            self._whole = WholeSet(self._lengths(list(self._rows())))
        self._settle()

    def __len__(self) -> int:
        if self._whole is None:
            raise TypeError("a sampler over a lazy CutSet has no length")
        self._follow_torch()
        return self._whole.steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[CutSet]:
        self._pass = super().__iter__()
        return self._pass

    def __next__(self) -> CutSet:
        """Lhotse's samplers are their own iterators."""
        return next(self._pass or iter(self))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": None}

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        known = dict(filter(None, [self._opened, self._expected]))
        return {**state, "opening": known.get(state["epoch"]) if state["step"] else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._expected = (state["epoch"], state["opening"]) if state["opening"] else None

    def _identity(self) -> dict[str, Any]:
        return {"window": self._window} if self._whole is None else self._whole.identity

    def _shared(self) -> dict[str, Any]:
        if self._whole is None and self._scan:
            return {"first cuts": _fingerprint(islice(self._rows(), OPENING))}
        return {}

    def _rows(self) -> Iterator[_Row]:
        for cut in self._cuts:
            try:
                lengths = [measure(cut) for measure in self._measures]
            except Exception as error:
                raise ValueError(f"cannot measure the cut {cut.id!r}: {error!r}") from error
            yield _Row(cut, lengths)

    def _lengths(self, rows: list[_Row]) -> Lengths:
        columns = [[row.lengths[dim] for row in rows] for dim in range(len(self._measures))]
        return Lengths(self.profile, columns, [row.cut.id for row in rows])

    def _plan(self) -> None:
        self.outliers = []
        if self._whole is not None:
            found, faults = self._whole.lengths.outliers(
                self.profile, self.live_bytes, LISTED_OUTLIERS
            )
            self.outliers = [self._cuts[index].id for index in found]
            self._report(self.outliers, faults)
            self._whole.pack(self.profile, self.live_bytes, self._packing(self.seed))
        elif self._scan:
            rows = self._rows()
            self._check(iter(lambda: list(islice(rows, self._window)), []))

    def _check(self, windows: Iterable[list[_Row]]) -> None:
        """Reports the outliers that have not been reported before."""
        known, found = set(self.outliers), dict[str, str]()
        for rows in windows:
            indices, faults = self._lengths(rows).outliers(self.profile, self.live_bytes, len(rows))
            found.update(zip((rows[index].cut.id for index in indices), faults, strict=True))
        new = {name: fault for name, fault in found.items() if name not in known}
        self._report(list(new), list(new.values())[:LISTED_OUTLIERS])
        self.outliers += new

    def _batches(self, epoch: int, step: int) -> Iterator[CutSet]:
        if self._whole is None:
            return map(self._batch, islice(self._stream(epoch, step > 0), step, None))
        batches = self._whole.batches(epoch, step, self.rank)
        return (self._batch(self._cuts[index] for index in batch) for batch in batches)

    def _batch(self, cuts: Iterable[Any]) -> CutSet:
        batch = CutSet.from_cuts(cuts)
        attach_dataloading_info(batch, rank=self.rank, world_size=self.world_size)
        return batch

    def _open(self, epoch: int, resumed: bool) -> Iterator[_Row]:
        rows = self._rows()
        opening = list(islice(rows, OPENING))
        self._opened, expected, self._expected = (
            (epoch, _fingerprint(opening)),
            self._expected,
            None,
        )
        if resumed and expected and expected != self._opened:
            raise ValueError(
                f"epoch {epoch} of this lazy CutSet does not begin as it did when the state was "
                "saved, so it cannot be resumed. Give the same cuts in the same order. To start "
                "the epoch over instead, call set_epoch and leave the state out"
            )
        return chain(opening, rows)

    def _stream(self, epoch: int, resumed: bool) -> Iterator[list[Any]]:
        """Every rank packs the same windows, and takes its own share of each."""
        stream, rows, ahead = self._open(epoch, resumed), list[_Row](), list[_Row]()
        for number in count():
            ahead += islice(stream, self._window - len(ahead))
            self._check([ahead])
            last, rows, ahead = len(ahead) < self._window, rows + ahead, []
            seed = zlib.crc32(repr((self.seed, epoch, number)).encode())
            arguments = self.profile, self.live_bytes, self._packing(seed)
            lengths = self._lengths(rows)
            packed, held = (lengths.pack(*arguments)[1], []) if last else lengths.window(*arguments)
            # Popped as they go, so that the next window takes this one's place in memory.
            steps = reversed(range(len(packed)))
            batches = [[rows[index].cut for index in packed.batch(at, self.rank)] for at in steps]
            rows, share = [rows[index] for index in held], self._window // max(len(batches), 1)
            while batches:
                yield batches.pop()
                # A little at each step, or training would stall at each window.
                ahead += islice(stream, share)
            if last:
                return


def _fingerprint(rows: Iterable[_Row]) -> str:
    return f"{zlib.crc32(repr([(row.cut.id, row.lengths) for row in rows]).encode()):08x}"


def _is_manifests(source: Any) -> bool:
    """Whether a pass over `source` reads only manifests, and ends."""
    if isinstance(source, CutSet):
        return not source.is_lazy or _is_manifests(source.data)
    if isinstance(source, LazyInfiniteApproximateMultiplexer):
        return False
    if isinstance(source, LazyRepeater) and source.times is None:
        return False
    if isinstance(source, LazyManifestIterator | list | dict):
        return True
    parts = getattr(source, "iterators", None) or [getattr(source, "iterator", None)]
    return all(part is not None and _is_manifests(part) for part in parts)
