"""Describes the job at the moment when the allocator refuses it, before the error unwinds.

The job may catch the error and go on, so this changes nothing, keeps nothing and takes little time.
"""

import contextlib
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from .. import source, torch_hooks, torch_state
from ..channel import BATCHES, STEPS, Channel
from ..monitor import without_collection
from .placement import Line, Placement, card

# Describing may take this long in all, and then one part in so many of the job's time.
FREE_SECONDS, PACE = 0.5, 200
MOST_FRAMES = 56
# The model's share of a card is measured at this step, when the optimizer's state is there.
SETTLED_STEP = 2
# A module with this share of an optimizer's weights is the model, and not a frozen part of it.
WHOLE_MODEL = 0.9


def _frames(innermost: list[FrameType]) -> list[tuple[str, int, str]]:
    """Innermost first, without ours. A line that repeats in each layer is given once."""
    places: dict[tuple[str, int, str], None] = {}
    for start in innermost:
        frame: FrameType | None = start
        while frame is not None:
            place = frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
            if not source.is_ours(place[0]):
                # The outermost call of a module shows where the model was called from.
                if place[2] == "_call_impl":
                    places.pop(place, None)
                places[place] = None
            frame = frame.f_back
    stack, half = [*places], MOST_FRAMES // 2
    return stack if len(stack) <= MOST_FRAMES else stack[:half] + stack[-half:]


class Refusals:
    def __init__(self, channel: Callable[[], Channel]) -> None:
        self._channel = channel
        self._placement = Placement(channel)
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        # The modules that `eval` was called on, each with the step at which it last was.
        self._evaluated: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._batches_at_backward = 0
        # That of the last batch, and whether that came after the last backward pass.
        self._dataset: int | None = None
        self._is_fresh = False
        self._trained_on: set[int | None] = {None}
        self._started, self._spent = time.monotonic(), 0.0
        self._unsent: dict[str, Any] | None = None
        self._is_profiling = False

    def start(self, hooks: torch_hooks.Hooks) -> None:
        self._placement.start()
        hooks.on_step.append(self._stepped)
        hooks.on_delivery.append(self._delivered)
        torch_hooks.before_backward(self._backward_begins)
        torch_hooks.after(torch.nn.Module, "eval", self._eval_called)
        torch_hooks.after(torch.optim.Optimizer, "__init__", self._optimizer_made)
        torch_hooks.when_cuda_starts(self._cuda_started)
        torch_hooks.while_profiling(self._aside)

    def finish(self) -> None:
        """A job that was refused many times may die of one that there was no time for."""
        if self._unsent is not None:
            self._send(self._unsent)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """`oomless.profile` goes on if a probe does not fit. Only one that it dies of counts."""
        self._is_profiling, unsent = True, self._unsent
        try:
            yield
        except torch.OutOfMemoryError:
            unsent = self._unsent
            raise
        finally:
            self._is_profiling, self._unsent = False, unsent

    def _cuda_started(self) -> None:
        # An allocator of the job's own takes no observer.
        with contextlib.suppress(Exception):
            self._placement.cuda_started()
            torch_state.when_refused(self._refused)

    def _optimizer_made(self, _result: None, optimizer: object, *_: object) -> None:
        self._optimizers.add(optimizer)
        # `from_pretrained` calls `eval`, and many train in that mode.
        self._evaluated.clear()

    def _eval_called(self, module: object, *_: object) -> None:
        self._evaluated[module] = self._channel().counters[STEPS]

    def _delivered(self, _batch: object, iterator: object, *_: object) -> None:
        dataset = id(torch_state.dataset_of(iterator))
        if dataset != self._dataset:
            self._batches_at_backward = self._channel().counters[BATCHES] - 1
        self._dataset, self._is_fresh = dataset, True

    def _backward_begins(self) -> None:
        self._batches_at_backward = self._channel().counters[BATCHES]
        self._trained_on.add(self._dataset)
        self._is_fresh = False

    def _stepped(self) -> None:
        if self._channel().counters[STEPS] == SETTLED_STEP:
            with contextlib.suppress(Exception):
                self._report_the_model()

    def _report_the_model(self) -> None:
        from .holdings import model_storages, totals

        groups = [group for each in self._optimizers for group in each.param_groups]
        if (weight := groups[0]["params"][0]).is_cuda:
            storages = model_storages([], self._optimizers, weight.device.index)
            self._channel().note(model=totals(storages))

    def _refused(self, device: int, requested: int, capacity: int, free: int) -> None:
        began, stacks = time.monotonic(), [sys._getframe()]
        with contextlib.suppress(Exception), without_collection():
            if torch_hooks.in_backward():
                # This is autograd's own thread.
                stacks += filter(torch_state.runs_backward, sys._current_frames().values())
            refusal = self._outline(device, stacks)
            refusal |= {"requested": requested, "capacity": capacity, "free": free}
            self._unsent = refusal
            has_time = self._spent < FREE_SECONDS + (began - self._started) / PACE
            if has_time and not self._is_profiling:
                with contextlib.suppress(Exception):
                    refusal |= self._details(device, stacks)
                self._send(refusal)
                self._spent += time.monotonic() - began
        # This frame is among them, and a cycle would keep the job's frames and their tensors.
        stacks.clear()

    def _outline(self, device: int, stacks: list[FrameType]) -> dict[str, Any]:
        counters, figures = self._channel().counters, torch_hooks.gpu_figures(device)
        return {
            "device": device,
            "card": card(device),
            "step": counters[STEPS],
            "batches": counters[BATCHES],
            "allocated": figures["allocated_bytes"]["all"]["current"],
            "reserved": figures["reserved_bytes"]["all"]["current"],
            "stack": _frames(stacks),
            "gradients_on": torch.is_grad_enabled(),
            "batches_since_backward": counters[BATCHES] - self._batches_at_backward,
            "is_training_data": self._is_fresh and self._dataset in self._trained_on,
            "is_untrained_data": self._dataset not in self._trained_on,
        }

    def _details(self, device: int, stacks: list[FrameType]) -> dict[str, object]:
        from .holdings import Holdings

        holdings = Holdings(device)
        details = holdings.take(stacks, self._optimizers)
        kept: Counter[Line] = Counter()
        for storage, (size, line) in self._placement.kept_checkpoints(device).items():
            kept[line] += 0 if storage in holdings.storages else size
        details["checkpoints"] = [
            {"kind": "checkpoint", "bytes": size, "location": line and source.location(*line)}
            for line, size in kept.most_common(2)
        ]
        return details | {"in_eval_mode": self._is_in_eval_mode()}

    def _is_in_eval_mode(self) -> bool:
        """Whether the model that trains has been put in that mode since the last step."""
        step = self._channel().counters[STEPS]
        lately = [it for it, at in self._evaluated.items() if at == step and not it.training]
        resting = {id(weight) for module in lately for weight in module.parameters()}
        for optimizer in self._optimizers:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if sum(id(weight) in resting for weight in weights) >= len(weights) * WHOLE_MODEL:
                return True
        return bool(resting) and not self._optimizers

    def _send(self, refusal: dict[str, Any]) -> None:
        stack = [
            {"function": function}
            | (
                source.location(file, line)
                if source.is_outside_torch(file)
                else {"file": file, "line": line}
            )
            for file, line, function in refusal["stack"]
        ]
        self._unsent = None
        self._channel().note(refusal=refusal | {"stack": stack})
