"""Counts the threads that PyAV's AV1 decoder starts, and those that outlive `close()`."""

from __future__ import annotations

import gc
import importlib
import io
import os
import struct
import time
from typing import Any

from . import Notes

# A sequence header and one grey keyframe of 64 x 64, from SVT-AV1.
AV1 = bytes.fromhex("12000a0a00000002afff8d5f300832101000b082051420810000080092b23180")
IVF = struct.pack("<4sHH4sHHIII4xIQ", b"DKIF", 0, 32, b"AV01", 64, 64, 10, 1, 1, len(AV1), 0) + AV1
# A thread that has been joined is still listed for a moment.
SETTLE_SECONDS = 0.25


def run(_plan: dict[str, Any], notes: Notes) -> None:
    if notes.attempt(lambda: _measure(notes)):
        notes.add(ending="passed")


def _threads() -> int:
    return len(os.listdir("/proc/self/task"))


def _measure(notes: Notes) -> None:
    notes.add(stage="load")
    av = importlib.import_module("av")
    notes.add(stage="call", version=str(av.__version__))
    if "libdav1d" not in av.codecs_available:
        return
    # Beside torch's many objects, full collections are rare.
    gc.disable()
    before = _threads()
    started = _decode(av) - before
    deadline = time.monotonic() + SETTLE_SECONDS
    while _threads() > before and time.monotonic() < deadline:
        time.sleep(0.005)
    notes.add(threads={"started": started, "left": max(_threads() - before, 0)})


def _decode(av: Any) -> int:
    """Read a frame as a dataset does, and return how many threads there were meanwhile."""
    with av.open(io.BytesIO(IVF), format="ivf") as container:
        next(container.decode(video=0))
        return _threads()
