"""Every private name of torch that profiling uses."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C
_memory: Any = torch.cuda.memory
_optimizer: Any = import_module("torch.optim.optimizer")

Allocation = _C._profiler._ExtraFields_Allocation


def is_profiler_on() -> bool:
    return bool(_C._autograd._profiler_enabled())


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Kineto prints a line as it starts, and another as it stops."""
    with open(os.devnull, "wb") as nowhere:
        stderr = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


@contextlib.contextmanager
def event_tree() -> Iterator[list[Any]]:
    """Afterwards, the list has each thread's outermost events."""
    roots: list[Any] = []
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)  # type: ignore[no-untyped-call, unused-ignore]
    try:
        with _without_stderr():
            profiler.__enter__()
        # What a GPU frees outside any operation is otherwise left out of the tree.
        with torch.autograd.profiler.record_function("step"):
            yield roots
    finally:
        if is_profiler_on():
            with _without_stderr():
                # The profiler's own exit would spend most of its time on tables.
                roots += _C._autograd._disable_profiler().experimental_event_tree()
                torch.autograd.profiler._run_on_profiler_stop()  # type: ignore[no-untyped-call, unused-ignore]


@contextlib.contextmanager
def history(device: torch.device) -> Iterator[None]:
    """Has the CUDA allocator record its history. One that is already being recorded goes on."""
    if device.type != "cuda" or _C._cuda_isHistoryEnabled():
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            _memory._record_memory_history("all", None, "python", sys.maxsize)
            yield
        finally:
            _memory._record_memory_history(None)


def has_expandable_segments() -> bool:
    return bool(_memory._snapshot()["allocator_settings"]["expandable_segments"])


def requests(device: torch.device) -> list[tuple[int, int]]:
    """The address and requested size of each allocation in the history."""
    events = _memory._snapshot()["device_traces"][device.index]
    return [(event["addr"], event["size"]) for event in events if event["action"] == "alloc"]


@contextlib.contextmanager
def without_step_hooks(optimizers: list[Any]) -> Iterator[None]:
    """Hooks count steps and update averages of the weights, and these steps are not the job's."""
    tables = [_optimizer._global_optimizer_pre_hooks, _optimizer._global_optimizer_post_hooks]
    for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        tables += [getattr(optimizer, name, {}) for optimizer in optimizers]
    saved = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def written_by(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation changes."""
    declared = operation._schema.arguments if hasattr(operation, "_schema") else []
    given = dict(zip((each.name for each in declared), args, strict=False), **kwargs)
    changed = (each for each in declared if each.alias_info and each.alias_info.is_write)
    return [given.get(each.name) for each in changed]


def returns_of(operation: Any) -> int:
    return len(operation._schema.returns)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def storage_of(tensor: torch.Tensor) -> int | None:
    """A name for its storage, if it has one."""
    part = local_part(tensor)
    return int(_C._storage_id(part)) if _C._has_storage(part) else None


def is_sharded(weight: torch.Tensor) -> bool:
    return any(
        hasattr(weight, name) for name in ("_local_tensor", "_is_flat_param", "_fsdp_flattened")
    )


def to_device_of(ddp: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Moves inputs as DDP does."""
    if not ddp.device_ids or not (args or kwargs):
        return args, kwargs
    device = torch.device(ddp.device_type, ddp.device_ids[0])
    moved = import_module("torch.distributed.utils")._to_kwargs(args, kwargs, device, False)
    return moved[0][0], moved[1][0]


def is_compiled(module: Any) -> bool:
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def without_compiling() -> Any:
    """torch.compile would give up for good on code that it first meets under a dispatch mode."""
    set_stance = getattr(torch.compiler, "set_stance", None)
    return set_stance("force_eager") if set_stance else contextlib.nullcontext()


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())
