"""Batches of many lengths through Accelerate, which loads one ahead, with evaluation between."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader


def loader(lengths):
    return DataLoader(lengths, collate_fn=lambda n: torch.zeros(8, n[0], 256))


accelerator = Accelerator()
model = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256))
lengths = [4000 if step == 30 else 100 + step * 37 % 400 for step in range(1, 41)]
model, optimizer, batches = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), loader(lengths)
)
for step, batch in enumerate(batches, 1):
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 5:
        with torch.no_grad():
            for held_out in loader([999, 999]):
                model(held_out.cuda())
