"""What the agent adds under `oomless fit`: values for the null GPU, the peaks, and the stop."""

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import source
from ..channel import Channel
from ..torch_hooks import Hooks, after, when_cuda_starts, while_profiling
from . import private
from .collectives import Collectives
from .follower import Follower
from .guesses import Guesses
from .mirrors import Mirrors
from .peaks import Peaks
from .progress import Progress
from .weights import Undrawn


def leave() -> NoReturn:
    """End now. An exception could be caught, and clean-up code would save checkpoints."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(0)


class Rehearsal:
    def __init__(
        self, folder: str, channel: Callable[[], Channel], at_exit: Callable[[], None]
    ) -> None:
        with open(os.path.join(folder, "plan.json"), encoding="utf-8") as file:
            plan = json.load(file)
        self._channel = channel
        self._at_exit = at_exit
        self._messages = os.path.join(folder, "messages")
        self._progress = Progress(plan["steps"], plan["may_go_on"])
        self._undrawn = Undrawn(plan["gpus"])
        self._mirrors, self._guesses, self._peaks = Mirrors(), Guesses(), Peaks(channel)
        self._facts: dict[str, object] = {}
        self._reported: object = None
        # The process that started CUDA. Its forks, such as DataLoader workers, report nothing.
        self._owner: int | None = None

    def start(self, hooks: Hooks) -> None:
        progress, peaks = self._progress, self._peaks
        hooks.on_batch.append(progress.batch_seen)
        hooks.may_compile = False
        register_optimizer_step_post_hook(functools.partial(self._stepped, hooks))
        register_module_parameter_registration_hook(self._weight_made)
        register_module_buffer_registration_hook(lambda module, *_: peaks.module_seen(module))
        after(torch.nn.Module, "__setstate__", lambda _, module, *__: peaks.module_seen(module))
        after(torch.optim.Optimizer, "__init__", progress.optimizer_made)
        for mode in (torch.no_grad, torch.inference_mode):
            after(mode, "__enter__", peaks.gradients_switched)
            after(mode, "__exit__", peaks.gradients_switched)
        # The hook is ours, and nothing is compiled.
        warnings.filterwarnings("ignore", message=".*global hooks on modules")
        after(torch.nn.Module, "train", progress.mode_set)
        after(torch.utils.data.DataLoader, "__init__", progress.loader_made)
        after(private.LoaderIterator, "__next__", progress.batch_loaded)
        after(torch.autograd, "backward", self._backward_ran)
        after(torch.autocast, "__enter__", self._autocast_entered)
        after(*private.RECOMPUTATION, lambda *_: self._facts.update(recomputes=True))
        self._compile_nothing()
        after(*private.RECORD_HISTORY, peaks.history_set)
        self._keep_peaks_across_resets()
        self._undrawn.install()
        private.overlook_the_card_in_cudnn()
        when_cuda_starts(self._cuda_started)
        while_profiling(self._aside)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        if self._owner != os.getpid():
            yield
            return
        with self._peaks.aside(), self._guesses.aside():
            yield
        self._facts["profiled"] = True

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._broke(error)

    def _broke(self, error: Exception) -> None:
        """A fault of ours ends the verdict, and must not pass for the script's."""
        self._facts.setdefault("broken", "".join(traceback.format_exception(error))[-1500:])

    def _cuda_started(self) -> None:
        self._owner = os.getpid()
        atexit.register(self._finish)
        # A forked child of multiprocessing ends without running `atexit`.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)
        with self._guarded():
            private.load_nvrtc()
            Follower(self._mirrors, self._guesses, self._broke).install()
            if torch.distributed.is_available():
                Collectives(self._messages, self._mirrors, self._stop_with_the_others).install()
            self._peaks.restart_history()
        self._report()

    def _keep_peaks_across_resets(self) -> None:
        reset = getattr(*private.RESET_PEAKS)

        @functools.wraps(reset)
        def measure_and_reset(*args: object) -> object:
            with self._guarded():
                self._peaks.measure()
            return reset(*args)

        setattr(*private.RESET_PEAKS, measure_and_reset)

    def _weight_made(self, module: object, _name: str, weight: Any) -> None:
        self._peaks.module_seen(module)
        if type(weight) is torch.nn.Parameter and weight.layout is torch.strided:
            with private.without_overrides():
                self._undrawn.weight_seen(weight)
                self._mirrors.forget(weight)

    def _compile_nothing(self) -> None:
        """The supervisor has turned compiling off, which `fullgraph` would take for an error."""
        compile_ = torch.compile

        @functools.wraps(compile_)
        def eagerly(model: Any = None, *_: object, **__: object) -> Any:
            # Libraries wrap functions as they are imported, and may never call them.
            is_users = source.is_users(sys._getframe(1).f_code.co_filename)
            if is_users or self._owner or isinstance(model, torch.nn.Module):
                self._facts["compiled"] = True
            return eagerly if model is None else compile_(model, backend="eager")

        torch.compile = eagerly

    def _autocast_entered(self, *_: object) -> None:
        if torch.is_autocast_enabled():
            self._facts["half_precision"] = True

    def _backward_ran(self, *_: object) -> None:
        if self._progress.backward_ran():
            self._stop()

    def _stepped(self, hooks: Hooks, optimizer: Any, *_: object) -> None:
        self._peaks.optimizer_seen(optimizer)
        self._progress.optimizer_stepped(optimizer)
        if not self._progress.steps:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if any(weight.itemsize < 4 for weight in weights):
                self._facts["half_precision"] = True
            self._facts["sharded"] = any(map(private.is_sharded, weights))
        if hooks.counts_steps_of(optimizer):
            if self._owner == os.getpid():
                with self._guarded():
                    self._peaks.stepped()
            if self._progress.stepped(is_rising=self._peaks.is_rising()):
                self._stop()
            self._stop_with_the_others()
            self._report()

    def _stop_marker(self) -> str | None:
        """Ranks can differ on when they have seen enough, as when only one of them evaluates."""
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not distributed:
            return None
        job = os.environ.get("MASTER_PORT", "") + os.environ.get("TORCHELASTIC_RUN_ID", "")
        return os.path.join(self._messages, f"stop-{job.encode().hex()}")

    def _stop_with_the_others(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            if (marker := self._stop_marker()) and int(
                Path(marker).read_text()
            ) <= self._progress.steps:
                self._stop()

    def _stop(self) -> NoReturn:
        if marker := self._stop_marker():
            with contextlib.suppress(OSError), open(marker, "x") as file:
                file.write(str(self._progress.steps))
        self._facts["stopped"] = True
        self._finish()
        self._report()
        self._at_exit()
        leave()

    def _finish(self) -> None:
        if self._owner == os.getpid():
            with self._guarded():
                self._peaks.measure()
                self._peaks.look()
            self._report()

    def _report(self) -> None:
        progress = self._progress
        report = self._facts | {
            # Asking for these keeps a later fork from using CUDA, so it waits until now.
            "architectures": private.architectures(),
            "shapes_varied": progress.shapes_varied,
            "epoch_finished": progress.epoch_finished,
            "evaluated": progress.evaluated,
            "awaits_an_optimizer": progress.awaits_an_optimizer,
            "idle_weights": self._peaks.idle_weights,
            "undrawn_weights": self._undrawn.skipped,
        }
        with self._guarded():
            report |= {"devices": self._peaks.report(), "guesses": self._guesses.report()}
        if (text := json.dumps(report)) != self._reported:
            self._reported = text
            self._channel().attach(text)
