"""What stands in for a value that cannot be known, and where each was needed."""

import contextlib
import math
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import source
from .mirrors import Trust, Value, is_small

MOST_LISTED = 40
# A loop that waits for an unknown condition to change gets this many turns.
MOST_TURNS = 512

_TRUE, _FALSE = torch.tensor(True, device="cpu"), torch.tensor(False, device="cpu")
_ZERO = torch.tensor(0, device="cpu")
_FINDS_NON_FINITE = {"isnan", "isposinf", "isneginf"}
_PICKS_AN_INDEX = {"argmax", "argmin", "max", "min", "kthvalue", "median", "mode", "searchsorted"}
_PICKS_DISTINCT_INDICES = {"topk", "sort", "multinomial"}
EVERYTHING = Value(_TRUE, Trust.GUESSED)
# The status of a factorisation that worked.
FACTORISED = Value(_ZERO, Trust.KNOWN)


class Guesses:
    """Each guess that the script saw or that decided a shape, by its line."""

    def __init__(self) -> None:
        self._made: dict[tuple[str, tuple[str, int] | None], str] = {}
        self._turns: Counter[tuple[str, int] | None] = Counter()

    def note(self, kind: str, taken_as: object = "") -> None:
        # Autograd's threads have no frames of the script's.
        find, main = source.innermost_line_outside_torch, threading.main_thread().ident or 0
        place = find(sys._getframe()) or find(sys._current_frames().get(main))
        # One that has no worst case ends the verdict, so it must not be crowded out.
        if len(self._made) < MOST_LISTED or kind == "unbounded":
            self._made.setdefault((kind, place), str(taken_as))

    def is_stuck(self) -> bool:
        """Whether a condition that was just guessed has kept a `while` going for too long."""
        place = source.innermost_line_outside_torch(sys._getframe())
        self._turns[place] += 1
        return (
            place is not None
            and not self._turns[place] % MOST_TURNS
            and source.ends_a_while(*place)
        )

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """`oomless.profile` copies weights to the host only to put them back."""
        try:
            yield
        finally:
            for kind, place in list(self._made):
                if place and "/oomless/profiling/" in place[0]:
                    del self._made[kind, place]

    def report(self) -> list[dict[str, object]]:
        return [
            {"kind": kind, "taken_as": taken_as, "location": place and source.location(*place)}
            for (kind, place), taken_as in list(self._made.items())[: 2 * MOST_LISTED]
        ]


def stand_in(tensor: Tensor) -> Tensor:
    """One is a loss that can be logged and divided by, and a size that is not empty."""
    return torch.ones((), dtype=tensor.dtype)


def of_output(name: str, named: dict[str, Any], output: Tensor, outputs: int) -> Value | None:
    """A guess at what an operation made of unknown inputs, if it is a mask or indices."""
    args = tuple(named.values())
    if output.dtype is torch.bool and outputs == 1:
        return _condition(name, args[:2], output)
    picks = name in _PICKS_AN_INDEX or name in _PICKS_DISTINCT_INDICES
    if picks and output.dtype is torch.int64 and args[0].is_floating_point():
        return _indices(name, named.get("dim", -1), output)
    return None


def _condition(name: str, args: tuple[Any, ...], result: Tensor) -> Value:
    """A test of unknown values. A mask selects everything, and no value is NaN or infinite."""
    if name in _FINDS_NON_FINITE:
        return Value(_FALSE, Trust.FINITE)
    if name in ("eq", "ne") and args[0] is args[1]:
        return Value(_TRUE if name == "eq" else _FALSE, Trust.FINITE)
    with_infinity = any(isinstance(arg, float) and math.isinf(arg) for arg in args)
    if name in ("eq", "ne", "lt", "le", "gt", "ge") and (with_infinity or result.numel() == 1):
        answer = getattr(torch, name)(*(stand_in(x) if isinstance(x, Tensor) else x for x in args))
        return Value(answer, Trust.FINITE if with_infinity else Trust.GUESSED)
    return EVERYTHING


def _indices(name: str, dimension: int, result: Tensor) -> Value | None:
    """Valid indices. Every row picks the same ones, which is the worst case for routing."""
    if name in _PICKS_AN_INDEX or not result.dim():
        return Value(_ZERO, Trust.GUESSED)
    if not is_small(result):
        return None
    shape = [1] * result.dim()
    shape[dimension] = result.shape[dimension]
    return Value(torch.arange(shape[dimension]).view(shape).expand(result.shape), Trust.GUESSED)
