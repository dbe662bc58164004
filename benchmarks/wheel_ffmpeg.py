"""Lets torchcodec run on the FFmpeg in PyAV's wheel, so that every reader has the same one."""

import os
import re
from pathlib import Path

import av


def environment(folder: Path) -> dict[str, str]:
    """For a new process. The wheel's libraries have hashed names, so `folder` gets plain links."""
    libraries = Path(av.__file__).parents[1] / "av.libs"
    folder.mkdir(exist_ok=True)
    for library in libraries.glob("lib*"):
        if name := re.match(r"(lib(?:av|sw)\w+)-\w+(\.so\.\d+)", library.name):
            (folder / (name[1] + name[2])).symlink_to(library)
    return os.environ | {"LD_LIBRARY_PATH": f"{folder}:{libraries}"}
