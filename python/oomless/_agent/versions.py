"""The versions of torch and of the native packages that must match it, and where they come from."""

import contextlib
import os
import sys

from .channel import Channel

PACKAGES = (
    *("torch", "torchvision", "torchaudio", "torchcodec", "torchtext", "triton", "numpy"),
    *("flash_attn", "xformers", "bitsandbytes", "deepspeed", "transformer_engine", "vllm"),
    *("mmcv", "detectron2", "torch_scatter", "torch_sparse", "pytorch3d", "spconv"),
    *("av", "decord", "cv2"),
)
# These choose the libraries that a package loads.
LOADER_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME")


class Versions:
    def __init__(self) -> None:
        self._reported: dict[str, str] = {}

    def report(self, channel: Channel) -> None:
        """Send the versions of what the job has imported, if they changed. It imports nothing."""
        versions = {"python": sys.version.split()[0]}
        for name in PACKAGES:
            if module := sys.modules.get(name):
                version = vars(module).get("__version__")
                versions[name] = str(version) if isinstance(version, str) else "(no version)"
        if versions != self._reported:
            self._reported = versions
            channel.note(versions=versions)
            # The working folder may have been deleted.
            with contextlib.suppress(OSError):
                channel.note(interpreter=_interpreter())


def _interpreter() -> dict[str, object]:
    """What it takes to load the job's packages again after its death. This is never stored."""
    return {
        "executable": sys.executable,
        "folder": os.getcwd(),
        "path": [entry for entry in sys.path if isinstance(entry, str)],
        "variables": {name: os.environ[name] for name in LOADER_VARIABLES if name in os.environ},
    }
