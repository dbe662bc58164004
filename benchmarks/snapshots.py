"""`explain` on memory snapshots, beside what Python takes only to unpickle them.

    python benchmarks/snapshots.py

Snapshots of 2, 20 and 200 steps of a transformer are recorded on the null GPU first.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = (2, 20, 200)
REPEATS = 3
RECORD = f"""
import torch
torch.cuda.memory._record_memory_history(stacks="python", max_entries=10_000_000)
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(256, 4), 12).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, {max(STEPS)} + 1):
    model(torch.zeros(64, 4, 256, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in {STEPS}:
        torch.cuda.memory._dump_snapshot(f"{{step}}.pickle")
"""
UNPICKLE = """
import gc, os, pickle, sys
gc.disable()
snapshot = pickle.load(open(sys.argv[1], "rb"))
os._exit(0)
"""


def best(*command: str | Path) -> float:
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return min(times)


def main() -> None:
    oomless = Path(sys.executable).with_name("oomless")
    with tempfile.TemporaryDirectory() as folder:
        rehearse = [str(oomless), "fit", "--gpu", "8GiB", "--steps", "999", "--write", folder]
        subprocess.run(
            [*rehearse, "--", sys.executable, "-c", RECORD],
            cwd=folder,
            capture_output=True,
            check=True,
        )
        for steps in STEPS:
            path = Path(folder, f"{steps}.pickle")
            ours, theirs = (
                best(oomless, "explain", path),
                best(sys.executable, "-c", UNPICKLE, path),
            )
            size = path.stat().st_size / 2**20
            print(f"{size:6.1f} MiB: explain {ours:.3f} s, unpickling alone {theirs:.3f} s")


if __name__ == "__main__":
    main()
