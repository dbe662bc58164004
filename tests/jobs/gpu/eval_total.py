import torch
from torch import nn
from torch.utils.data import DataLoader

model = nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 64)).cuda()
optimizer = torch.optim.Adam(model.parameters())
training = DataLoader(torch.zeros(64, 256, 64), batch_size=8)
held_out = DataLoader(torch.zeros(512, 256, 64), batch_size=8)
losses = []
for batch in training:
    loss = model(batch.cuda()).mean()
    loss.backward()
    optimizer.step()
    losses.append(loss)
total = 0
for batch in held_out:
    total += model(batch.cuda()).mean()  # blamed
