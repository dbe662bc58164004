import os

import torch
import torch.distributed as dist

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("gloo")
model = torch.nn.Linear(8192, 8192, device=rank)
if rank == 0:
    torch.save(model.state_dict(), "weights.pt")
dist.barrier()
model.load_state_dict(torch.load("weights.pt"))  # blamed
optimizer = torch.optim.SGD(model.parameters())
dist.barrier()
for _ in range(3):
    model(torch.zeros(11_000, 8192, device=rank)).relu().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()
