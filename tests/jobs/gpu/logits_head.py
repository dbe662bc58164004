import torch
from torch import nn


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(128_256, 64), nn.Linear(64, 128_256, bias=False)

    def forward(self, ids):
        return self.head(self.embed(ids))  # blamed


model = LanguageModel().cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    ids = torch.zeros(8, 1024, dtype=torch.long, device="cuda")
    nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
    optimizer.step()
