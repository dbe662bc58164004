"""A few small tensors that stay keep large segments from going back to the driver."""

import torch

model = torch.nn.Linear(256, 256).cuda()
optimizer = torch.optim.SGD(model.parameters())
scratch = [torch.empty(300 << 20, dtype=torch.uint8, device="cuda") for _ in range(4)]
kept = []
while scratch:
    scratch.pop()
    kept.append(torch.empty(2 << 20, dtype=torch.uint8, device="cuda"))
    kept.append(torch.empty(30 << 20, dtype=torch.uint8, device="cuda"))
    held = torch.empty(266 << 20, dtype=torch.uint8, device="cuda")
    kept.append(held)
del kept[2::3], held
for _ in range(3):
    model(torch.zeros(2048, 256, 256, device="cuda")).mean().backward()  # blamed
    optimizer.step()
