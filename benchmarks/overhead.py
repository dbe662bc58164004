"""What oomless costs, each figure beside its baseline in the same run.

.venv/bin/python benchmarks/overhead.py [slowdown] [gpu] [startup] [memory] [explain]
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import PIPE

HERE = Path(__file__).resolve().parent
OOMLESS = str(Path(sys.executable).with_name("oomless"))
WATCHED = [OOMLESS, "run", "--"]
DEATH = HERE.parent / "tests" / "logs" / "13.log"
PAIRS, TURNS, WARM_UP_TURNS = int(os.environ.get("PAIRS", 6)), 36, 4

Command = Sequence[str]


def seconds(command: Command) -> float:
    started = time.perf_counter()
    # Into a pipe: grep stops at its first match when it writes to /dev/null.
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - started


def alternate(
    measure: Callable[[Command], float], commands: list[Command], rounds: int
) -> list[list[float]]:
    """Each command's results. The order changes from round to round, so drift hits all alike."""
    results: list[list[float]] = [[] for _ in commands]
    for round_ in range(rounds):
        for index in sorted(range(len(commands)), reverse=bool(round_ % 2)):
            results[index].append(measure(commands[index]))
    return results


def take_turns(commands: list[Command]) -> list[float]:
    """Each job's mean step. They train a quarter of a second in turn, the others frozen meanwhile.

    Whole runs differ by several percent from minute to minute. Turns this short see one machine.
    """
    with contextlib.ExitStack() as stack:
        jobs = []
        for command in commands:
            job = subprocess.Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0, start_new_session=True
            )
            stack.enter_context(job)
            stack.callback(os.killpg, job.pid, signal.SIGCONT)
            jobs.append(job)

        def turn(command: Command) -> float:
            job = jobs[commands.index(command)]
            assert job.stdin is not None and job.stdout is not None
            os.killpg(job.pid, signal.SIGCONT)
            job.stdin.write(b"\n")
            if not (line := job.stdout.readline()):
                raise SystemExit(f"{command} ended:\n{job.communicate()[1].decode()}")
            step = float(line)
            # In fit's sandbox, a stop can break a worker's connection. There a job only waits.
            if "OOMLESS_NULLGPU" not in os.environ:
                os.killpg(job.pid, signal.SIGSTOP)
            return step

        return [
            statistics.mean(steps[WARM_UP_TURNS:]) for steps in alternate(turn, commands, TURNS)
        ]


def slowdown(kinds: Sequence[str] = ("waiting", "computing")) -> None:
    for kind in kinds:
        job = [sys.executable, str(HERE / "job.py"), kind]
        pairs = [take_turns([job, [*WATCHED, *job]]) for _ in range(PAIRS)]
        changes = [100 * (watched / plain - 1) for plain, watched in pairs]
        print(
            f"slowdown, {kind} steps of {pairs[0][0] * 1e3:.1f} ms, 4 workers: "
            f"{statistics.mean(changes):+.2f}% "
            f"(standard error {statistics.stdev(changes) / PAIRS**0.5:.2f}, {PAIRS} pairs)",
            flush=True,
        )


def gpu() -> None:
    """On the null GPU. Without its PYTHONPATH, `fit` lends the card and rehearses nothing."""
    if "OOMLESS_NULLGPU" in os.environ:
        return slowdown(("gpu", "long-gpu"))
    inside = ["env", "-u", "PYTHONPATH", sys.executable, __file__, "gpu"]
    fit = subprocess.run([OOMLESS, "fit", "--gpu", "8GiB", "--", *inside], stderr=PIPE, text=True)
    # Its verdict is of no rehearsal, but an error before that matters.
    sys.stderr.write(fit.stderr.rpartition("oomless: could not tell")[0].strip())
    return None


def startup() -> None:
    for name, job, rounds in (
        ("true", ["true"], 100),
        ("python -c pass", [sys.executable, "-c", "pass"], 100),
        ("import torch", [sys.executable, "-c", "import torch"], 20),
    ):
        plain, watched = alternate(seconds, [job, [*WATCHED, *job]], rounds)
        added = statistics.median(b - a for a, b in zip(plain, watched, strict=True))
        print(f"start-up, {name}: {statistics.median(plain) * 1e3:.0f} ms, {added * 1e3:+.0f} ms")


