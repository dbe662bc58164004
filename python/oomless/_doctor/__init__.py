"""The probes of `oomless doctor`, which run in the environment that is being checked.

They need only the standard library of Python 3.8. They measure, and the command judges.
crates/watch/src/doctor writes each one's plan and reads its notes.
"""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable

LONGEST_ERROR = 400


def main() -> None:
    name, stem = sys.argv[1:]
    # The command blocks signals, and a DataLoader learns of a dead worker by one.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    with open(f"{stem}.plan", encoding="utf-8") as file:
        plan = json.load(file)
    probe = importlib.import_module(f"{__name__}.{name}")
    # Only now, since a job's own folder may hide modules of the standard library.
    sys.path[:] = plan["path"] or sys.path[1:]
    probe.run(plan, Notes(stem))
    # Unloading torch takes as long as a trial.
    os._exit(0)


class Notes:
    """What one probe has seen. Each note is on disk at once, since a crash may follow it."""

    def __init__(self, stem: str) -> None:
        self.stem = stem

    def add(self, **fields: object) -> None:
        with open(f"{self.stem}.notes", "a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")

    def have_passed(self) -> bool:
        with open(f"{self.stem}.notes", encoding="utf-8") as file:
            return {"ending": "passed"} in map(json.loads, file)

    def attempt(self, work: Callable[[], None]) -> bool:
        """Return whether it went well. If not, the error is noted and printed."""
        try:
            work()
        except BaseException as error:
            traceback.print_exc()
            sys.stderr.flush()
            lines = str(error).strip().splitlines() or [""]
            # A DataLoader gives its worker's whole traceback as the message.
            said = lines[-1] if "in DataLoader worker" in lines[0] else lines[0]
            self.add(ending="raised", error=f"{type(error).__name__}: {said}"[:LONGEST_ERROR])
            return False
        return True
