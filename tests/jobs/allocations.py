"""Prints every allocation and release of a few models, with or without the agent's kernels."""

import gc
import itertools
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

gc.disable()
torch.cuda.init()
if sys.argv[1] == "unfollowed":
    (private,) = (
        module for name, module in sys.modules.items() if name.endswith("rehearsal.private")
    )
    private._libraries["aten"]._destroy()
torch.cuda.memory._record_memory_history(context=None)

layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
models = nn.ModuleList(
    [
        nn.Embedding(100, 64),
        nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        nn.GRU(64, 64, batch_first=True),
        nn.Sequential(nn.Conv1d(32, 32, 3), nn.BatchNorm1d(32), nn.MaxPool1d(2)),
    ]
).cuda()
embed, transformer, gru, convolutions = models
optimizer = torch.optim.AdamW(models.parameters())
for step in range(3):
    tokens = torch.randint(100, (8, 32)).cuda()
    with torch.autocast("cuda", enabled=step == 2):
        x = embed(tokens) * (tokens > 3)[..., None].float()
        x = x + checkpoint(transformer, x, None, tokens == 0, use_reentrant=False)
        total = torch.zeros(8, 32, 64, device="cuda")
        total += gru(x)[0]
        loss = convolutions(total).mean() + x[:, 0].sum() + x[:, 1].sum() + 2 * x[:, 1:].mean()
    loss.backward()
    nn.utils.clip_grad_norm_(models.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
# Autocast empties its cache in the order of addresses on the host, which differs from run to run.
events = torch.cuda.memory._snapshot()["device_traces"][0]
for _, run in itertools.groupby(events, lambda event: event["action"].startswith("free")):
    print(*sorted(f"{event['action']}:{event['size']}" for event in run))
