"""`--overflow` on real hardware. Run it with `scripts/test -s -k real_gpu` to see the times."""

import json
import statistics

import pytest
from helpers import call, run, script

JOB = """
    import json, sys, time, torch
    torch.manual_seed(0)
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    if sys.argv[1] == "crowded":
        free, _ = torch.cuda.mem_get_info()
        ballast = torch.empty(free - 2**31, dtype=torch.uint8, device="cuda")
    losses, seconds = [], []
    for step in range(20):
        batch = torch.randn(65_536 if step == 9 else 4096, 1024).cuda()
        started = time.perf_counter()
        optimizer.zero_grad()
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    print(json.dumps([losses, seconds]))
"""


@pytest.mark.parametrize("expandable", [False, True])
def test_a_spill_on_a_real_gpu_changes_no_loss(expandable, monkeypatch):
    if call("python", "-c", "import torch; assert torch.cuda.is_available()").returncode:
        pytest.skip("it needs a real GPU")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expandable}")
    expected, _ = json.loads(call("python", script(JOB), "roomy").stdout)
    assert "OutOfMemoryError" in call("python", "job.py", "crowded").stderr

    result = run("python", "job.py", "crowded", options=["--overflow", "6GiB"])
    losses, seconds = json.loads(result.process.stdout)
    assert losses == expected
    assert result.report["overflow_steps"] == 1
    before, after = statistics.median(seconds[2:9]), statistics.median(seconds[10:])
    print(f"seconds a step: {before:.4f} before, {seconds[9]:.4f} spilled, {after:.4f} after")
