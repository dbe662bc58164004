"""Answers the operations that bring device values to the host, or take a shape from them."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import guesses
from .guesses import Guesses
from .mirrors import Mirrors, Trust, Value, is_small
from .operation import Operation

UNIQUES = {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}
# These read from the device to learn the size of their result, or to check their input.
ASKING = UNIQUES | {"nonzero", "repeat_interleave", "multinomial"}


class _Thread(threading.local):
    # What the reads from the device inside the current operation should find, in order.
    answers: list[int] | None = None
    # How many followed operations it is inside.
    depth = 0


class Reads:
    def __init__(self, mirrors: Mirrors, made: Guesses) -> None:
        self._mirrors = mirrors
        self._guesses = made
        self.thread = _Thread()

    def device_was_read(self) -> int | None:
        """What a copy from the device should find. The null GPU asks this."""
        if answers := self.thread.answers:
            return answers.pop(0) if len(answers) > 1 else answers[0]
        self._guesses.note("raw")
        return None

    def answering(self, answers: list[int] | None, run: Callable[[], Any]) -> Any:
        thread = self.thread
        outer, thread.answers = thread.answers, answers
        try:
            return run()
        finally:
            thread.answers = outer

    def answers_for(self, op: Operation, named: dict[str, Any]) -> list[int] | None:
        """For an operation in `ASKING`. With these, its kernel allocates what it really would."""
        tensor = named[op.names[0]]
        value = self._mirrors.read(tensor)
        if op.name == "multinomial":
            # Older torch asks whether the probabilities are valid, and then if any row is zero.
            return [1, 0]
        if op.name == "nonzero":
            return [self._count_true(tensor, value)]
        if op.name in UNIQUES:
            return [self._count_distinct(op, named, value)]
        if value is None and named.get("output_size") is None:
            self._guesses.note("unbounded")
            return [tensor.numel()]
        return None

    def _count_true(self, mask: Tensor, value: Value | None) -> int:
        if value is None or value.trust is Trust.GUESSED:
            self._guesses.note("selection", mask.numel())
            return mask.numel()
        count = int(value.data.count_nonzero()) * (1 if value.data.dim() else mask.numel())
        if value.trust is not Trust.KNOWN:
            self._guesses.note("finite" if value.trust is Trust.FINITE else "placed", count)
        return count

    def _count_distinct(self, op: Operation, named: dict[str, Any], value: Value | None) -> int:
        tensor, dimension = named["self"], named.get("dim")
        if value is None or value.trust is not Trust.KNOWN or not is_small(tensor):
            count: int = tensor.numel() if dimension is None else tensor.shape[dimension]
            self._guesses.note("distinct", count)
            return count
        data = value.data.expand(tensor.shape)
        if tensor.dtype is torch.bool and op.name.startswith("_unique"):
            # This kernel asks how many are true.
            return int(data.sum())
        settings = {name: named[name] for name in named if name != "self"}
        return int(op.call(data, **settings)[0].shape[dimension or 0])

    def item(self, tensor: Tensor) -> Any:
        value = self._mirrors.read(tensor)
        if self.thread.answers and (value is None or value.trust is not Trust.KNOWN):
            return self.device_was_read()
        # Inside an operation it is an index being checked, and zero is in range.
        fallback = torch.zeros((), dtype=tensor.dtype) if self.thread.depth else None
        return self._shown(tensor, value, fallback).reshape(-1)[0].item()

    def copy_to_host(self, run: Callable[[], Any], target: Tensor, origin: Tensor) -> Any:
        value = self._mirrors.read(origin)
        result = self.answering([0], run)
        if target.numel():
            target.detach().copy_(self._shown(origin, value))
        return result

    def equal(self, run: Callable[[], Any], tensors: tuple[Tensor, ...]) -> bool:
        # It looks at the values only if the shapes are the same.
        if not self.answering([1], run):
            return False
        one, other = (self._shown(tensor, self._mirrors.read(tensor)) for tensor in tensors)
        return bool((one == other).all())

    def _shown(self, tensor: Tensor, value: Value | None, fallback: Tensor | None = None) -> Tensor:
        """What the script sees of a device tensor."""
        if value is not None and value.trust is Trust.KNOWN:
            return value.data
        data = value.data if value else guesses.stand_in(tensor) if fallback is None else fallback
        if value is not None and value.trust is Trust.FINITE:
            self._guesses.note("finite")
        else:
            if data.dtype is torch.bool and tensor.numel() == 1 and self._guesses.is_stuck():
                data = ~data
            self._guesses.note("read", data.item() if data.numel() == 1 else "")
        return data