def peak_mib(pid: int) -> float:
    """Zero once the process has ended."""
    after = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2]
    return int(after.split()[0]) / 1024 if after else 0.0


def memory() -> None:
    """The supervisor and its standby process, after a job that also prints errors and 200 MB."""
    noise = f"cat {DEATH}; yes 'step 1 loss 0.5' | head -c 200000000; cat {DEATH}"
    script = (
        f"(seq 20 | {sys.executable} {HERE / 'job.py'} waiting; {noise}) >&2; sleep 1; echo $$; cat"
    )
    with subprocess.Popen(
        [*WATCHED, "sh", "-c", script],
        stdin=PIPE,
        stdout=PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        assert process.stdout is not None
        job = int(process.stdout.readline())
        children = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
        (standby,) = {int(child) for child in children} - {job}
        peaks = [peak_mib(pid) for pid in (process.pid, standby)]
    print(f"memory: supervisor {peaks[0]:.1f} MiB, standby {peaks[1]:.1f} MiB (peak RSS)")


def write_log(path: Path, size: int, line: Callable[[int], str]) -> None:
    """The death is in the middle, so reading only the end would miss it."""
    block = "".join(map(line, range(50_000))).encode()
    blocks = max(2, size // len(block))
    with path.open("wb") as log:
        for index in range(blocks):
            log.write(DEATH.read_bytes() * (index == blocks // 2) + block)


def explain() -> None:
    chance = random.Random(0).random
    kinds: dict[str, Callable[[int], str]] = {
        "training lines": lambda step: (
            f"2026-03-01 10:{step % 60:02}:07,{step % 997:03} - INFO - Epoch [3][{step}/50000] "
            f"lr: {chance():.3e}, eta: 2:03:11, memory: 9123, loss: {chance():.4f}\n"
        ),
        "progress bars": lambda step: (
            f"\r\x1b[32m{step % 100:3}%|█████▎    | {step}/50000 "
            f"[00:10<09:41, {chance():.2f}it/s]\x1b[0m" + "\n" * (step % 1000 == 0)
        ),
        "a warning in ten lines": lambda step: (
            f"[rank{step % 8}]: step {step} loss {chance():.4f} grad_norm {chance():.3f}\n"
            + (step % 10 == 0) * "WARNING: skipping sample, OSError: image file is truncated\n"
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "train.log")
        for (name, line), size in [
            *((kind, 2 * 10**9) for kind in kinds.items()),
            (next(iter(kinds.items())), 2 * 10**8),
        ]:
            write_log(log, size, line)
            ours = [OOMLESS, "explain", "--json", "-", str(log)]
            piped = ["sh", "-c", f"cat {log} | {OOMLESS} explain -"]
            piped_grep = ["sh", "-c", f"cat {log} | grep -F -c 'CUDA out of memory'"]
            grep = ["grep", "-F", "-c", "CUDA out of memory", str(log)]
            with subprocess.Popen(ours, stdout=PIPE) as process:
                peak = 0.0
                while process.poll() is None:
                    peak = max(peak, peak_mib(process.pid))
                assert process.stdout is not None
                causes = [finding["cause"] for finding in json.load(process.stdout)["findings"]]
            times = [
                statistics.median(each)
                for each in alternate(seconds, [grep, ours, piped_grep, piped], 3)
            ]
            print(
                f"explain, {log.stat().st_size / 1e9:.1f} GB of {name}: grep -F {times[0]:.2f} s, "
                f"file {times[1]:.2f} s ({times[0] / times[1]:.2f}x its speed), piped "
                f"{times[3]:.2f} s ({times[2] / times[3]:.2f}x), {peak:.0f} MiB, {causes}"
            )
    small = statistics.median(seconds([OOMLESS, "explain", str(DEATH)]) for _ in range(50))
    print(f"explain, a log of 1 kB: {small * 1e3:.0f} ms")


def main() -> None:
    every: list[Callable[[], None]] = [slowdown, gpu, startup, memory, explain]
    benchmarks = {bench.__name__: bench for bench in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks))
    with tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state
        for name in parser.parse_args().names or benchmarks:
            benchmarks[name]()


if __name__ == "__main__":
    main()
