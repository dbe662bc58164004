"""Lengths like LibriSpeech's, and small models to profile."""

from functools import cache

import numpy as np
import oomless
import torch
from torch import nn

DIMS = {"audio": 900, "text": 400}


def speech(count, seed=0, outliers=0.001):
    random = np.random.default_rng(seed)
    audio = random.lognormal(5.0, 0.6, count).clip(30, DIMS["audio"]).astype(np.int64)
    text = audio * random.normal(0.15, 0.025, count).clip(0.05) + 1
    text[random.random(count) < outliers] *= 8
    return {"audio": audio, "text": text.clip(max=DIMS["text"]).astype(np.int64)}


def shape(batch, lengths):
    return {name: int(column[batch].max()) for name, column in lengths.items()}


def model(device, width=8, words=16, joint=False):
    """An encoder, and then scores for each token, or with `joint` for each frame and token."""
    layers = [part for _ in range(4) for part in (nn.Linear(width, width), nn.GELU())]
    parts = nn.ModuleList([nn.Sequential(*layers), nn.Linear(width, words)]).to(device)

    def loss(batch, audio, text):
        heard = parts[0](torch.zeros(batch, audio, width, device=device))
        said = torch.zeros(batch, text, width, device=device)
        both = heard[:, :, None] + said[:, None] if joint else heard.mean(1, True) + said
        return parts[1](both.relu()).log_softmax(-1).mean()

    return parts, torch.optim.AdamW(parts.parameters()), loss


@cache
def profile(width=8):
    return oomless.profile(*model("cpu", width), DIMS, progress=False)
