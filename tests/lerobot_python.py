"""A Python that has the real LeRobot, which needs Python 3.12 and pins its own PyAV.

Where this Python will do, the new environment lies over it and shares its torch. That saves
gigabytes, and LeRobot's cap on torch's version is then ignored. Run this file to make it early.
"""

import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import oomless

PACKAGES = ["lerobot[dataset]==0.7.1", "accelerate"]
# The tests use none of these. LeRobot decodes with PyAV where torchcodec has no FFmpeg anyway.
UNUSED = ["cmake", "torchcodec"]
SHARED = ["torch", "torchvision"]
FOLDER = Path(sys.prefix, "lerobot")


def python():
    if importlib.util.find_spec("lerobot"):
        return Path(sys.executable)
    made, recipe = FOLDER / "made", repr([PACKAGES, UNUSED, sys.version])
    if not made.exists() or made.read_text() != recipe:
        make()
        made.write_text(recipe)
    return FOLDER / "bin/python"


def make():
    uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
    assert uv, "the comparison with LeRobot needs uv to install it: pip install uv"
    shares = sys.version_info >= (3, 12)
    # uv fetches a Python if the machine has none that is new enough.
    wanted = sys.executable if shares else next(iter(pyenv_pythons()), "3.12")
    subprocess.run([uv, "venv", "-q", "--clear", "--python", wanted, FOLDER], check=True)
    (FOLDER / "excluded.txt").write_text("\n".join(UNUSED + SHARED * shares))
    install = [uv, "pip", "install", "-q", "--python", FOLDER / "bin/python"]
    subprocess.run([*install, "--excludes", FOLDER / "excluded.txt", *PACKAGES], check=True)
    (packages,) = FOLDER.glob("lib/python*/site-packages")
    (packages / "oomless").symlink_to(Path(oomless.__file__).parent)
    (FOLDER / "bin/oomless").symlink_to(Path(sys.executable).with_name("oomless"))
    if shares:
        below = sysconfig.get_path("purelib")
        (packages / "below.pth").write_text(f"import site; site.addsitedir({below!r})\n")


def pyenv_pythons():
    """Its shims hide from uv every version but the chosen one."""
    return sorted(Path.home().glob(".pyenv/versions/3.1[23].*/bin/python"))


if __name__ == "__main__":
    print(python())
