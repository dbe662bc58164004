"""Trains with 4 workers and steps of about 10 ms.

For each line on standard input it takes 25 steps, and prints the mean step's seconds. A `waiting`
step mostly sleeps, as when a GPU does the work. A `computing` step keeps a core busy. A `gpu` step
waits too, with the model on the card, and a `long-gpu` step waits for 50 ms, five to a line.
"""

import sys
import time
from itertools import islice

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 25
ROWS = 40_000


def main() -> None:
    kind = sys.argv[1]
    computing, device = kind == "computing", "cuda" if "gpu" in kind else "cpu"
    steps, wait = (STEPS // 5, 0.047) if kind == "long-gpu" else (STEPS, 0.007)
    torch.set_num_threads(1)
    width = 2304 if computing else 64
    model = nn.Sequential(nn.Linear(256, width), nn.ReLU(), nn.Linear(width, 256)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.randn(ROWS, 256), torch.randint(256, (ROWS,)))
    batches = iter(DataLoader(data, 32, shuffle=True, num_workers=4))
    for _ in sys.stdin:
        started = time.perf_counter()
        for inputs, labels in islice(batches, steps):
            optimizer.zero_grad()
            outputs = model(inputs.to(device))
            torch.autograd.backward(nn.functional.cross_entropy(outputs, labels.to(device)))
            optimizer.step()
            if not computing:
                time.sleep(wait)
        print((time.perf_counter() - started) / steps, flush=True)


if __name__ == "__main__":
    main()
