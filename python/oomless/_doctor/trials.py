"""Imports torch once, and then tries each package and each library in a fork of its own."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import signal
import time
from importlib import util
from typing import Any

from . import Notes
from .exercises import EXERCISES

POLL_SECONDS = 0.01
# libavutil's major versions, from FFmpeg 2 to well past the newest.
AVUTIL = range(52, 68)


def run(plan: dict[str, Any], notes: Notes) -> None:
    if not notes.attempt(lambda: _import("torch", notes)):
        return
    notes.add(ending="passed")
    waiting = list(plan["trials"])
    running: dict[int, tuple[dict[str, Any], float]] = {}
    while waiting or running:
        for trial in list(waiting):
            # A package's libraries are loaded one by one only to learn why it failed.
            whole = trial.get("unless")
            if len(running) == plan["at_once"] or any(
                whole == it["stem"] for it, _ in running.values()
            ):
                continue
            try:
                if not (whole and Notes(whole).have_passed()):
                    running[_start(trial)] = trial, time.monotonic()
            except OSError:
                # At a limit on processes, the end of another trial makes room.
                if not running:
                    raise
                break
            waiting.remove(trial)
        time.sleep(POLL_SECONDS)
        for pid, (trial, started) in list(running.items()):
            if _has_ended(pid, Notes(trial["stem"]), started + plan["seconds"]):
                del running[pid]
                # Shows the command that there is progress.
                notes.add()


def _has_ended(pid: int, notes: Notes, deadline: float) -> bool:
    ended, status = os.waitpid(pid, os.WNOHANG)
    if not ended and time.monotonic() > deadline and time.monotonic() > deadline + _queued(pid):
        os.kill(pid, signal.SIGKILL)
        notes.add(ending="hung")
        return True
    if ended and os.WIFSIGNALED(status):
        notes.add(ending="crashed", signal=os.WTERMSIG(status))
    elif ended and status:
        notes.add(ending="crashed")
    return bool(ended)


def _queued(pid: int) -> float:
    """The seconds that it has waited for a core. On a busy machine those are no hang."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/schedstat", "rb") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0


def _start(trial: dict[str, Any]) -> int:
    if pid := os.fork():
        return pid
    try:
        notes = Notes(trial["stem"])
        log = os.open(f"{notes.stem}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        work = _try_library if "libraries" in trial else _try_package
        if notes.attempt(lambda: work(trial, notes)):
            notes.add(ending="passed")
        os._exit(0)
    finally:
        os._exit(1)


def _import(name: str, notes: Notes) -> Any:
    notes.add(stage="load")
    module = importlib.import_module(name)
    if isinstance(version := vars(module).get("__version__"), str):
        notes.add(version=str(version))
    return module


def _try_package(trial: dict[str, Any], notes: Notes) -> None:
    name, torch = trial["name"], importlib.import_module("torch")
    _import(name, notes)
    notes.add(stage="call")
    if name == "torch":
        # The public `get_arch_list` is empty unless a GPU works.
        flags = getattr(torch._C, "_cuda_getArchFlags", str)()
        notes.add(architectures=str(flags or "").split())
    exercise = functools.partial(EXERCISES[name], torch, notes.stem)
    exercise()
    notes.add(stage="worker")
    loader = importlib.import_module("torch.utils.data").DataLoader
    # A number comes back, so that the size of /dev/shm plays no part.
    collate = lambda _: exercise() or 0  # noqa: E731
    list(loader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork"))
    if name == "torch":
        notes.add(stage="gpu")
        notes.add(sees_gpu=bool(torch.cuda.is_available()))


def _try_library(trial: dict[str, Any], notes: Notes) -> None:
    """Loads the last, after the others of its package that it needs."""
    notes.add(stage="load")
    *needed, path = trial["libraries"]
    if trial["needs_ffmpeg"]:
        # Before the library itself, which may not be survived.
        notes.add(avutil=[major for major in AVUTIL if _loads(f"libavutil.so.{major}")])
    for other in needed:
        ctypes.CDLL(other)
    library = ctypes.CDLL(path)
    name = os.path.basename(path).partition(".")[0]
    if hasattr(library, f"PyInit_{name}") and (spec := util.spec_from_file_location(name, path)):
        # Outside its package a module may well raise. Only a crash says anything.
        with contextlib.suppress(Exception):
            util.module_from_spec(spec)


def _loads(name: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL(name))
    return False
