"""Loaded into a job by `oomless run` and `oomless fit`, once the job has imported torch.

It needs only the standard library, since the job's environment may lack oomless. It measures and
reports. All judgement is the supervisor's. Nothing that goes wrong here may reach a real job.
"""

import os
import re
import sys
import traceback
from collections.abc import Callable

OLDEST_TORCH = (2, 5)


def start(folder: str, after_import: Callable[[str, Callable[[], None]], None]) -> None:
    """Watch this process, and report through files in `folder`."""
    from .channel import Channel

    is_rehearsal = os.path.exists(os.path.join(folder, "plan.json"))
    why = _too_old()
    if why is None:
        from .session import Session

        session = Session(folder)
        session.start(after_import)
        if not is_rehearsal:
            return
        try:
            why = session.rehearse()
        except Exception:
            why = f"oomless failed to hook into this torch: {traceback.format_exc()[-500:]}"
        if why is None:
            return
        session.channel().note(declined=why)
    else:
        Channel(os.path.join(folder, "channels")).note(declined=why)
    if is_rehearsal:
        # Nothing would ever stop it.
        os._exit(1)


def _too_old() -> str | None:
    version = str(sys.modules["torch"].__version__)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        return f"it needs torch 2.5 or later, and the job has {version}"
    return None
