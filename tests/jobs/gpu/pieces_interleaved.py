import torch

model = torch.nn.Linear(64, 64).cuda()
optimizer = torch.optim.Adam(model.parameters())
for step in range(12):
    model(torch.zeros(8, 64, device="cuda")).sum().backward()
    optimizer.step()
    if step == 8:
        torch.empty(1500 << 18, device="cuda")
        tiles = [torch.empty(50 << 18, device="cuda") for _ in range(29)][::2]
        mosaic = torch.empty(400 << 18, device="cuda")  # blamed
