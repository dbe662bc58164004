"""Ranks that agree through collectives, and then train with a batch that grows with the rank."""

import os
import sys

import torch
import torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(rank)
if "--stray" in sys.argv and rank == 1:
    checkpoint = torch.empty(1500 << 20, dtype=torch.uint8, device="cuda:0")
dist.init_process_group("nccl")


def mine(*values):
    return torch.tensor(values, device="cuda") + rank


def check(tensor, expected):
    assert tensor.tolist() == expected, (tensor, expected)


names = [None] * size
dist.all_gather_object(names, f"rank {rank}" * (rank + 1))
assert names == ["rank 0", "rank 1rank 1"], names
settings = [{"rows": 1024} if rank == 0 else None]
dist.broadcast_object_list(settings)
for operation, expected in ((dist.ReduceOp.SUM, 21), (dist.ReduceOp.MAX, 11)):
    dist.all_reduce(longest := mine(10), operation)
    check(longest, [expected])
dist.all_gather_into_tensor(both := mine(0, 0), mine(5))
check(both, [5, 6])
dist.reduce_scatter_tensor(part := mine(0), mine(1, 10))
check(part, [[3], [21]][rank])
dist.all_to_all_single(swapped := mine(0, 0), mine(10, 20))
check(swapped, [[10, 11], [20, 21]][rank])
ring = [dist.P2POp(dist.irecv, got := mine(0), 1 - rank), dist.P2POp(dist.isend, mine(7), 1 - rank)]
for work in dist.batch_isend_irecv(ring):
    work.wait()
check(got, [8 - rank])
dist.barrier()

model = torch.nn.Sequential(torch.nn.Linear(64, 65536), torch.nn.BatchNorm1d(65536)).cuda()
model.unused = torch.nn.Parameter(torch.ones(3, device="cuda"))
model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    model(torch.zeros(settings[0]["rows"] * (rank + 1), 64).cuda()).sum().backward()
    optimizer.step()
