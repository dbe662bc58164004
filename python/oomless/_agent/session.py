"""Ties the hooks, the monitor thread and the channel together, across forks and to the exit."""

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.util import register_after_fork

from . import torch_hooks
from .channel import Channel
from .examples import Examples
from .gpu.refusals import Refusals
from .monitor import Monitor
from .readings import Readings
from .versions import Versions

LONGEST_TRACEBACK = 12_000
LONGEST_LINE = 2_500


def _status(field: str) -> str:
    with open("/proc/self/status", encoding="utf-8", errors="replace") as status:
        return next((line.split()[1] for line in status if line.startswith(field)), "0")


class Session:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._versions = Versions()
        self._monitor: Monitor | None = None
        self._channel: Channel | None = None
        # Closing an inherited channel would close a descriptor that the job may have reused.
        self._inherited: list[Channel | None] = []
        self._last_words: list[Callable[[], None]] = []
        self._hooks = torch_hooks.Hooks(self.channel)
        self._readings = Readings(self.channel)

    def start(self, after_import: Callable[[str, Callable[[], None]], None]) -> None:
        self.channel()
        self._catch_fatal_signals()
        atexit.register(self._at_exit)
        # With the thread stopped, a fork is as safe as it was, and Python has nothing to warn of.
        os.register_at_fork(
            before=self._pause,
            after_in_parent=self._resume,
            after_in_child=self._detach,
        )
        # A bare fork may be about to exec, or need to stay one thread. It is left alone until it
        # trains. A multiprocessing child is watched at once.
        register_after_fork(self, Session.channel)
        self._hooks.install(after_import)
        self._readings.start(self._hooks)
        refusals = Refusals(self.channel)
        refusals.start(self._hooks)
        self._last_words.append(refusals.finish)
        Examples(self.channel).start(self._hooks)
        # A job that drops LD_PRELOAD has the variable and no library.
        if "OOMLESS_OVERFLOW" in os.environ:
            from .overflow import Overflow

            with contextlib.suppress(AttributeError):
                overflow = Overflow(self.channel)
                overflow.start(self._hooks)
                self._last_words.append(overflow.finish)

    def rehearse(self) -> str | None:
        """Return why not, if it cannot."""
        if why := torch_hooks.unfit_for_the_null_gpu():
            return why
        from .rehearsal import Rehearsal, nullgpu

        if not nullgpu.is_loaded():
            return "the null GPU was not loaded. The command must pass LD_PRELOAD on"
        Rehearsal(self._folder, self.channel, self._at_exit).start(self._hooks)
        return None

    def channel(self) -> Channel:
        if self._channel is None:
            channel = self._channel = Channel(os.path.join(self._folder, "channels"))
            rank = os.environ.get("RANK", "")
            settings = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
            channel.note(
                started={
                    "rank": int(rank) if rank.isdecimal() else None,
                    "base": int(_status("RssAnon:")) << 10,
                    "allocator_settings": next(filter(None, map(os.environ.get, settings)), None),
                }
            )
            self._versions.report(channel)
            self._monitor = Monitor(channel, self._versions)
            self._monitor.start()
        return self._channel

    def _pause(self) -> None:
        if self._monitor is not None:
            self._monitor.stop()

    def _resume(self) -> None:
        if self._monitor is not None:
            self._monitor.start()

    def _detach(self) -> None:
        self._inherited.append(self._channel)
        self._channel = self._monitor = None

    def _catch_fatal_signals(self) -> None:
        """Have an abort or a segfault leave its stack, unless the job handles those itself."""
        handled = int(_status("SigCgt:"), 16) >> (signal.SIGSEGV - 1) & 1
        if not handled and not faulthandler.is_enabled():
            crashes = os.open(os.path.join(self._folder, "crashes"), os.O_WRONLY | os.O_APPEND)
            faulthandler.enable(crashes, all_threads=False)

    def _at_exit(self) -> None:
        channel = self._channel
        if channel is None:
            return
        with contextlib.suppress(Exception):
            self._pause()
            # A prompt and pytest set `last_value` too, for errors that did not end the process.
            error = getattr(sys, "last_value", None)
            if error is not None and not hasattr(sys, "ps1") and "_pytest" not in sys.modules:
                lines = "".join(traceback.format_exception(error)).splitlines()
                text = "\n".join(line[:LONGEST_LINE] for line in lines)
                half = LONGEST_TRACEBACK // 2
                cut = text if len(text) <= LONGEST_TRACEBACK else f"{text[:half]}\n{text[-half:]}"
                channel.note(died={"at": time.monotonic(), "traceback": cut})
            self._versions.report(channel)
            for report in self._last_words:
                report()
            self._readings.finish()
