"""Keeps each step's activations on the card."""

import time

import torch

model = torch.nn.Linear(512, 512).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
features = []
for _ in range(300):
    batch = torch.rand(32 << 10, 512, device="cuda")
    output = model(batch)
    output.square().mean().backward()
    optimizer.step()
    features.append(output[:2048].detach().clone())  # blamed
    time.sleep(0.015)
