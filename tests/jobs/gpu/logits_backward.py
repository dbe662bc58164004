import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

table = torch.nn.Embedding(50_257, 128).cuda()
optimizer = torch.optim.Adam(table.parameters())
for tokens in DataLoader(torch.zeros(24, 385, dtype=torch.long), batch_size=8):
    tokens = tokens.cuda()
    loss = F.cross_entropy(
        table(tokens[:, :-1]).flatten(0, 1) @ table.weight.T, tokens[:, 1:].ravel()
    )
    loss.backward()  # blamed
    optimizer.step()
