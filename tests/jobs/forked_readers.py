"""Reads frames in forked DataLoader workers while other threads read too, and counts resources."""

import json
import os
import sys
import threading

import oomless
import torch

paths = sys.argv[1:]
whole = [oomless.read_frames(path, range(24)) for path in paths]


def is_right(n):
    file, indices = n % len(paths), [n * 7 % 24, n * 5 % 24]
    return oomless.read_frames(paths[file], indices, threads=2).equal(whole[file][indices])


def resources():
    with open("/proc/self/statm") as file:
        pages = int(file.read().split()[1])
    counts = {kind: len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")}
    return counts | {"bytes": pages * os.sysconf("SC_PAGE_SIZE")}


class Checks(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, n):
        return is_right(n)


results = [is_right(n) for n in range(100)]
before = resources()
results += [is_right(n) for n in range(1000)]
after = resources()

done = threading.Event()


def keep_reading():
    while not done.is_set():
        results.append(is_right(len(results)))


threads = [threading.Thread(target=keep_reading, daemon=True) for _ in range(2)]
for thread in threads:
    thread.start()
loader = torch.utils.data.DataLoader(
    Checks(), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60
)
forked = [result for _ in range(4) for result in loader]
done.set()
for thread in threads:
    thread.join()
print(json.dumps({"before": before, "after": after, "parent": all(results), "forked": forked}))
