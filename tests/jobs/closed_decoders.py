"""Opens an AV1 video for each frame, and closes it. Before PyAV 14, the threads pile up."""

import gc
import io
import time

import av

# One grey frame, in an IVF file.
VIDEO = bytes.fromhex(
    "444b49460000200041563031400040000a000000010000000100000000000000200000000000000000000000"
    "12000a0a00000002afff8d5f300832101000b082051420810000080092b23180"
)

# Collections are as rare in a process that has imported torch.
gc.set_threshold(20_000)
for _ in range(150):
    container = av.open(io.BytesIO(VIDEO))
    next(container.decode(video=0))
    container.close()
    time.sleep(0.005)
