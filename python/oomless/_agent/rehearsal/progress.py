"""Decides when a rehearsal has seen enough."""

import contextlib
import weakref
from typing import Any

from . import private

# After an epoch's last batch is fetched: a prefetched step, the last one, and one after evaluating.
STEPS_AFTER_THE_EPOCH = 3
# How long to go on after the epoch in the hope of an evaluation that no DataLoader announces.
STEPS_TO_FIND_AN_EVALUATION = 100
# Unless the user set the steps: how long to wait for another optimizer, or for memory to level off.
MOST_STEPS_BY_DEFAULT = 32
# More than any gradient accumulation takes.
MOST_BACKWARDS_IN_A_STEP = 2_000


class Progress:
    def __init__(self, wanted_steps: int | None, may_go_on: bool) -> None:
        """With no number of steps, it wants an epoch and an evaluation."""
        self._may_go_on = may_go_on
        # How many steps each optimizer has taken.
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.wanted_steps = wanted_steps
        self.steps = 0
        self.shapes_varied = False
        self.evaluated = False
        self._is_evaluating = False
        self._backwards = 0
        # The shapes of this step's batches, and of the last step's.
        self._shapes: set[str] = set()
        self._last_shapes: set[str] = set()
        # Datasets, by id. Those that give the last batch before a step are being trained on.
        self._latest: int | None = None
        self._trained_on: set[int] = set()
        self._started: set[int] = set()
        self._exhausted: set[int] = set()
        self._loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._epoch_ended_at: int | None = None

    def optimizer_made(self, _result: None, optimizer: object, *_: object) -> None:
        self._optimizers.setdefault(optimizer, 0)

    def optimizer_stepped(self, optimizer: object) -> None:
        self._optimizers[optimizer] = self._optimizers.get(optimizer, 0) + 1

    @property
    def awaits_an_optimizer(self) -> bool:
        """Until its second step, an optimizer's state has not been there beside the activations."""
        return len(self._optimizers) > 1 and min(self._optimizers.values()) < 2

    def loader_made(self, _result: None, loader: object, *_: object) -> None:
        self._loaders.add(loader)

    def batch_loaded(self, _batch: object, iterator: Any) -> None:
        dataset, given = private.loader_state(iterator)
        key = self._latest = id(dataset)
        # One with no length is known to have ended only when it starts again.
        has_ended = given == 1 and key in self._trained_on
        with contextlib.suppress(TypeError):
            has_ended = given >= len(iterator)
        if has_ended:
            self._exhausted.add(key)
        self._started.add(key)
        self._is_evaluating |= bool(self.steps) and key not in self._trained_on

    def batch_seen(self, shapes: list[list[int]]) -> None:
        self._shapes.add(str(shapes))

    def mode_set(self, module: Any, *_: object) -> None:
        if self.steps and not module.training:
            self._is_evaluating = True

    def backward_ran(self) -> bool:
        """Return whether it is time to give up on ever seeing a step."""
        self._backwards += 1
        return self._backwards > MOST_BACKWARDS_IN_A_STEP and not self.steps

    def stepped(self, *, is_rising: bool) -> bool:
        """Return whether that was enough."""
        self.steps += 1
        self.evaluated |= self._is_evaluating
        if self._latest is not None:
            self._trained_on.add(self._latest)
        if self._shapes:
            # Before the first step there may be a sanity check, with shapes of its own.
            is_new = bool(self._shapes - self._last_shapes) and self.steps > 1
            self.shapes_varied |= is_new or (self.steps > 2 and self._shapes != self._last_shapes)
            self._shapes, self._last_shapes = set(), self._shapes
        if (
            self._epoch_ended_at is None
            and self._trained_on
            and self._trained_on <= self._exhausted
        ):
            self._epoch_ended_at = self.steps - 1
        is_unsettled = self._may_go_on and (is_rising or self.awaits_an_optimizer)
        if is_unsettled and self.steps < MOST_STEPS_BY_DEFAULT:
            return False
        if self.wanted_steps is not None:
            return self.steps >= self.wanted_steps
        return self.epoch_finished and (self.evaluated or self._has_no_evaluation())

    @property
    def epoch_finished(self) -> bool:
        ended = self._epoch_ended_at
        return ended is not None and self.steps >= ended + STEPS_AFTER_THE_EPOCH

    def _has_no_evaluation(self) -> bool:
        is_waiting = any(id(loader.dataset) not in self._started for loader in self._loaders)
        since = self.steps - (self._epoch_ended_at or 0)
        return not is_waiting and since >= STEPS_TO_FIND_AN_EVALUATION
