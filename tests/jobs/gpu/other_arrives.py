import os
import sys
from subprocess import PIPE, Popen

import torch

model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(10))).cuda()
optimizer = torch.optim.SGD(model.parameters())
for step in range(10):
    if step == 6:
        torch.cuda.empty_cache()
        script = os.path.join(os.path.dirname(__file__), "neighbour.py")
        other = Popen([sys.executable, script, "500"], stdin=PIPE, stdout=PIPE)
        other.stdout.readline()
    loss = model(torch.zeros(24576, 1024, device="cuda")).sum()  # blamed
    loss.backward()
    optimizer.step()
