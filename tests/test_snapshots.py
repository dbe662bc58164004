"""`explain` on memory snapshots. PyTorch's own allocator makes them, on the null GPU."""

import json
import os
import pickle
from pathlib import Path

import pytest
from helpers import blamed_line, call, explain, fit, script

RECORDS = """
    import json, sys, torch
    from torch.cuda.memory import _dump_snapshot, _record_memory_history

    def figures():
        stats = torch.cuda.memory_stats()
        return [stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"]]

    def step(rows):
        hidden = model[0](torch.zeros(rows, 256, device="cuda"))
        wide = hidden.repeat(1, 8)  # blamed
        model[1](wide).sum().backward(inputs=[model[1].weight])
        optimizer.step()

    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.Linear(8192, 8)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    step(64)
    _dump_snapshot("out/no-history.pickle")
    _record_memory_history(stacks="python")
    for rows in (1000, 9000, 3000):
        step(rows)
        torch.cuda.empty_cache()
    _dump_snapshot("out/healthy.pickle")
    print(json.dumps(figures()))
    try:
        step(60_000)
    except torch.OutOfMemoryError:
        _dump_snapshot("out/death.pickle")
    for _ in range(4):
        step(64)
    _dump_snapshot("out/survived.pickle")
"""


@pytest.mark.rehearsal
@pytest.mark.parametrize("expandable", [False, True])
def test_a_snapshot_gives_the_allocators_own_peaks_and_their_line(expandable, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expandable}")
    os.mkdir("out")
    job = script(RECORDS)
    made = fit("python", job, gpu="2GiB", options=["--steps", 99, "--write", "out"])
    peaks = json.loads(made.process.stdout.splitlines()[0])

    healthy = explain("out/healthy.pickle")
    assert [*healthy["gpu"].values()] == peaks and healthy["findings"] == []
    largest = healthy["allocations"][0]
    assert (largest["bytes"], largest["location"]["line"]) == (9000 * 8192 * 4, blamed_line(job))
    assert healthy["snapshot"]["expandable_segments"] == expandable
    with open("out/healthy.pickle", "rb") as file:
        assert explain("-", stdin=file) == healthy
    assert "job.py:10" in call("oomless", "explain", "out/healthy.pickle").stdout

    (death,) = explain("out/death.pickle")["findings"]
    assert death["cause"] in ("gpu-capacity", "gpu-huge-request")
    assert death["location"]["line"] == blamed_line(job)
    survived = explain("out/survived.pickle")
    assert (survived["findings"], survived["snapshot"]["survived_refusals"]) == ([], 1)
    assert "no history" in explain("out/no-history.pickle")["assumptions"][0]


def test_memory_in_pieces_is_called_fragmentation():
    mib = 1 << 20
    blocks = [
        {"size": 10 * mib, "requested_size": 10 * mib, "state": "active_allocated"},
        {"size": 90 * mib, "state": "inactive"},
    ]
    segments = [
        {
            "device": 1,
            "address": at * 100 * mib,
            "total_size": 100 * mib,
            "blocks": [*map(dict, blocks)],
        }
        for at in range(10)
    ]
    refusal = {"action": "oom", "size": 200 * mib, "device_free": 24 * mib}
    Path("s").write_bytes(pickle.dumps({"segments": segments, "device_traces": [[], [refusal]]}, 2))
    report = explain("s")
    assert report["findings"][0]["cause"] == "gpu-fragmentation"
    pieces = report["snapshot"]["fragmentation"]
    assert (pieces["stranded_bytes"], pieces["largest_free_piece_bytes"]) == (900 * mib, 90 * mib)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_that_names_a_global_is_refused_and_not_run(protocol):
    Path("s").write_bytes(pickle.dumps({"segments": [MakesAFolder()]}, protocol))
    result = call("oomless", "explain", "s")
    assert result.returncode == 2 and "posix.mkdir" in result.stderr
    assert not Path("it ran").exists()


def test_another_pickle_is_not_taken_for_a_snapshot():
    Path("s").write_bytes(pickle.dumps({"losses": [0.5, 0.4]}))
    result = call("oomless", "explain", "s")
    assert result.returncode == 2 and "_dump_snapshot" in result.stderr
