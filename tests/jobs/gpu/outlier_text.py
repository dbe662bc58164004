"""Example 137 is long. Attention builds its whole square."""

import random
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

LONG = int(sys.argv[1]) if sys.argv[1:] else 2400


class Sentences(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        length = LONG if index == 137 else random.Random(index).randint(100, 260)
        return torch.ones(length, dtype=torch.long)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(100, 256), nn.Linear(256, 100)

    def forward(self, ids):
        heads = self.embed(ids).unflatten(2, (8, 32)).transpose(1, 2)
        mixed = (heads @ heads.mT).softmax(-1) @ heads  # blamed
        return self.out(mixed.transpose(1, 2).flatten(2))


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


model = Model().cuda()
optimizer = torch.optim.AdamW(model.parameters())
forks = {"num_workers": 2, "multiprocessing_context": "fork"}
for ids in DataLoader(Sentences(), batch_size=8, collate_fn=pad, **forks):
    model(ids.cuda()).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    # It scores a sentence, and forgets to call `train` again.
    with torch.no_grad():
        model.eval()(ids[:1].cuda())
