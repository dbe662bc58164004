"""Under `--overflow`: counts the steps that spill, and brings the job back to the card after each.

crates/overflow does the spilling.
"""

import contextlib
import ctypes
import gc
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import torch

from . import torch_hooks
from .channel import Channel

# How many of the first steps that spill are listed, and how many of the last.
LISTED = 16
STEPS_TIMED = 32


class Overflow:
    def __init__(self, channel: Callable[[], Channel]) -> None:
        self._channel = channel
        self._library = ctypes.PyDLL(None)
        self._library.overflow_holds.restype = ctypes.c_bool
        self._figures = (ctypes.c_size_t * 3)()
        self._first: list[dict[str, Any]] = []
        self._last: deque[dict[str, Any]] = deque(maxlen=LISTED)
        self._usual: deque[float] = deque(maxlen=STEPS_TIMED)
        self._steps = self._count = 0
        self._seconds = 0.0
        self._started = time.monotonic()
        self._shapes: list[list[int]] = []
        self._streams: dict[int, Any] = {}
        self._owner: int | None = None

    def start(self, hooks: torch_hooks.Hooks) -> None:
        hooks.on_batch.append(self._batch_seen)
        hooks.on_step.append(self._stepped)
        torch_hooks.after_allocator_settings(self._settings_changed)
        torch_hooks.before_backward(self._release)
        torch_hooks.when_cuda_starts(self._cuda_started)

    def _cuda_started(self) -> None:
        self._owner, self._started = os.getpid(), time.monotonic()
        names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
        self._settings_changed(None, ",".join(os.environ.get(name, "") for name in names))

    def _settings_changed(self, _result: None, settings: str) -> None:
        if "expandable_segments:True" in settings.replace(" ", ""):
            with contextlib.suppress(Exception):
                self._library.overflow_adopt(torch_hooks.driver_table())

    def _read(self) -> list[int]:
        """What is held, the peak of this step's spill, and whether the limit has been reached."""
        self._library.overflow_figures(self._figures)
        return list(self._figures)

    def _batch_seen(self, shapes: list[list[int]]) -> None:
        if sum(map(prod, shapes)) >= sum(map(prod, self._shapes)):
            self._shapes = shapes
        self._release()

    def _release(self) -> None:
        """Evaluation takes no step, and the last step's outputs live on into this one."""
        if self._owner == os.getpid() and self._read()[0]:
            torch.cuda.empty_cache()

    def _stepped(self) -> None:
        self._steps += 1
        if self._read()[0]:
            with contextlib.suppress(Exception):
                self._settle()
        if any(self._read()[:2]):
            self._count_spill(self._steps)
        elif self._steps > 1:
            self._usual.append(time.monotonic() - self._started)
        self._library.overflow_stepped()
        self._shapes, self._started = [], time.monotonic()

    def finish(self) -> None:
        """The step that it ends in may have spilled too."""
        if self._owner == os.getpid():
            if self._read()[1]:
                self._count_spill(self._steps + 1)
            else:
                self._report()

    def _count_spill(self, step: int) -> None:
        held, peak, _ = self._read()
        peak, seconds = max(peak, held), time.monotonic() - self._started
        spill = {"step": step, "peak_bytes": peak, "kept_bytes": held, "seconds": seconds}
        if len(self._last) == LISTED and len(self._first) < LISTED:
            self._first.append(self._last[0])
        self._last.append(spill | {"shapes": self._shapes})
        self._count, self._seconds = self._count + 1, self._seconds + seconds
        self._report()

    def _report(self) -> None:
        spills = {
            "count": self._count,
            "steps": [*self._first, *self._last],
            "seconds": self._seconds,
            "usual_seconds": statistics.median(self._usual) if self._usual else None,
            "exhausted": bool(self._read()[2]),
        }
        self._channel().note(spills=spills)

    def _settle(self) -> None:
        """Give back the host memory. While PyTorch caches any, later steps would use it."""
        torch.cuda.empty_cache()
        if not self._read()[0]:
            return
        # Only these are kept: the list has tuples that other threads are still building.
        wanted = (torch.Tensor, torch.cuda.CUDAGraph)
        found = [each for each in gc.get_objects() if issubclass(type(each), wanted)]
        # A captured graph has its addresses built in.
        if not all(isinstance(each, torch.Tensor) for each in found):
            return
        torch_hooks.drop_cublas_workspaces()
        self._library.overflow_settling(True)
        try:
            with contextlib.suppress(torch.OutOfMemoryError):
                for tensor in self._stranded(found):
                    self._move(tensor)
        finally:
            self._library.overflow_settling(False)
        torch.cuda.empty_cache()

    def _stranded(self, tensors: list[Any]) -> list[torch.Tensor]:
        """What outlives the step in host memory, such as gradients and the loss. Smallest first."""
        found = {}
        for tensor in _with_gradients(tensors):
            storage = tensor.untyped_storage()
            span = ctypes.c_size_t(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            if storage.nbytes() and storage.resizable() and self._library.overflow_holds(*span):
                found[storage.nbytes(), storage.data_ptr()] = tensor
        return [found[key] for key in sorted(found)]

    def _move(self, tensor: torch.Tensor) -> None:
        """Resizing copies to a new block. On a stream of our own, that is in no host segment."""
        device, storage = tensor.device, tensor.untyped_storage()
        if device.index not in self._streams:
            self._streams[device.index] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call, unused-ignore]
        torch.cuda.synchronize(device)
        with torch.cuda.stream(self._streams[device.index]):
            storage.resize_(storage.nbytes())  # type: ignore[no-untyped-call, unused-ignore]
        torch.cuda.synchronize(device)
        # The block must not be released while the job's own stream still uses it.
        tensor.detach().record_stream(torch.cuda.current_stream(device))


def _with_gradients(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Those on a GPU. A gradient may have no Python object yet."""
    for tensor in tensors:
        has_one = torch_hooks.plain_tensor(tensor) is not None and tensor.is_leaf
        for each in (tensor, tensor.grad if has_one else None):
            if (plain := torch_hooks.plain_tensor(each)) is not None and plain.is_cuda:
                yield plain
