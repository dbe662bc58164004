"""`oomless lerobot-train`: LeRobot's own program, with its loaders replaced where that is exact."""

import argparse
import os
import sys
from importlib import import_module
from importlib.metadata import PackageNotFoundError, distribution

from oomless import _native

# The releases whose loop and batches are known, by their first two numbers.
KNOWN = ("0.7",)
_USAGE = "oomless lerobot-train [--oomless.memory=SIZE] [--oomless.threads=N] ARGS..."


def say(text: str) -> None:
    """One line for the job, and not one for each rank."""
    if os.environ.get("RANK", "0") == "0":
        print("oomless:", *text.split(), file=sys.stderr, flush=True)


def decline(why: object) -> None:
    say(f"using LeRobot's own loader, because {why}")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("oomless", _USAGE, add_help=False, allow_abbrev=False)
    parser.add_argument("--oomless.memory", dest="memory", type=_size)
    parser.add_argument("--oomless.threads", dest="threads", type=_count)
    own, theirs = parser.parse_known_args(arguments)
    try:
        installed = distribution("lerobot")
    except PackageNotFoundError:
        sys.exit(f"oomless: {sys.executable} has no lerobot: pip install 'lerobot[training]'")
    if "--help" in theirs or "-h" in theirs:
        parser.print_usage()
    # Python put the working folder first, which `lerobot-train` does not have on its path.
    if sys.path[0] in ("", os.getcwd()):
        del sys.path[0]
    sys.argv[:] = ["lerobot-train", *theirs]
    (entry,) = (one for one in installed.entry_points if one.name == sys.argv[0])
    program, release = entry.load(), installed.version
    if ".".join(release.split(".")[:2]) not in KNOWN:
        decline(f"it does not know lerobot {release}, only {', '.join(KNOWN)}")
    else:
        try:
            import_module("oomless.lerobot.training").install(own.memory, own.threads)
        except (ImportError, AttributeError) as error:
            decline(f"this lerobot {release} is not as expected ({error})")
    program()


def _size(text: str) -> int:
    try:
        return _native.parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of threads: give 1 or more")
    return int(text)
