"""One model, with its lengths, masks and labels on the host or on the device."""

import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

place, recompute = sys.argv[1:]
torch.manual_seed(0)
encoder = nn.LSTM(80, 256, batch_first=True).cuda()
head = nn.Linear(256, 20_000).cuda()
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])


def loss_of(hidden, lengths, labels):
    mask = torch.arange(hidden.shape[1], device=place) < lengths[:, None]
    chosen = mask & (labels[:, : hidden.shape[1]].float() > 500.5)
    # A recomputation must draw the same rows again.
    hidden[torch.rand(len(hidden), device="cuda") < 0.5].sum()
    logits = head(hidden[chosen]).tanh()
    print(logits.shape)
    return logits.logsumexp(1).mean()


for _ in range(3):
    seconds = (torch.rand(16) * 3 + 1).to(place)
    labels = torch.randint(1000, (16, 1000)).to(place)
    lengths = (seconds * 100).ceil().long()
    audio = torch.zeros(16, 1000, 80).cuda()[:, : lengths.max().item()]
    packed = nn.utils.rnn.pack_padded_sequence(audio, lengths.cpu(), True, enforce_sorted=False)
    hidden, _ = nn.utils.rnn.pad_packed_sequence(encoder(packed)[0], batch_first=True)
    if recompute == "plain":
        loss = loss_of(hidden, lengths, labels)
    else:
        loss = checkpoint(loss_of, hidden, lengths, labels, use_reentrant=recompute == "reentrant")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
