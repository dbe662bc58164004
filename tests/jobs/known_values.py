"""Prints values that decide shapes, on the GPU if there is one."""

import threading

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
lengths = torch.tensor([5, 2, 7, 3]).to(device)
seconds = torch.tensor([0.5, 1.25, 0.3]).to(device)
labels = torch.randint(-1, 4, (4, 7)).to(device)
mask = torch.arange(7, device=device) < lengths[:, None]
weights = torch.nn.Parameter(torch.ones(4, 7, 3, device=device))


def show(*values):
    print(*(value.tolist() if isinstance(value, torch.Tensor) else value for value in values))


show(lengths.max().item(), int(lengths.sum()), bool(mask.all()), lengths.cumsum(0))
show((seconds * 16000 / 320).ceil().long(), 2**lengths, 10 - lengths, (lengths - 1) // 2 + 1)
show((lengths * 0.7).floor(), lengths.half().mul(3).int(), lengths.to(torch.uint8) % 3)
show(mask.nonzero(), mask.float().mean(1).mul(7).round())
show(weights[mask].shape, weights.masked_select(mask[..., None]).shape)
show(labels[mask & (labels >= 0)], torch.where(labels == 2)[0])
show(*labels.unique(return_counts=True, return_inverse=True))
show(labels.unique_consecutive(), labels.unique(dim=0).shape)
show(labels.clamp(min=0).flatten().bincount(), functional.one_hot(lengths).shape)
show(weights.repeat_interleave(lengths, dim=0).shape, lengths.repeat(2))
show(*lengths.sort(descending=True), lengths.topk(2).indices, lengths.argmin())
show(torch.equal(lengths, lengths.clone()), torch.equal(lengths, lengths + 1))
show(functional.pad(lengths, (1, 0)), torch.cat([lengths[:0], lengths, lengths[1:2]]))
show(pad_sequence([lengths, lengths[:2]], padding_value=-1))
packed = pack_padded_sequence(weights, lengths.cpu(), batch_first=True, enforce_sorted=False)
show(packed.batch_sizes, pad_packed_sequence(packed)[1])
show(functional.max_pool1d(mask[:, None].float(), 2).sum(-1))
show(functional.conv1d(mask[:, None].float(), torch.ones(1, 1, 3, device=device), stride=2))
show(functional.interpolate(mask[:, None].float(), size=3).bool())
show(seconds[:, None] @ seconds[None] > 0.3, torch.cdist(seconds[:, None], seconds[:, None]) < 0.5)
show(torch.bucketize(seconds, torch.tensor([0.4, 1.0], device=device)))
show(torch.linalg.inv(torch.diag(seconds)).round())

offsets = torch.empty(5, dtype=torch.int32, device=device)
offsets[0] = 0
offsets[1:] = lengths.cumsum(0)
show(offsets)
view = labels.t()[2]
view += 10
labels[mask.logical_not()] = -100
show(labels)
partly = torch.zeros(3, device=device)
partly[0] = weights.detach().sum()
show(partly[1:])
counter = torch.zeros((), device=device)
for _ in range(3):
    counter += 1.5
show(counter, torch.full((2, 2), 3, device=device).view(torch.int32))
with torch.inference_mode():
    show((lengths > 2).sum())
with torch.device(device):
    show(torch.tensor([3, 0, 1]).nonzero(), torch.eye(2), torch.ones(3, 3).tril().sum())
with torch.autocast(device, torch.bfloat16):
    show(mask.float().sum())
show(lengths.cpu().pin_memory().to(device, non_blocking=True) if device == "cuda" else lengths)
thread = threading.Thread(target=lambda: show(weights[mask].shape))
thread.start()
thread.join()
# Drawing on the device leaves the host's generator alone.
state = torch.get_rng_state()
order = torch.randperm(6, device=device)
show(order.sort().values, device == "cpu" or torch.equal(state, torch.get_rng_state()))
