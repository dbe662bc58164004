"""How soon the page of a long run opens, and whether its spikes are on it. It needs Chromium.

.venv/bin/python benchmarks/report.py [--steps 1000000]
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from overhead import OOMLESS, seconds
from playwright.sync_api import Page, sync_playwright

SPIKES, RANKS, OPENINGS = 10, 64, 5
MIB = 1 << 20
JOB = """
import json, sys, torch
steps, spikes = json.loads(sys.argv[1])
sizes = {step: (100 + 20 * index) << 20 for index, step in enumerate(spikes)}
optimizer = torch.optim.SGD([torch.zeros(1)])
for step in range(1, steps + 1):
    if step in sizes:
        b"x" * sizes[step]
    optimizer.step()
"""
PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def many_ranks(path: Path, steps: int) -> None:
    """A made-up record, with more readings for each rank than a record keeps."""
    chance = random.Random(0)
    with path.open("w") as record:
        events: list[object] = [{"oomless_record": 1}]
        events.append({"sample": {"seconds": steps / 10, "steps": steps, "processes": RANKS}})
        events += [{"process": {"pid": n, "rank": n, "steps": steps}} for n in range(RANKS)]
        for rank in range(RANKS):
            points = [
                {"seconds": step / 10, "step": step, "is_floor": True, "capacity": 8000 * MIB}
                | {"held": 900 * MIB, "peak": chance.randrange(3000, 4000) * MIB}
                for step in range(1, steps, max(steps // 500, 1))
            ]
            events.append({"timeline": {"pid": rank, "host": points, "gpu": points}})
        record.writelines(json.dumps(event) + "\n" for event in events)


def draw(name: str, record: Path, page: Page) -> None:
    html = record.with_suffix(".html")
    written = seconds([OOMLESS, "report", str(record), "-o", str(html)])
    times = []
    for _ in range(OPENINGS):
        page.goto("about:blank")
        started = time.perf_counter()
        page.goto(html.as_uri())
        page.evaluate(PAINTED)
        times.append(time.perf_counter() - started)
    print(
        f"{name}: record {record.stat().st_size / 1e6:.1f} MB, "
        f"page {html.stat().st_size / 1e6:.2f} MB, written in {written:.2f} s, "
        f"opened in {statistics.median(times):.2f} s (slowest {max(times):.2f} s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    spikes = [steps * (index + 1) // (SPIKES + 1) for index in range(SPIKES)]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        real, made = Path(folder, "real.jsonl"), Path(folder, "made.jsonl")
        job = [sys.executable, "-c", JOB, json.dumps([steps, spikes])]
        subprocess.run([OOMLESS, "run", "--record", real, "--", *job], check=True)
        many_ranks(made, steps)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        draw(f"{steps} steps", real, page)
        strips = page.locator(".plot").first.locator(".strip")
        tips = " ".join(strips.evaluate_all("all => all.map(it => it.dataset.tip)"))
        found = sum(f"step {step:,}," in tips for step in spikes)
        print(f"spikes of one step, shown at their own step: {found} of {SPIKES}")
        draw(f"{RANKS} made-up ranks of {steps} steps", made, page)


if __name__ == "__main__":
    main()
