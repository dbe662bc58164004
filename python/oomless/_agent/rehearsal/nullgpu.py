"""Calls into the preloaded library. crates/nullgpu/src/agent.rs is the other side."""

import ctypes
from collections.abc import Callable

_ON_READ = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
_ON_KERNEL = ctypes.CFUNCTYPE(None)
_USAGE = ("context", "libraries", "nccl", "estimated", "card_peak")

_process = ctypes.PyDLL(None)
_callbacks: list[object] = []


def is_loaded() -> bool:
    return hasattr(_process, "nullgpu_listen")


def listen(on_read: Callable[[], int | None], on_foreign_kernel: Callable[[], None]) -> None:
    """`on_read` may give the count that a read from the device should find."""

    def read(address: int, length: int) -> None:
        if (count := on_read()) is not None and length <= 8:
            ctypes.memmove(address, count.to_bytes(8, "little"), length)

    _callbacks[:] = _ON_READ(read), _ON_KERNEL(on_foreign_kernel)
    _process.nullgpu_listen(*_callbacks)


def usage(ordinal: int) -> dict[str, int] | None:
    """What this process has taken of a device, if it has used it."""
    figures = (ctypes.c_uint64 * len(_USAGE))()
    index = _process.nullgpu_usage(ordinal, figures)
    named = dict(zip(_USAGE, figures, strict=True))
    return None if index < 0 else named | {"index": index, "estimated": bool(named["estimated"])}


def lower_peak(ordinal: int, peak: int) -> None:
    _process.nullgpu_lower_peak(ordinal, ctypes.c_uint64(peak))


def take_reduction() -> int:
    """The `ncclRedOp_t` of this thread's last collective, or -1."""
    return int(_process.nullgpu_take_reduction())
