"""Each device's peak, and what held it, from the allocator's own history."""

import contextlib
import time
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import source
from . import nullgpu, private

# The history kept of one step. With more events than this, its end is looked at.
MOST_EVENTS = 200_000
MOST_LINES = 8
# Reading the history is slow, so a peak is looked into again only when it has risen this much.
WORTH_A_LOOK = 1.01
LEAST_RISE = 1 << 20


class Block(NamedTuple):
    size: int
    kind: str
    place: tuple[str, int] | None


def _origin(frames: list[dict[str, Any]]) -> tuple[str, tuple[str, int] | None]:
    """What kind of memory this stack allocates, and its innermost line outside torch."""
    kind, place, is_in_torch = None, None, True
    for frame in frames:
        file, function = frame["filename"], frame["name"]
        if place is None and source.is_outside_torch(file):
            place, is_in_torch = (file, frame["line"]), False
        if kind is None:
            if file.endswith("/_higher_order_ops/flex_attention.py"):
                kind = "flex_attention"
            elif is_in_torch and ("/fsdp/" in file or file.endswith("/nn/parallel/distributed.py")):
                holds_weights = "/fsdp/" in file and "reduce" not in function
                kind = "gathered_weights" if holds_weights else "buckets"
            elif "/torch/optim/" in file:
                kind = "update"
            elif "/torch/nn/modules/" in file or "closure" in function or "backward" in function:
                kind = "activations"
        if kind and place:
            break
    return kind or "activations", place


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
        # The fullest moment of the training passes, of the optimizer's update and of inference.
        self.moments: dict[str, list[Block]] = {}

    def look(
        self,
        live: dict[int, Block],
        events: list[Any],
        earlier: dict[int, str],
        had_gradients: Callable[[int], bool],
    ) -> None:
        """Undo the events from the last, to find the fullest moments."""
        total = sum(block.size for block in live.values())
        best = {name: (sum(b.size for b in blocks), -1) for name, blocks in self.moments.items()}
        if not events:
            best.setdefault("passes", (total, 0))
        # Each block's life, as the events that began and ended it.
        lives: list[tuple[int, int, Block]] = []
        ends = dict.fromkeys(live, len(events) + 1)
        for number in reversed(range(len(events))):
            event = events[number]
            if event["action"] == "free_requested":
                live[event["addr"]] = Block(event["size"], *_origin(event.get("frames", [])))
                ends[event["addr"]] = number
                total += event["size"]
            elif event["action"] == "alloc" and (block := live.pop(event["addr"], None)):
                moment = "passes" if had_gradients(event.get("time_us", 0)) else "inference"
                moment = "update" if block.kind in ("update", "optimizer") else moment
                if total > best.get(moment, (0, 0))[0]:
                    best[moment] = total, number
                lives.append((number, ends[event["addr"]], block))
                total -= block.size
        for address, block in live.items():
            # It is from before this step, which may have replaced it.
            lives.append((-1, ends[address], block._replace(kind=earlier.get(address, block.kind))))
        for moment, (_, number) in best.items():
            if number >= 0:
                self.moments[moment] = [block for born, end, block in lives if born <= number < end]

    def report(self) -> dict[str, object]:
        splits: dict[str, Counter[str]] = {name: Counter() for name in self.moments}
        for name, blocks in self.moments.items():
            for block in blocks:
                splits[name][block.kind] += block.size
        fullest = max(splits, key=lambda name: splits[name].total(), default="")
        sizes: Counter[tuple[str, tuple[str, int] | None]] = Counter()
        counts = sizes.copy()
        for block in self.moments.get(fullest, []):
            sizes[block.kind, block.place] += block.size
            counts[block.kind, block.place] += 1
        lines = [
            {
                "kind": kind,
                "bytes": size,
                "tensors": counts[kind, place],
                "location": place and source.location(*place),
            }
            for (kind, place), size in sizes.most_common(MOST_LINES)
        ]
        passes = self.moments.get("passes", [])
        largest = max((block.size for block in passes if block.kind == "activations"), default=0)
        return {"lines": lines, "largest_activation": largest, **splits}


class Peaks:
    def __init__(self) -> None:
        self._devices: dict[int, Device] = {}
        self._reports: dict[int, dict[str, object]] = {}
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
        if not private.in_backward():
            self._modes.append((time.time_ns() // 1000, torch.is_grad_enabled()))

    def _had_gradients(self, microseconds: int) -> bool:
        at = bisect_right(self._modes, (microseconds, True))
        return at == 0 or self._modes[at - 1][1]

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
        risen = {
            ordinal: device
            for ordinal, device in self._devices.items()
            if device.allocated > device.looked_at * WORTH_A_LOOK
        }
        with private.without_overrides():
            kinds = self._kinds()
        snapshot = private.snapshot() if risen else {}
        for ordinal, device in risen.items():
            live = {}
            for segment in (each for each in snapshot["segments"] if each["device"] == ordinal):
                for block in segment["blocks"]:
                    if block["state"] == "active_allocated":
                        kind, place = _origin(block.get("frames", []))
                        kind = kinds.get(block["address"], kind)
                        live[block["address"]] = Block(block["requested_size"], kind, place)
            device.look(
                live, snapshot["device_traces"][ordinal], self._last_kinds, self._had_gradients
            )
            device.looked_at = device.allocated
            self._reports[ordinal] = device.report()
        self._last_kinds = kinds

    def _weights(self) -> Iterator[Any]:
        for module in list(self._modules.values()):
            yield from private.own_tensors(module)
        for optimizer in list(self._optimizers.values()):
            yield from (weight for group in optimizer.param_groups for weight in group["params"])

    def _kinds(self) -> dict[int, str]:
        """What the blocks that modules and optimizers hold are, by their addresses."""
        weights = list({id(weight): weight for weight in self._weights()}.values())
        gradients = [_address(w.grad) for w in weights if w.is_leaf and w.grad is not None]
        states = [state for each in self._optimizers.values() for state in each.state.values()]
        kept = [part for state in states if isinstance(state, dict) for part in state.values()]
        return {
            **{_address(part): "optimizer" for part in kept if isinstance(part, torch.Tensor)},
            **dict.fromkeys(gradients, "gradients"),
            **dict.fromkeys(map(_address, weights), "weights"),
        }

    def report(self) -> list[dict[str, object]]:
        return [
            {
                **self._reports.get(ordinal, {}),
                **(nullgpu.usage(ordinal) or {}),
                "allocated": device.allocated,
                "reserved": device.reserved,
                "retries": device.retries,
                "refusals": device.refusals,
                "floors": device.floors,
            }
            for ordinal, device in self._devices.items()
        ]
