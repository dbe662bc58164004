"""Runs a Python script unmodified, and writes its GPU figures to FOLDER/<pid>.json.

python measured.py FOLDER SCRIPT [ARGS...]
"""

import json
import os
import runpy
import sys
from collections import Counter
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def main() -> None:
    folder, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    steps: Counter[int] = Counter()
    peaks: Counter[str] = Counter()

    def sample() -> None:
        free, total = torch.cuda.mem_get_info()
        for name, size in (
            ("peak_allocated_bytes", torch.cuda.max_memory_allocated()),
            ("peak_reserved_bytes", torch.cuda.max_memory_reserved()),
            ("outside_bytes", total - free - torch.cuda.memory_reserved()),
        ):
            peaks[name] = max(peaks[name], size)

    # The end alone is too late: scripts reset the peaks, and NCCL frees its buffers on shutdown.
    def after_step(optimizer: object, *_: object) -> None:
        steps[id(optimizer)] += 1
        sample()

    register_optimizer_step_post_hook(after_step)
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
    sample()
    figures = {"steps": next(iter(steps.values()), 0), **peaks}
    (folder / f"{os.getpid()}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
