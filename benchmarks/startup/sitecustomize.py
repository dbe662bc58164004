"""Ends a training script where its start-up ends: as its first batch reaches the model."""

import os

import torch


def _leave(*_: object, **__: object) -> None:
    os._exit(0)


torch.nn.modules.module.register_module_forward_pre_hook(
    lambda module, _: _leave() if any(weight.is_cuda for weight in module.parameters()) else None
)
# It cannot be built without the agent, which passes values between ranks.
torch.nn.parallel.DistributedDataParallel.__init__ = _leave  # type: ignore[method-assign]
