import torch
from torch import nn

model = nn.Sequential(nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 4096)).cuda()
optimizer = torch.optim.Adam(model.parameters())
seen = []
for _ in range(150):
    features = model(torch.randn(2048, 512, device="cuda"))
    features.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    seen.append(features.detach())  # blamed
