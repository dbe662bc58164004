"""One loop over a `LeRobotLoader`."""

import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from oomless import _native
from oomless.lerobot import values
from oomless.lerobot.order import Indices

if TYPE_CHECKING:
    from oomless.lerobot.loader import LeRobotLoader


@dataclass
class Progress:
    """How far an epoch has come. Only batches that were handed over count."""

    epoch: int = 0
    samples: int = 0
    # Of those samples' indices. It shows whether a sampler has repeated itself on resuming.
    checksum: int = 0
    # The sampler's state when the epoch began.
    sampler: dict[str, Any] = field(default_factory=dict)
    # The epoch before has given its last batch, and the loop over it has not yet ended.
    is_ending: bool = False


class Batches:
    """One epoch's batches. After an error it goes on with the next batch, as a DataLoader does."""

    def __init__(self, loader: "LeRobotLoader", progress: Progress, start: Progress) -> None:
        self._loader, self._progress = loader, progress
        self._sizes = loader._engine().stretch, loader.batch_size
        stretches = loader._order.read(progress.epoch, *self._sizes)
        self._stretches = _whole_batches(
            self._skip(stretches, start), loader.batch_size, loader.drop_last
        )
        self._indices, self._turn = np.empty(0, np.int64), 0
        self._upcoming = self._read(self._stretches)
        self._advance()

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> values.Batch:
        loader = self._loader
        engine = loader._engine()
        if self._turn == len(self._indices) and not self._advance():
            loader._next.is_ending &= loader._next.epoch != self._progress.epoch + 1
            raise StopIteration
        try:
            fields = engine.batch(self._order, self._turn, self._following, values.pinned_bytes)
            batch = values.assemble(fields, loader.pin_memory)
            if loader.image_transforms is not None:
                values.transform(batch, engine.cameras, loader.image_transforms, loader.pin_memory)
        except Exception:
            self._count()
            raise
        self._count()
        return batch

    def _count(self) -> None:
        loader, progress = self._loader, self._progress
        served = self._indices[self._turn : self._turn + loader.batch_size]
        self._turn += len(served)
        progress.samples += len(served)
        progress.checksum = zlib.crc32(served.data, progress.checksum)
        if self._turn == len(self._indices) and not self._upcoming and loader._current is progress:
            loader._current, loader._next.is_ending = None, True

    def _advance(self) -> bool:
        """Moves on to the next stretch of the epoch, and looks at what comes after it."""
        if self._upcoming is None:
            return False
        following = upcoming = self._read(self._stretches)
        if following is None:
            foreseen = self._loader._order.foresee(self._progress.epoch + 1, *self._sizes)
            following = self._read(foreseen)
        (self._indices, self._order), self._turn = self._upcoming, 0
        self._upcoming, self._following = upcoming, following and following[1]
        return True

    def _read(self, stretches: Iterator[Indices]) -> tuple[Indices, _native.Order] | None:
        indices = next(stretches, None)
        return None if indices is None else (indices, self._loader._engine().order(indices))

    def _skip(self, stretches: Iterator[Indices], start: Progress) -> Iterator[Indices]:
        progress = self._progress
        while progress.samples < start.samples and (stretch := next(stretches, None)) is not None:
            skipped, rest = np.split(stretch, [start.samples - progress.samples])
            progress.samples += len(skipped)
            progress.checksum = zlib.crc32(skipped.data, progress.checksum)
            stretches = chain([rest], stretches) if len(rest) else stretches
        if self._loader.sampler is not None and progress.checksum != start.checksum:
            warnings.warn(
                "the sampler did not repeat the order that was saved, so this epoch repeats some "
                "samples and lacks others: seed it, or give it state_dict and load_state_dict",
                stacklevel=4,
            )
        return stretches


def _whole_batches(stretches: Iterator[Indices], size: int, drop_last: bool) -> Iterator[Indices]:
    """Cuts stretches only between batches. After resuming with another size, they may not be."""
    stretch = next(stretches, None)
    while stretch is not None:
        whole, rest = np.split(stretch, [len(stretch) - len(stretch) % size])
        following = next(stretches, None) if len(rest) else None
        if following is None and not drop_last:
            whole = stretch
        if len(whole):
            yield whole
        stretch = next(stretches, None) if following is None else np.concatenate([rest, following])
