"""The training scripts that the benchmarks run, on a real GPU or under `oomless fit`."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1] / "tests" / "workloads"


@dataclass(frozen=True)
class Workload:
    name: str
    script: Sequence[str]
    packages: Sequence[str] = ()
    distributed: bool = False

    def missing(self) -> list[str]:
        return [package for package in self.packages if find_spec(package) is None]

    def launcher(self, gpus: int) -> list[str]:
        if self.distributed:
            return ["torchrun", "--standalone", f"--nproc-per-node={gpus}"]
        return ["python"] if self.script[0].endswith(".py") else []

    def command(self, gpus: int = 1) -> list[str]:
        """The same on every machine. `locate` makes it runnable on this one."""
        return [*self.launcher(gpus), *self.script]


WORKLOADS = [
    Workload("plain", ["plain.py"]),
    Workload("hf-trainer", ["hf_trainer.py"], ["transformers", "accelerate"]),
    Workload("lightning-amp", ["lightning_amp.py"], ["lightning"]),
    Workload("resnet50", ["resnet50.py"], ["torchvision"]),
    Workload("speech-ctc", ["speech_ctc.py"]),
    Workload("qwen3-ddp", ["qwen3.py", "--parallel=ddp"], ["transformers"], distributed=True),
    Workload("qwen3-fsdp2", ["qwen3.py", "--parallel=fsdp2"], ["transformers"], distributed=True),
]


def lerobot(arguments: Sequence[str]) -> Workload:
    return Workload("lerobot", ["lerobot-train", *arguments], ["lerobot"])


def locate(command: Sequence[str]) -> list[str]:
    """Gives full paths to the scripts and the program, looking beside this Python first."""
    program, *arguments = command
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    scripts = {script.name: str(script) for script in SCRIPTS.glob("*.py")}
    found = sys.executable if program == "python" else shutil.which(program, path=path)
    return [found or program, *(scripts.get(word, word) for word in arguments)]
