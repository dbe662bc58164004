"""Runs the workloads on a real, idle GPU, stores their peaks, and checks `oomless fit` on them.

Exits 0 if every rehearsal is on target, 1 if one is not, and 2 if there is nothing to compare.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from workloads import WORKLOADS, Workload, lerobot, locate

HERE = Path(__file__).resolve().parent
FIXTURES = HERE.parent / "tests" / "fixtures" / "gpu"
FORMAT = 1
TOLERANCES = {"peak_allocated_bytes": 0.01, "peak_reserved_bytes": 0.03}
MIB = 1 << 20
ROW = "{:<14} {:>13} {:>7} {:>12} {:>7} {:>11} {:>9}  {}"

Json = dict[str, Any]


def give_up(why: str) -> NoReturn:
    print(why, file=sys.stderr)
    sys.exit(2)


def refuse_null_gpu() -> None:
    if "OOMLESS_NULLGPU" in os.environ:
        give_up("This is the null GPU, and only a real one may make fixtures. Run outside `fit`.")


def describe_machine() -> Json | None:
    """None without a GPU. Nothing here makes a CUDA context, which would count as outside."""
    if find_spec("torch") is None:
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_properties(0)
    query = "nvidia-smi --query-gpu=driver_version --format=csv,noheader"
    status, drivers = subprocess.getstatusoutput(query)
    return {
        "card": card.name,
        "gpus": torch.cuda.device_count(),
        "total_bytes": card.total_memory,
        "capability": [card.major, card.minor],
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
        "driver": drivers.partition("\n")[0] if status == 0 else None,
    }


def measure(workload: Workload, gpus: int) -> Json | None:
    """The largest figures of any rank, or None if the workload failed."""
    environment = dict(os.environ)
    if not workload.distributed:
        # Trainer would spread over every GPU that it sees.
        gpus = 1
        environment["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    launcher = workload.launcher(gpus)
    script = locate(workload.command(gpus))[len(launcher) :]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as results:
        command = [*locate(launcher or ["python"]), str(HERE / "measured.py"), results, *script]
        status = subprocess.call(command, cwd=scratch, env=environment, stdout=sys.stderr)
        ranks = [json.loads(path.read_text()) for path in Path(results).iterdir()]
    if status != 0 or not ranks:
        return None
    figures = {name: max(rank[name] for rank in ranks) for name in ranks[0]}
    return {"command": workload.command(gpus), "gpus": gpus, **figures}


def record(workloads: list[Workload]) -> Path:
    refuse_null_gpu()
    machine = describe_machine()
    if machine is None:
        give_up("This Python's torch sees no GPU. Use --compare FILE to check stored figures.")
    runs, left_out = {}, {}
    for workload in workloads:
        if missing := workload.missing():
            left_out[workload.name] = f"needs {' and '.join(missing)}"
        elif run := measure(workload, machine["gpus"]):
            runs[workload.name] = run
        else:
            left_out[workload.name] = "failed on the real GPU"
    if not runs:
        give_up(f"No workload ran: {left_out}")
    card = re.sub(r"\W+", "-", machine["card"].lower()).strip("-")
    path = FIXTURES / f"{card}-torch{machine['torch'].partition('+')[0]}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    fixture = {"format": FORMAT, **machine, "workloads": runs, "left_out": left_out}
    path.write_text(json.dumps(fixture, indent=2) + "\n")
    print(f"Stored {path}")
    return path


def rehearse(gpu: str, run: Json) -> Json:
    """The report, which is empty if `fit` wrote none. Its output is shown if it has no verdict."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "report.json")
        options = ["--gpu", gpu, "--gpus", str(run["gpus"]), "--steps", "1000000"]
        command = locate(["oomless", "fit", *options, "--json", str(path), "--"])
        done = subprocess.run(command + locate(run["command"]), cwd=scratch, capture_output=True)
        report: Json = json.loads(path.read_text() or "{}") if path.exists() else {}
    if report.get("fits") is None:
        print(done.stderr.decode(errors="replace")[-2000:], file=sys.stderr)
    return report


def check(name: str, real: Json, card: str) -> bool:
    report = rehearse(card, real)
    cells, faults = [], []
    for figure, tolerance in TOLERANCES.items():
        rehearsed = (report.get("gpu") or {}).get(figure) or 0
        error = rehearsed / max(real[figure], 1) - 1
        cells += [real[figure] // MIB, f"{error:+.2%}" if rehearsed else "none"]
        if abs(error) > tolerance:
            faults.append(f"{figure.split('_')[1]} is off")
    # With less than this to give, the real card could not have run the job, and `fit` would have.
    needed = (report.get("fit") or {}).get("needs_at_most_bytes") or 0
    if needed < real["peak_allocated_bytes"] + real["outside_bytes"]:
        faults.append('a false "fits" is possible')
    allowance = (report.get("fit") or {}).get("allowance_bytes") or 0
    cells += [real["outside_bytes"] // MIB, allowance // MIB]
    print(ROW.format(name, *cells, ", ".join(faults) or "ok"), flush=True)
    return not faults


def compare(path: Path) -> bool:
    try:
        fixture = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        give_up(f"Cannot read {path}: {error}")
    if not isinstance(fixture, dict) or fixture.get("format") != FORMAT:
        give_up(f"{path} is not a GPU fixture of format {FORMAT}.")
    if not shutil.which(locate(["oomless"])[0]):
        give_up(f"oomless is not installed. Install it, then run with --compare {path}")
    absent = {w.name: missing for w in [*WORKLOADS, lerobot([])] if (missing := w.missing())}
    print(f"{fixture['card']}, recorded with torch {fixture['torch']}. Rehearse with that torch.")
    titles = "allocated MiB", "error", "reserved MiB", "error", "outside MiB", "allowance"
    print(ROW.format("workload", *titles, "result"), flush=True)
    results, left_out = [], fixture["left_out"]
    for name, real in fixture["workloads"].items():
        if name in absent:
            left_out[name] = f"needs {' and '.join(absent[name])}"
        else:
            results.append(check(name, real, fixture["card"]))
    for name, why in left_out.items():
        print(f"{name:<14} left out: {why}")
    return all(results) if results else give_up("No workload could be rehearsed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--compare", type=Path, metavar="FILE", help="use stored figures, no GPU")
    mode.add_argument(
        "--lerobot", type=shlex.split, metavar="ARGS", help="add lerobot-train (absolute paths)"
    )
    # Joined, since argparse takes a lone "--option=value" for an option of its own.
    words = iter(sys.argv[1:])
    args = parser.parse_args([f"{w}={next(words, '')}" if w == "--lerobot" else w for w in words])
    extra = [lerobot(args.lerobot)] if args.lerobot else []
    sys.exit(0 if compare(args.compare or record(WORKLOADS + extra)) else 1)


if __name__ == "__main__":
    main()
