"""How long `oomless fit` takes, beside each script's own start-up.

Start-up is timed on the bare null GPU, with no agent: to the first batch, and to the end of the
first step, which has torch's lazy imports and planning in it. A script that needs values dies
sooner there, which only makes the comparison harder.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import WORKLOADS, Workload, lerobot, locate

PROBE = Path(__file__).resolve().parent / "startup"
ALLOWED_SECONDS = 3.0
# Every workload fits this card.
ROOMY = "H100"
VERDICTS = ("oomless: fits", "oomless: it does not fit")


def timed(card: str, gpus: int, command: list[str], until: tuple[str, ...]) -> tuple[float, float]:
    """Seconds to the first line that starts with one of `until`, and to the end."""
    fit = [*locate(["oomless"]), "fit", "--gpu", card, "--gpus", str(gpus), "--record", os.devnull]
    with tempfile.TemporaryDirectory() as folder:
        started, reached = time.perf_counter(), None
        job = subprocess.Popen(
            [*fit, "--", *command],
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        lines = []
        for line in job.stderr or []:
            lines.append(line)
            if reached is None and any(start in line for start in until):
                reached = time.perf_counter() - started
        job.wait()
    if reached is None:
        sys.exit(f"{shlex.join(command)} did not get there:\n{''.join(lines[-30:])}")
    return reached, time.perf_counter() - started


def measure(workload: Workload, card: str, gpus: int, runs: int) -> bool:
    command = locate(workload.command(gpus))
    bare = ["env", f"PYTHONPATH={PROBE}", *command]
    rounds = [
        (*timed(ROOMY, gpus, bare, ("first batch",)), *timed(card, gpus, command, VERDICTS))
        for _ in range(runs)
    ]
    batch, step, verdict, report = map(statistics.median, zip(*rounds, strict=True))
    cells = [f"{seconds:.1f}" for seconds in (batch, step, verdict, verdict - step, report)]
    print(f"| {workload.name} | {gpus} x {card} | {' | '.join(cells)} |", flush=True)
    return bool(verdict - step <= ALLOWED_SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--gpus", type=int, default=8, help="for the distributed workloads")
    parser.add_argument("--lerobot", metavar="ARGS", help="also time lerobot-train with these")
    parser.add_argument("names", nargs="*", help="only these workloads")
    options = parser.parse_args()

    workloads = WORKLOADS + ([lerobot(shlex.split(options.lerobot))] if options.lerobot else [])
    chosen = [each for each in workloads if each.name in (options.names or [each.name])]
    rows = [(each, ROOMY, options.gpus if each.distributed else 1) for each in chosen]
    rows += [(each, "RTX 2060", 1) for each in chosen if each.name == "hf-trainer"]
    print("| Workload | Card | First batch | First step | Verdict | Added | Whole report |")
    print("|---|---|---|---|---|---|---|")
    within = [measure(*row, options.runs) for row in rows if not row[0].missing()]
    return 0 if all(within) else 1


if __name__ == "__main__":
    sys.exit(main())
