"""Reads each step's floor and peak, and the batch that went with them.

Peak counters belong to the job, so they are never reset. A counter that has risen gives a step's
peak exactly. Otherwise the best there is, is what was held as the backward pass began.
"""

import contextlib
import math
import resource
import time
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

from . import torch_hooks
from .channel import STEPS, Channel

# Every one of the first steps is read. Then readings take one part in so many of the job's time.
FIRST_STEPS = 64
# However fast the job, this many are read as its steps double, so that a leak is seen to its end.
IN_EACH_DOUBLING = 16
GPU_PACE, HOST_PACE = 400, 1000
LONGEST_PAUSE = 5.0
# A batch above this mark is read out of turn. The mark sinks by this much with each reading.
SINKING = 0.98
# The host's peak is reported when it has risen by this factor.
HOST_RISE = 1.01
MOST_FEEDS, MOST_WAITING = 16, 256
# A trainer may load this many batches before it uses the first.
MOST_ACCUMULATED = 64
# What stands for a loader, where batches are the model's inputs.
MODEL_CALLS = (False, True)

Batch = tuple[int, list[list[int]]]
_NO_BATCH: Batch = (0, [])
_SIZE = itemgetter(0)


class Level(NamedTuple):
    held: int
    # The peak counter, and what to take from it to compare it with `held`.
    counter: int
    uncounted: int = 0


def _host_counter() -> int:
    """The whole process's. Asking for one thread's saves adding up the others' times."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_maxrss << 10


def _host_level() -> Level:
    with open("/proc/self/status", "rb", buffering=0) as file:
        status = file.read(1 << 14)

    def size(field: bytes) -> int:
        return int(status.partition(field)[2][:24].split()[0]) << 10 if field in status else 0

    held = size(b"RssAnon:") + size(b"RssShmem:") + size(b"VmSwap:")
    return Level(held or size(b"VmRSS:"), _host_counter(), size(b"RssFile:"))


class Feed:
    """The batches of one loader that no step has taken yet."""

    def __init__(self) -> None:
        self.waiting: list[Batch] = []
        # Batches, less backward passes.
        self.ahead = 0

    def take(self) -> Batch:
        """The step's largest. Accelerate and other prefetchers load one batch early."""
        used = len(self.waiting) - (self.ahead == 1)
        taken, self.waiting = self.waiting[:used], self.waiting[used:]
        return max(taken, key=_SIZE, default=_NO_BATCH)


