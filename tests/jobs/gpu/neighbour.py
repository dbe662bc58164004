"""Holds as many MiB of the card as its argument says, until its standard input closes."""

import sys

import torch

ballast = torch.empty(int(sys.argv[1]) << 20, dtype=torch.uint8, device="cuda")
print("ready", flush=True)
sys.stdin.read()
