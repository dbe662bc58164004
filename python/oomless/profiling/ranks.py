"""Profiling on several ranks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from . import private

T = TypeVar("T")


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_first() -> bool:
    return not is_distributed() or distributed.get_rank() == 0


def must_keep_step(modules: list[Any], optimizers: list[Any], weights: list[torch.Tensor]) -> bool:
    """Whether a step has collectives even without DDP's."""
    return is_distributed() and (
        any(map(private.is_sharded, weights))
        or any(isinstance(module, torch.nn.SyncBatchNorm) for module in modules)
        or any(type(each).__module__.startswith("torch.distributed.") for each in optimizers)
    )


def of_first_rank(value: T) -> T:
    values = [value]
    distributed.broadcast_object_list(values, src=0)
    return values[0]


def on_first_rank(call: Callable[[], T]) -> T:
    """Every rank gets its result, or its error."""
    outcome: Any = None
    try:
        outcome = call() if is_first() else None
    except Exception as error:
        outcome = error
    if isinstance(outcome := of_first_rank(outcome), Exception):
        raise outcome
    return cast(T, outcome)


def most(figure: int) -> int:
    figures = [0] * distributed.get_world_size()
    distributed.all_gather_object(figures, figure)
    return max(figures)


@contextlib.contextmanager
def without_ddp() -> Iterator[set[Any]]:
    """Has DDP call its module and nothing else. Gives the wrappers that have been called.

    Its buckets are there already. This way no rank waits for another, so one may profile alone or
    recover from running out of memory, and DDP never learns of these steps.
    """
    called = set()

    def forward(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        called.add(ddp)
        args, kwargs = private.to_device_of(ddp, args, kwargs)
        return ddp.module(*args, **kwargs)

    real = DistributedDataParallel.forward
    try:
        DistributedDataParallel.forward = forward  # type: ignore[assignment, method-assign, unused-ignore]
        yield called
    finally:
        DistributedDataParallel.forward = real  # type: ignore[method-assign, unused-ignore]