class Readings:
    def __init__(self, channel: Callable[[], Channel]) -> None:
        self._channel = channel
        self._feeds: dict[int, Feed] = {}
        # The feed of the last batch, and that of the last backward pass.
        self._feed = self._trained_on = Feed()
        # No backward pass has followed the last batch.
        self._is_unused = False
        self._large = self._largest_unread = 0.0
        self._due = self._survey_due = 0.0
        self._is_wanted = True
        self._device: int | None = None
        self._forward = self._capacity = 0
        # The host's may begin as that of the process that started this one.
        self._counter = _host_counter()
        self._host_mark = self._counter * HOST_RISE

    def start(self, hooks: torch_hooks.Hooks) -> None:
        hooks.on_loader.append(self._loader_started)
        hooks.on_load.append(self._loaded)
        hooks.on_step.append(self._stepped)
        torch_hooks.before_backward(self._backward_begins)

    def finish(self) -> None:
        """The step that it ends in may have set a peak too."""
        channel = self._channel()
        step = channel.counters[STEPS] + 1
        self._watch_host(step)
        self._survey(channel)
        self._read(step, self._feed.take(), at_exit=True)

    def _loaded(self, loader: int, size: int, shapes: list[list[int]]) -> None:
        if loader not in self._feeds:
            if len(self._feeds) >= MOST_FEEDS:
                self._feeds = {key: it for key, it in self._feeds.items() if it is self._trained_on}
            self._feeds[loader] = Feed()
        before, feed = self._feed, self._feeds[loader]
        self._feed = feed
        is_training = feed is before is self._trained_on and feed.ahead <= MOST_ACCUMULATED
        if loader in MODEL_CALLS and feed.ahead > 0:
            # The model was called before, and no backward pass followed.
            feed.waiting[-1:], feed.ahead, is_training = [], 0, False
        if len(feed.waiting) >= MOST_WAITING:
            feed.waiting[:-1] = [max(feed.waiting[:-1], key=_SIZE)]
        feed.waiting.append((size, shapes))
        feed.ahead += 1
        self._is_wanted |= size > self._large
        if self._is_unused and not is_training:
            # Evaluation takes no step, and may go on for long. Its peak is no training batch's.
            if time.monotonic() >= self._due:
                self._paced(self._read, self._channel().counters[STEPS] + 1, _NO_BATCH)
            self._largest_unread = math.inf
        self._is_unused = True

    def _loader_started(self, loader: int) -> None:
        """It may have the address of one that has gone."""
        self._feeds.pop(loader, None)

    def _backward_begins(self) -> None:
        if not torch_hooks.in_backward():
            self._trained_on, self._is_unused = self._feed, False
            self._feed.ahead = max(self._feed.ahead - 1, 0)
            if self._is_wanted:
                self._paced(self._read_forward)

    def _stepped(self) -> None:
        step = self._channel().counters[STEPS]
        batch, self._is_unused = self._trained_on.take(), False
        self._trained_on = self._feed
        self._watch_host(step)
        if self._is_wanted:
            self._large = max(batch[0], self._large * SINKING)
            self._paced(self._read, step, batch, True)
        else:
            self._largest_unread = max(self._largest_unread, batch[0], 1)
        self._is_wanted = (
            step < FIRST_STEPS
            or not step % ((1 << step.bit_length()) // (2 * IN_EACH_DOUBLING))
            or time.monotonic() >= self._due
            or any(size > self._large for size, _ in self._feed.waiting[-1:])
        )

    def _paced(self, read: Callable[..., None], *args: object) -> None:
        began = time.thread_time()
        # An allocator of the job's own may keep no figures.
        with contextlib.suppress(Exception):
            read(*args)
        pace, now = HOST_PACE if self._device is None else GPU_PACE, time.monotonic()
        owed = max(self._due - now, 0.0) + (time.thread_time() - began) * pace
        self._due = now + min(owed, LONGEST_PAUSE)

    def _watch_host(self, step: int) -> None:
        """The supervisor's samples would miss a short spike."""
        if (counter := _host_counter()) > self._host_mark:
            self._host_mark = counter * HOST_RISE
            self._paced(self._report_host_peak, step)
            # Otherwise the next reading of the host would take this peak for its own.
            self._is_wanted |= self._device is None

    def _report_host_peak(self, step: int) -> None:
        held, counter, files = _host_level()
        self._channel().reading(step=step, at=time.time(), held=held, peak=counter - files)

    def _survey(self, channel: Channel) -> None:
        """Report the peaks of all cards, and follow the fullest."""
        if cards := torch_hooks.gpu_figures_of_all():
            self._survey_due = time.monotonic() + LONGEST_PAUSE
            kinds = ("allocated_bytes", "reserved_bytes")
            channel.note(
                gpu={f"peak_{k}": max(card[k]["all"]["peak"] for card in cards) for k in kinds}
            )
            peaks = [card["allocated_bytes"]["all"]["peak"] for card in cards]
            if max(peaks) and self._device != (fullest := peaks.index(max(peaks))):
                self._device, self._forward, self._counter, self._capacity = fullest, 0, 0, 0

    def _read_forward(self) -> None:
        if self._device is None:
            self._survey(self._channel())
        if self._device is None:
            held = _host_level().held
        else:
            held = torch_hooks.gpu_figures(self._device)["allocated_bytes"]["all"]["current"]
        self._forward = max(self._forward, held)

    def _read(self, step: int, batch: Batch, ended: bool = False, at_exit: bool = False) -> None:
        channel = self._channel()
        if self._device is None or time.monotonic() >= self._survey_due or not step & (step - 1):
            self._survey(channel)
        figures: dict[str, object] = {"step": step, "at": time.time(), "ended": ended}
        if self._device is None:
            level = _host_level()
        else:
            level, figures["gpu"] = self._gpu_level(self._device, may_ask=not at_exit)
        if level.counter != self._counter:
            figures["peak"] = level.counter - level.uncounted
            # It fell if the job reset it. It may have risen in a step that was not read.
            figures["exact"] = level.counter > self._counter and batch[0] > self._largest_unread
        if ended or at_exit:
            figures |= {"forward": self._forward, "bytes": batch[0], "shapes": batch[1]}
            self._forward = 0
        self._counter, self._largest_unread = level.counter, 0
        channel.reading(held=level.held, **figures)

    def _gpu_level(self, device: int, may_ask: bool) -> tuple[Level, dict[str, int]]:
        stats = torch_hooks.gpu_figures(device)
        live, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        if may_ask and live["current"]:
            self._capacity = torch_hooks.gpu_capacity(device, reserved["current"]) or self._capacity
        pieces = stats["inactive_split_bytes"]["all"]["peak"]
        return Level(live["current"], live["peak"]), {
            "device": device,
            "counter": live["peak"],
            "reserved": reserved["current"],
            "most_reserved": reserved["peak"],
            "slack": max(0, min(pieces, reserved["peak"] - live["peak"])),
            "capacity": self._capacity,
        }
