"""A thread that looks at the job only when its memory moves.

It is a thread, and not a signal handler, because a signal would interrupt the job's system calls.
"""

import _thread
import contextlib
import gc
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType

from . import source, torch_hooks
from .channel import CENSUSES_ASKED, Channel
from .versions import Versions

POLL_SECONDS = 0.1
CLIMBING_POLL_SECONDS = 0.015
WORKER_POLL_SECONDS = 0.25
CLIMB_KIB = 8 << 10
# Longer than a census takes.
HOLD_SECONDS = 0.1
STOP_CHECKS, STOP_CHECK_SECONDS = 1000, 0.0001


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A collection that starts inside `sys._current_frames` can deadlock Python 3.11."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _job_paused() -> Iterator[None]:
    """Keep the GIL, so that the job never finds one of its tensors still held by a census."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(HOLD_SECONDS)
    try:
        # A thread that is already waiting would take the GIL after the old interval.
        time.sleep(1e-6)
        with without_collection():
            yield
    finally:
        sys.setswitchinterval(interval)


class Monitor:
    def __init__(self, channel: Channel, versions: Versions) -> None:
        self._channel = channel
        self._versions = versions
        self._main = _thread.get_ident()
        # The lock that keeps the thread going, and its id once it has one.
        self._running: tuple[_thread.LockType, list[int]] | None = None
        self._peak = 0
        self._modules = 0
        self._censuses = 0
        self._is_worker = False
        self._sizes: dict[tuple[str, str, int], tuple[int, int]] = {}

    def start(self) -> None:
        # Under gevent this would be no real thread. `threading` does not list one made this way.
        if self._running is None and isinstance(_thread.start_new_thread, BuiltinFunctionType):
            running, task = _thread.allocate_lock(), list[int]()
            running.acquire()
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._run, (running, task))
                self._running = running, task

    def stop(self) -> None:
        """Return when the kernel no longer counts the thread, or after a moment."""
        stopping, self._running = self._running, None
        if stopping is not None:
            running, task = stopping
            running.release()
            for _ in range(STOP_CHECKS):
                if task and not os.path.exists(f"/proc/self/task/{task[0]}"):
                    break
                time.sleep(STOP_CHECK_SECONDS)

    def _run(self, running: _thread.LockType, task: list[int]) -> None:
        task.append(_thread.get_native_id())
        with contextlib.suppress(Exception):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            pause = POLL_SECONDS
            while not running.acquire(timeout=pause):
                pause = WORKER_POLL_SECONDS if self._is_worker else POLL_SECONDS
                try:
                    if self._look():
                        pause = CLIMBING_POLL_SECONDS
                except Exception:
                    # Near a limit, reading a source file can fail. A later look may not.
                    continue

    def _look(self) -> bool:
        """Return whether memory is climbing."""
        if not self._is_worker and torch_hooks.in_worker():
            self._is_worker = True
            self._channel.note(worker=None)
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            self._versions.report(self._channel)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        climbing = 0 < self._peak < peak - CLIMB_KIB
        if climbing or not self._peak:
            self._peak = peak
        if climbing:
            with without_collection():
                place = source.innermost_user_line(sys._current_frames().get(self._main))
            if place:
                self._channel.note(climbing=source.location(*place))
        if self._censuses != (asked := self._channel.counters[CENSUSES_ASKED]):
            self._censuses = asked
            self._take_census()
        return climbing

    def _take_census(self) -> None:
        from .census import Census

        census = Census(self._sizes)
        with _job_paused():
            census.walk(self._stacks())
        self._channel.note(census=census.result())

    def _stacks(self) -> list[FrameType]:
        stacks = sys._current_frames()
        del stacks[_thread.get_ident()]
        return [stacks[thread] for thread in sorted(stacks, key=lambda id_: id_ != self._main)]
