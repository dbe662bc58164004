"""Which epoch a pass over a sampler gets, and how far it has gone."""

import sys
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from oomless._sampling import private

T = TypeVar("T")


class Position(NamedTuple):
    epoch: int
    step: int = 0
    # The loop over this epoch has ended.
    ended: bool = False

    def onward(self) -> "Position":
        return Position(self.epoch + 1) if self.ended else self


class Cursor:
    def __init__(self) -> None:
        self.upcoming = Position(0)
        self._restored: Position | None = None
        # None until the upcoming pass has drawn a batch.
        self._progress: _Progress | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_progress": None}

    @property
    def position(self) -> Position:
        return self._progress.position() if self._progress else self._restored or self.upcoming

    def set_epoch(self, epoch: int) -> None:
        """A script names its epoch after it loads a checkpoint, and must not lose its place."""
        if self._restored and self._restored.epoch == epoch:
            self.upcoming = self._restored._replace(ended=False)
        else:
            self.upcoming, self._restored, self._progress = Position(epoch), None, None

    def restore(self, position: Position) -> None:
        self.upcoming, self._restored, self._progress = position.onward(), position, None

    def prepare(self) -> None:
        self._progress = None

    def begin(self, delivered: Callable[[], int] | None) -> "_Progress":
        self._progress, self._restored = _Progress(self.upcoming, delivered), None
        self.upcoming = Position(self.upcoming.epoch + 1)
        return self._progress


class _Progress:
    def __init__(self, start: Position, delivered: Callable[[], int] | None) -> None:
        self.start, self.drawn, self.ended, self._delivered = start, 0, False, delivered

    def position(self) -> Position:
        done = min(self._delivered(), self.drawn) if self._delivered else self.drawn
        return Position(self.start.epoch, self.start.step + done, self.ended and done == self.drawn)


class Pass(Generic[T]):
    """It takes its epoch when its first batch is drawn, since a loader may call `iter` twice."""

    def __init__(self, cursor: Cursor, batches: Callable[[int, int], Iterator[T]]) -> None:
        cursor.prepare()
        self._cursor, self._make = cursor, batches
        self._begun: tuple[_Progress, Iterator[T]] | None = None

    def __iter__(self) -> "Pass[T]":
        return self

    def __next__(self) -> T:
        if self._begun is None:
            progress = self._cursor.begin(private.delivery_counter(sys._getframe().f_back))
            self._begun = progress, self._make(progress.start.epoch, progress.start.step)
        progress, batches = self._begun
        try:
            batch = next(batches)
        except StopIteration:
            progress.ended = True
            raise
        progress.drawn += 1
        return batch
