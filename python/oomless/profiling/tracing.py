"""Records a step's allocations.

Torch's profiler says in which operation each was made, on any device. On a GPU it gives the size of
the block, so the size that was asked for comes from the allocator's history.
"""

from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch

from . import private

# A label, a call, an address and a size. crates/plan/src/profile/learn/mod.rs says what they mean.
Event = tuple[int, int, int, int]


class TracingError(RuntimeError):
    pass


class Tracer:
    def __init__(self, device: torch.device) -> None:
        if private.is_profiler_on():
            raise TracingError(
                "oomless.profile uses torch's profiler, which is already running. "
                "Call it before the profiler starts"
            )
        self._device = device
        self._labels: dict[tuple[int, str], int] = {}

    def trace(self, step: Callable[[], None]) -> list[Event]:
        with private.history(self._device):
            with private.event_tree() as roots:
                step()
            events = self._read(roots)
            return self._as_requested(events) if self._device.type == "cuda" else events

    def _read(self, roots: list[Any]) -> list[Event]:
        timed: list[tuple[int, Event]] = []
        # An annotation may span the whole step, so the calls are the operations inside it.
        waiting = [(root, 0, 0) for root in reversed(roots)]
        calls = 0
        while waiting:
            event, label, call = waiting.pop()
            if children := event.children:
                name = event.name
                if not call and "::" in name:
                    call = calls = calls + 1
                label = self._labels.setdefault((label, name), len(self._labels) + 1)
                waiting += [(child, label, call) for child in reversed(children)]
                continue
            fields = event.extra_fields
            if type(fields) is private.Allocation and fields.device == self._device:
                size = max(fields.alloc_size, 0)
                timed.append((event.start_time_ns, (label, call, fields.ptr, size)))
        return [event for _, event in sorted(timed, key=itemgetter(0))]

    def _as_requested(self, events: list[Event]) -> list[Event]:
        sizes = defaultdict(list)
        for address, size in private.requests(self._device):
            sizes[address].append(size)
        try:
            # From the end, since a history of the job's own begins before this step.
            backwards = [(*e[:3], e[3] and sizes[e[2]].pop()) for e in reversed(events)]
        except IndexError:
            raise TracingError(
                "the memory history that is being recorded does not hold a whole step. "
                "Call oomless.profile before it starts, or raise its max_entries"
            ) from None
        return backwards[::-1]
