"""Every private name of torch that a rehearsal uses."""

import contextlib
import ctypes
import os
import warnings
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils.data.dataloader import _BaseDataLoaderIter

_C: Any = torch._C
_memory: Any = torch.cuda.memory

CUDA = _C.DispatchKey.CUDA
BACKEND_SELECT = _C.DispatchKey.BackendSelect
LoaderIterator = _BaseDataLoaderIter
without_overrides = _C.DisableTorchFunction
# It names a storage without making a Python object for it, which would count as a reference.
storage_id: Callable[[torch.Tensor], int] = _C._storage_id
base_of = attrgetter("_base")
# The Python function that the autograd engine is called from.
ENGINE = "_engine_run_backward"
# Where torch is patched, as owner and name.
RESET_PEAKS = _C, "_cuda_resetPeakMemoryStats"
TRUNCATED_NORMAL = torch.nn.init, "_no_grad_trunc_normal_"
# Both kinds of activation checkpointing call this, and callers cannot have imported it by name.
RECOMPUTATION = torch.utils.checkpoint, "_infer_device_type"
RECORD_HISTORY = _C, "_cuda_record_memory_history"

_libraries: dict[str, torch.library.Library] = {}


def architectures() -> list[str]:
    return str(_C._cuda_getArchFlags() or "").split()


def overlook_the_card_in_cudnn() -> None:
    """Torch refuses a card that its cuDNN has dropped, but only the first time that it looks."""
    cudnn: Any = torch.backends.cudnn
    module = vars(getattr(cudnn, "m", cudnn))
    look = module["_init"]

    def look_again() -> object:
        try:
            return look()
        except RuntimeError as error:
            if "SM <" not in str(error):
                raise
            return look()

    module["_init"] = look_again


def load_nvrtc() -> None:
    """The null GPU can replace NVRTC's functions only if it is loaded before its first use."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libcaffe2_nvrtc.so"))


def operations_with_cuda_kernels(namespace: str) -> Iterator[str]:
    """Those that choose a device themselves already have a kernel at our key, and are left out."""
    taken = set(_C._dispatch_get_registrations_for_dispatch_key("BackendSelect"))
    for name in _C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        if name.startswith(f"{namespace}::") and name not in taken:
            yield name


def schema_of(name: str) -> Any:
    base, _, overload = name.partition(".")
    return _C._get_schema(base, overload)


def operation(name: str) -> tuple[Any, Callable[..., Any]]:
    """The operation, and a function that goes on to its real kernel."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    found = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    return found, _C._dispatch_find_schema_or_throw(
        f"{namespace}::{base}", overload
    ).redispatch_boxed


def intercept(name: str, kernel: Callable[..., Any]) -> None:
    """Runs `kernel(keys, *args)` just above the device's own kernel, on every thread.

    A dispatch mode would be simpler, but autograd allocates more while one is on.
    """
    namespace, _, rest = name.partition("::")
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call, unused-ignore]
    # `Library.impl` takes ten times as long, and there are over a thousand.
    _libraries[namespace].m.impl(rest, BACKEND_SELECT, kernel, True)  # type: ignore[union-attr, unused-ignore]


def stop_recording() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _memory._record_memory_history(None)


def record_allocations(most: int) -> None:
    """Starts the allocator's history afresh."""
    stop_recording()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _memory._record_memory_history("all", "alloc", "python", max_entries=most)


def snapshot() -> Any:
    return _memory._snapshot()


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def loader_state(iterator: Any) -> tuple[object, int]:
    """Its dataset, and how many batches it has given in this pass."""
    return iterator._dataset, iterator._num_yielded


def unboxed_group(group: Any) -> Any:
    return _C._distributed_c10d.ProcessGroup.unbox(group)


def uses_nccl(group: Any) -> bool:
    return "nccl" in group._get_backend(torch.device("cuda")).name()


def is_sharded(weight: Any) -> bool:
    return hasattr(weight, "_local_tensor") or hasattr(weight, "_is_flat_param")
