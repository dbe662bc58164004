import subprocess
import sys
from pathlib import Path

import torch

neighbour = [sys.executable, Path(__file__).with_name("neighbour.py"), "1000"]
with subprocess.Popen(neighbour, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
    other.stdout.readline()
    model = torch.nn.Linear(4096, 4096).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        model(torch.zeros(16384, 4096, device="cuda")).sum().backward()  # blamed
        optimizer.step()
