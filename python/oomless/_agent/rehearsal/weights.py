"""Leaves a large model's weights undrawn on the host, since no kernel will ever read them.

Drawing them takes longer than the rest of the rehearsal, and their pages would take as much RAM on
each rank as the model does.
"""

import functools
import sys
import weakref
from typing import Any

import torch

from . import private

# All ranks together draw this much as usual, so a small job's random numbers stay its own.
DRAWN_BYTES = 256 << 20
SMALLEST_SKIPPED = 256 << 10


class Undrawn:
    def __init__(self, ranks: int) -> None:
        self.skipped = False
        self._allowance = DRAWN_BYTES // ranks
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def install(self) -> None:
        for owner, name in (
            (torch.Tensor, "uniform_"),
            (torch.Tensor, "normal_"),
            private.TRUNCATED_NORMAL,
        ):
            setattr(owner, name, self._unless_large(getattr(owner, name)))
        setattr(*private.TRUNCATED_NORMAL, _in_one_draw(getattr(*private.TRUNCATED_NORMAL)))

    def weight_seen(self, weight: torch.Tensor) -> None:
        """Some models draw through `.data`, which only shares the weight's storage."""
        if _is_large(weight):
            self._weights[private.storage_id(weight)] = weight

    def _unless_large(self, draw: Any) -> Any:
        @functools.wraps(draw)
        def maybe_draw(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if _is_large(tensor) and (
                tensor.requires_grad
                or private.storage_id(tensor) in self._weights
                or sys._getframe(1).f_globals is vars(torch.nn.init)
            ):
                self._allowance -= tensor.nbytes
                if self._allowance < 0:
                    self.skipped = True
                    return tensor
            return draw(tensor, *args, **kwargs)

        return maybe_draw


def _in_one_draw(draw: Any) -> Any:
    """Torch draws again until no value is out of range, and on the device none is known."""

    @functools.wraps(draw)
    def truncated(
        tensor: Any, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> Any:
        if not tensor.is_cuda:
            return draw(tensor, mean, std, a, b, generator=generator)
        with torch.no_grad():
            return tensor.normal_(mean, std, generator=generator).clamp_(a, b)

    return truncated


def _is_large(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return (
        is_plain
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.nbytes >= SMALLEST_SKIPPED
    )
