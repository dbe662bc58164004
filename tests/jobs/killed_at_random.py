"""Stands in for training without torch's start-up time. It is killed as often as it is told.

Each kill comes a random number of writes or steps after the attempt's first save.
"""

import hashlib
import io
import os
import random
import signal
import sys
import zipfile
from pathlib import Path

kills, resume = int(sys.argv[1]), sys.argv[2:]
with open("attempts", "ab") as attempts:
    attempt = attempts.tell()
    attempts.write(b".")
fuse = random.Random(attempt).randrange(40) if attempt < kills else -1
step, weights, saves = 0, b"", 0


def tick():
    global fuse
    if saves and (fuse := fuse - 1) == -1:
        os.kill(os.getpid(), signal.SIGKILL)


if resume:
    with zipfile.ZipFile(resume[0]) as saved:
        step, weights = int(saved.read("step")), saved.read("weights")
Path("out").mkdir(exist_ok=True)
while step < 1500:
    step, weights = step + 1, hashlib.sha256(weights).digest()
    tick()
    if step % 5 == 0:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as saved:
            saved.writestr("step", str(step))
            saved.writestr("weights", weights)
        content.seek(0)
        with open(f"out/step-{step}", "wb", buffering=0) as file:
            while piece := content.read(50):
                tick()
                file.write(piece)
        saves += 1
print(weights.hex())
