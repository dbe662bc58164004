import torch
from torch import nn

layers = [nn.Conv2d(3, 64, 3), *(nn.Conv2d(64, 64, 3) for _ in range(6))]
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(40):
    side = 900 if step == 23 else 128 + 16 * (step % 3)
    loss = model(torch.zeros(4, 3, side, side, device="cuda")).mean()  # blamed
    loss.backward()
    optimizer.step()
