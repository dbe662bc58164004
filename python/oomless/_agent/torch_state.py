"""Reads what torch keeps in private: modules' tables, loaders' indices and the allocator's hook."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .torch_hooks import after

_INDICES = "_oomless_indices"


def own_tensors(module: Any) -> Iterator[torch.Tensor]:
    """Its parameters and buffers, without running any of its code."""
    tables = vars(module).get("_parameters", {}), vars(module).get("_buffers", {})
    return (tensor for table in tables for tensor in table.values() if tensor is not None)


def own_modules(module: Any) -> Iterator[Any]:
    return (child for child in vars(module).get("_modules", {}).values() if child is not None)


def training_state(weights: Iterable[Any], optimizers: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """The optimizers' state, gradients and weights, in that order and each with its kind."""
    every = {id(weight): weight for weight in weights}
    for optimizer in list(optimizers):
        every |= {id(it): it for group in optimizer.param_groups for it in group["params"]}
        for state in optimizer.state.values():
            parts = state.values() if isinstance(state, dict) else ()
            yield from (("optimizer", part) for part in parts if isinstance(part, torch.Tensor))
    for weight in every.values():
        if weight.is_leaf and weight.grad is not None:
            yield "gradients", weight.grad
    yield from (("weights", weight) for weight in every.values())


def weak_storage(storage: Any) -> tuple[int, Any]:
    """Its name as in `TensorFacts`, and a reference that can tell when it has `expired()`."""
    return storage._cdata, StorageWeakRef(storage)  # type: ignore[no-untyped-call, unused-ignore]


def when_refused(observer: Callable[[int, int, int, int], None]) -> None:
    """It is told the device, the request, the card's size and what is free, and must not raise."""
    torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined, unused-ignore]


def runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def keep_indices() -> None:
    """Have each loader remember what its sampler gave for the batches that are under way."""

    def keep(indices: object, iterator: Any) -> None:
        if (kept := iterator.__dict__.get(_INDICES)) is None:
            ahead = iterator._num_workers * (getattr(iterator, "_prefetch_factor", 0) or 0)
            kept = iterator.__dict__[_INDICES] = deque(maxlen=2 * ahead + 2)
        kept.append((iterator.__dict__.get("_send_idx"), indices))

    after(_BaseDataLoaderIter, "_next_index", keep)


def indices_of_last_batch(iterator: Any) -> list[Any]:
    """Empty for a dataset that has none, or a loader that does not keep to its sampler's order."""
    received = getattr(iterator, "_rcvd_idx", None)
    task = received and received - 1
    kept = reversed(iterator.__dict__.get(_INDICES, ()))
    indices = next((indices for number, indices in kept if number == task), None)
    if indices is None or not getattr(iterator, "_in_order", True):
        return []
    indices = list(indices) if iterator._auto_collation else [indices]
    return [] if not indices or indices[0] is None else indices
