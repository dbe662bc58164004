"""Each device's peak, with the allocator's history around it for the supervisor to replay."""

import contextlib
import pickle
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import torch_hooks, torch_state
from ..channel import Channel
from . import nullgpu, private

# The history kept of one step. With more events than this, its end is looked at.
MOST_EVENTS = 200_000
# Reading the history is slow, so a peak is looked into again only when it has risen this much.
WORTH_A_LOOK = 1.01
LEAST_RISE = 1 << 20


def _address(tensor: Any) -> int:
    tensor = private.local_part(tensor)
    if not tensor.is_cuda or tensor.layout is not torch.strided:
        return 0
    return int(tensor.data_ptr() - tensor.storage_offset() * tensor.itemsize)


class Device:
    def __init__(self) -> None:
        self.allocated = self.reserved = self.looked_at = self.retries = self.refusals = 0
        self.retries_aside = self.refusals_aside = 0
        # What was allocated after each of the last steps.
        self.floors: list[int] = []


class Peaks:
    def __init__(self, channel: Callable[[], Channel]) -> None:
        self._channel = channel
        self._devices: dict[int, Device] = {}
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._last_kinds: dict[int, str] = {}
        self._is_restarting = self._script_records = self._is_aside = False
        # Whether gradients were on, from each time in this step, in microseconds.
        self._modes: list[tuple[int, bool]] = []
        # The bytes of the weights that an optimizer has, and has never had a gradient for.
        self.idle_weights = 0

    def gradients_switched(self, *_: object) -> None:
        if len(self._modes) > MOST_EVENTS:
            del self._modes[: MOST_EVENTS // 2]
        if not torch_hooks.in_backward():
            self._modes.append((time.time_ns() // 1000, torch.is_grad_enabled()))

    def is_rising(self) -> bool:
        """Whether memory between steps has lately risen, since the first step's state was made."""
        floors = (device.floors[1:][-4:] for device in self._devices.values())
        return any(each and each[-1] - each[0] >= LEAST_RISE for each in floors)

    def module_seen(self, module: object) -> None:
        self._modules[id(module)] = module

    def optimizer_seen(self, optimizer: object) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def history_set(self, *_: object) -> None:
        """A script that records the history itself keeps it."""
        self._script_records |= not self._is_restarting

    def restart_history(self) -> None:
        if not self._script_records:
            self._is_restarting = True
            private.record_allocations(MOST_EVENTS)
            self._is_restarting = False

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """A profile's steps leave no mark on the figures, unless they end for want of memory."""
        usages = {ordinal: nullgpu.usage(ordinal) or {} for ordinal in self.measure()}
        self.look()
        self._is_restarting = self._is_aside = True
        if not self._script_records:
            private.stop_recording()
        try:
            yield
        except torch.OutOfMemoryError:
            usages = {}
            raise
        finally:
            for ordinal, usage in usages.items():
                device, stats = self._devices[ordinal], torch.cuda.memory_stats(ordinal)
                device.retries_aside = stats["num_alloc_retries"] - device.retries
                device.refusals_aside = stats["num_ooms"] - device.refusals
                torch.cuda.reset_peak_memory_stats(ordinal)
                nullgpu.lower_peak(ordinal, usage["card_peak"])
            self._is_restarting = self._is_aside = False
            self.restart_history()

    def measure(self) -> dict[int, int]:
        """Take in the allocator's peaks. Return what is allocated on each device now."""
        now = {}
        for ordinal in range(torch.cuda.device_count()):
            if nullgpu.usage(ordinal) and not self._is_aside:
                stats = torch.cuda.memory_stats_as_nested_dict(ordinal)
                device = self._devices.setdefault(ordinal, Device())
                device.allocated = max(device.allocated, stats["allocated_bytes"]["all"]["peak"])
                device.reserved = max(device.reserved, stats["reserved_bytes"]["all"]["peak"])
                device.retries = max(0, stats["num_alloc_retries"] - device.retries_aside)
                device.refusals = max(0, stats["num_ooms"] - device.refusals_aside)
                now[ordinal] = stats["allocated_bytes"]["all"]["current"]
        return now

    def stepped(self) -> None:
        for ordinal, allocated in self.measure().items():
            floors = self._devices[ordinal].floors
            floors[:] = [*floors[-15:], allocated]
        self.look()
        self.restart_history()
        self._modes.clear()
        self.idle_weights = sum(
            private.local_part(weight).nbytes
            for optimizer in self._optimizers.values()
            for group in optimizer.param_groups
            for weight in group["params"]
            if weight.is_leaf and weight.grad is None and weight not in optimizer.state
        )

    def look(self) -> None:
        risen = [it for it in self._devices.values() if it.allocated > it.looked_at * WORTH_A_LOOK]
        with private.without_overrides():
            kinds = self._kinds()
        if risen:
            # crates/diagnose/src/snapshot/moments.rs reads these.
            labels = {"kinds": kinds, "earlier_kinds": self._last_kinds, "modes": dict(self._modes)}
            self._channel().attach_history(pickle.dumps(private.snapshot() | labels))
        for device in risen:
            device.looked_at = device.allocated
        self._last_kinds = kinds

    def _kinds(self) -> dict[int, str]:
        """What the blocks that modules and optimizers hold are, by their addresses."""
        weights = [
            it for module in self._modules.values() for it in torch_state.own_tensors(module)
        ]
        state = torch_state.training_state(weights, self._optimizers.values())
        return {_address(tensor): kind for kind, tensor in state}

    def report(self) -> list[dict[str, object]]:
        return [
            {
                **(nullgpu.usage(ordinal) or {}),
                "allocated": device.allocated,
                "reserved": device.reserved,
                "retries": device.retries,
                "refusals": device.refusals,
                "floors": device.floors,
            }
            for ordinal, device in self._devices.items()
        ]
