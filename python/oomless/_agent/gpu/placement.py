"""Reports the lines that put a model or a checkpoint on each card."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import source, torch_hooks, torch_state
from ..channel import Channel

MOST_PLACES = 32
MOST_STORAGES = 20_000
# What a line has loaded is reported again when it has risen by this factor.
RISE = 1.05

Line = tuple[str, int] | None


def card(index: int) -> str:
    """Ranks may each see their own card as number 0."""
    return str(getattr(torch.cuda.get_device_properties(index), "uuid", index))


class Placement:
    def __init__(self, channel: Callable[[], Channel]) -> None:
        self._channel = channel
        self._first_use: Line = None
        self._models: set[int] = set()
        # By card and line: the bytes that were loaded there, and those that were last reported.
        self._loaded: dict[tuple[int, Line], list[int]] = {}
        # What checkpoints put on a card, by storage, with a weak reference to it and its line.
        self._storages: dict[int, tuple[Any, int, int, Line]] = {}

    def start(self) -> None:
        for name in ("to", "cuda"):
            torch_hooks.after(torch.nn.Module, name, self._moved)
        torch_hooks.after(torch.optim.Optimizer, "__init__", self._optimizer_made)
        torch_hooks.after(torch.serialization, "default_restore_location", self._restored)

    def cuda_started(self) -> None:
        self._first_use = source.innermost_user_line(sys._getframe())
        self._report("context", torch.cuda.current_device(), self._first_use)

    def kept_checkpoints(self, device: int) -> dict[int, tuple[int, Line]]:
        """The bytes and line of each storage that was loaded there and is still alive."""
        return {
            storage: (size, line)
            for storage, (reference, index, size, line) in self._storages.items()
            if index == device and not reference.expired()
        }

    def _moved(self, module: Any, *_: object) -> None:
        self._model_seen(next(module.parameters()), source.innermost_user_line)

    def _optimizer_made(self, _result: None, optimizer: Any, *_: object) -> None:
        # No `to` was seen, so the model was built on its card.
        self._model_seen(optimizer.param_groups[0]["params"][0], lambda _: self._first_use)

    def _model_seen(self, weight: Any, line: Callable[[Any], Line]) -> None:
        if weight.is_cuda and (index := weight.device.index) not in self._models:
            self._models.add(index)
            self._report("model", index, line(sys._getframe()))

    def _restored(self, storage: Any, *_: object) -> None:
        if storage.device.type != "cuda" or len(self._loaded) > MOST_PLACES:
            return
        index, line = storage.device.index, source.innermost_user_line(sys._getframe())
        if len(self._storages) < MOST_STORAGES:
            name, reference = torch_state.weak_storage(storage)
            self._storages[name] = reference, index, storage.nbytes(), line
        totals = self._loaded.setdefault((index, line), [0, 0])
        totals[0] += storage.nbytes()
        if totals[0] > totals[1] * RISE:
            totals[1] = totals[0]
            self._report("checkpoint", index, line, bytes=totals[0])

    def _report(self, what: str, index: int, line: Line, **more: int) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        facts = {"what": what, "device": index, "card": card(index), **more}
        facts |= {"location": line and source.location(*line)}
        facts |= {"visible": torch.cuda.device_count()}
        facts |= {"is_rank": distributed or "LOCAL_RANK" in os.environ}
        self._channel().note(placed=facts)
