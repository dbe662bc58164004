"""Trains with `lerobot-train`, then with `oomless lerobot-train`, and writes every step's loss.

Importing LeRobot takes far longer than these runs, so they share one process on each rank.
"""

import json
import os
import sys
from pathlib import Path

import accelerate
import torchvision
from lerobot.scripts import lerobot_train as program
from oomless.lerobot import launch
from torch import nn

runs, losses, update = json.loads(sys.argv[1]), {}, program.update_policy
# It would end the process group, which the next run needs.
accelerate.Accelerator.end_training = lambda _: None


def update_policy(metrics, policy, batch, *arguments, **keywords):
    result = update(metrics, policy, batch, *arguments, **keywords)
    losses[side][name].append([batch["index"].tolist(), metrics.loss.val])
    return result


program.update_policy = update_policy
# ACT takes a backbone's last layer and its width. This one sees every pixel, and costs nothing.
torchvision.models.resnet_tiny = lambda **_: nn.ModuleDict(
    {"layer4": nn.Conv2d(3, 8, 16, 16), "fc": nn.Linear(8, 1)}
)
originals = program.make_dataloaders, accelerate.Accelerator.prepare_data_loader
for side in "theirs", "ours":
    losses[side] = {}
    for name, given in runs.items():
        losses[side][name] = []
        arguments = [word.replace("SIDE", side) for word in given]
        program.make_dataloaders, accelerate.Accelerator.prepare_data_loader = originals
        if side == "ours":
            launch.main(["--oomless.threads=2", *arguments])
        else:
            sys.argv = ["lerobot-train", *arguments]
            program.main()
Path(f"losses-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(losses))
