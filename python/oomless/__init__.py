"""Keeps PyTorch training from dying of memory, and says why when it does.

Importing this package never imports torch. Each public name loads its module on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from oomless._native import __version__ as __version__

if TYPE_CHECKING:
    from oomless._native import Profile
    from oomless.lerobot.loader import LeRobotLoader
    from oomless.profiling import profile
    from oomless.sampler import BudgetSampler
    from oomless.video import read_frames

_MODULES: dict[str, str] = {
    "BudgetSampler": "sampler",
    "LeRobotLoader": "lerobot.loader",
    "Profile": "_native",
    "profile": "profiling",
    "read_frames": "video",
}

__all__: list[str] = [
    "BudgetSampler",
    "LeRobotLoader",
    "Profile",
    "profile",
    "read_frames",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'oomless' has no attribute {name!r}")
        return getattr(import_module(f"oomless.{_MODULES[name]}"), name)
