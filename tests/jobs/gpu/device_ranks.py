import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8)))
model = model.cuda()  # blamed
optimizer = torch.optim.Adam(model.parameters())
dist.barrier()
for _ in range(3):
    model(torch.zeros(6000, 2048, device="cuda")).mean().backward()
    optimizer.step()
    dist.barrier()
