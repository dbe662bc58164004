"""Says when a training script's first batch reaches its model, and ends it after one step."""

import os
import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def _called(module: Any, _inputs: object) -> None:
    if any(weight.is_cuda for weight in module.parameters()):
        print("first batch", file=sys.stderr, flush=True)
        _hook.remove()


_hook = torch.nn.modules.module.register_module_forward_pre_hook(_called)
register_optimizer_step_post_hook(lambda *_: os._exit(0))
# Without the agent, ranks cannot compare their models.
vars(torch.nn.parallel.distributed)["_verify_param_shape_across_processes"] = lambda *_: None
# A rehearsal does not draw large weights, and must not be credited for that. Eight ranks that did
# would also need eight copies of the model in RAM.
for _name in ("normal_", "uniform_"):
    setattr(torch.Tensor, _name, lambda self, *_, **__: self)
