"""`python -m oomless` runs the `oomless` command, for when it is not on the PATH."""

import os
import signal
import sys
from importlib.metadata import files


def main() -> None:
    if sys.argv[1:2] == ["lerobot-train"]:
        # The command would look for a Python, and this is the one that was meant.
        from oomless.lerobot.launch import main as train

        train(sys.argv[2:])
        return
    installed = (path.locate() for path in files("oomless") or () if path.name == "oomless")
    command = next((str(path) for path in installed), None)
    if command is None:
        sys.exit("oomless: the command is missing from this installation: reinstall the package")
    # Python ignores this signal for itself, and the job would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(command, ["oomless", *sys.argv[1:]])


if __name__ == "__main__":
    main()
