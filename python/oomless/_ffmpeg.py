"""Hands PyAV's FFmpeg to the extension."""

from functools import cache
from importlib import import_module

from oomless import _native


@cache
def load() -> None:
    try:
        # This module links every FFmpeg library, be it a wheel's, conda's or the system's.
        core = import_module("av._core")
    except ImportError as error:
        raise ImportError(f"oomless decodes video with PyAV: pip install av ({error})") from error
    _native.load_ffmpeg(str(core.__file__))
