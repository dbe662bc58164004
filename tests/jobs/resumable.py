"""Saves in place every few steps, and can resume exactly. With --leak, its memory grows."""

import argparse
import hashlib
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--leak", type=int, default=0, help="MiB a step")
parser.add_argument("--resume")
args = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
step, history = 0, []
if args.resume:
    saved = torch.load(args.resume)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["rng"])
    step = saved["step"]
Path("out").mkdir(exist_ok=True)
while step < args.steps:
    x = torch.randn(8, 16)
    optimizer.zero_grad()
    (model(x) - x[:, :1]).pow(2).mean().backward()
    optimizer.step()
    step += 1
    if args.leak:
        history.append(torch.ones(args.leak << 18))
        time.sleep(0.02)  # stands in for accelerator time
    if step % 5 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"rng": torch.get_rng_state(), "step": step}, f"out/step-{step}")
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
print(hashlib.sha256(weights.numpy().tobytes()).hexdigest())
