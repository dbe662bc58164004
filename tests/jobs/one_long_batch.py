"""Trains for 10 steps. The fifth batch is 40 times longer than the others, on the last rank."""

import ctypes
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

way = sys.argv[1]
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.cuda.set_device(rank)
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024)) for _ in range(4)]
model = nn.Sequential(*blocks).cuda()
if way in ("ddp", "fsdp2"):
    dist.init_process_group("nccl")
if way == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif way == "data-parallel":
    model = nn.DataParallel(model)
elif way == "fsdp2":
    from torch.distributed._composable.fsdp import fully_shard

    for module in (*blocks, model):
        fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())

lengths = [10_240 if (step, rank) == (4, ranks - 1) else 256 for step in range(10)]
loader = torch.utils.data.DataLoader(lengths, collate_fn=lambda n: torch.zeros(8, n[0], 1))
library = ctypes.CDLL(None)
for batch in loader:
    output = model(batch.cuda().expand(-1, -1, 1024) + 1)
    loss = output[torch.arange(8, device="cuda") > 0].square().mean()
    optimizer.zero_grad()
    loss.backward()
    if hasattr(library, "overflow_figures"):
        library.overflow_figures(figures := (ctypes.c_size_t * 3)())
    optimizer.step()
    if rank == ranks - 1:
        print(loss.item(), figures[1] if hasattr(library, "overflow_figures") else 0)
