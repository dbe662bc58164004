"""Writes the files in this folder."""

import io
import pickle
from pathlib import Path

import safetensors.torch
import torch

here = Path(__file__).parent
inner = io.BytesIO()
torch.save(1, inner)
tensors = {
    "weight": torch.ones(3, 2),
    "bias": torch.ones(3),
    "half": torch.ones(5, dtype=torch.bfloat16),
    "count": torch.arange(4),
    # A cut just after this leaves a file that ends as a zip does.
    "nested": torch.tensor(list(inner.getvalue()), dtype=torch.uint8),
}
state = {"model": tensors, "tied": tensors["weight"][1], "step": 70_000, "rate": 0.1}
torch.save(state, here / "zip")
torch.save(state, here / "legacy", _use_new_zipfile_serialization=False)
torch.save(
    state, here / "legacy-protocol-4", _use_new_zipfile_serialization=False, pickle_protocol=4
)
safetensors.torch.save_file(tensors, here / "safetensors", metadata={"format": "pt"})
(here / "pickle").write_bytes(pickle.dumps({"step": 2**70, "seen": {1, 2}, "raw": b"." * 300}))
