"""`--overflow`, on the null GPU."""

import pytest
from helpers import JOBS, call, explain, fit, script

pytestmark = pytest.mark.rehearsal

JOB = JOBS / "one_long_batch.py"
TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node", 2]
SPILLING = ["--overflow", "8GiB", "--steps", 99]


@pytest.fixture(params=["ordinary", "expandable"])
def segments(request, monkeypatch):
    if request.param == "expandable":
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


@pytest.mark.parametrize("way", ["alone", "data-parallel", "ddp", "fsdp2"])
def test_one_long_batch_costs_one_step(way, segments):
    launcher = TORCHRUN if way in ("ddp", "fsdp2") else ["python"]
    options = [*SPILLING, "--gpus", 1 if way == "alone" else 2]
    result = fit(*launcher, JOB, way, gpu="3GiB", options=options)
    assert result.verdict == (0, True)
    assert (result.report["steps"], result.report["overflow_steps"]) == (10, 1)
    on_host = [int(line.split()[1]) > 0 for line in result.process.stdout.splitlines()]
    assert on_host == [step == 4 for step in range(10)]
    (spill,) = result.report["overflow"]["steps"]
    assert (spill["step"], spill["shapes"], spill["kept_bytes"]) == (5, [[8, 10_240, 1]], 0)
    assert result.report["findings"] == [] and not result.assumed("worst case")
    assert explain(result.report["record"]) == result.report


def test_without_it_that_batch_is_fatal_and_only_the_excess_spills(segments):
    died = fit("python", JOB, "alone", gpu="3GiB", options=["--steps", 99])
    assert died.verdict == (1, False) and died.report["steps"] == 4
    spilled = fit("python", JOB, "alone", gpu="3GiB", options=SPILLING).report["overflow"]
    excess = died.report["fit"]["needs_at_least_bytes"] - (3 << 30)
    # A request spills whole, and the largest here is 640 MiB.
    assert excess <= spilled["peak_bytes"] <= excess + (900 << 20)


def test_it_spills_no_more_than_it_was_given(segments):
    result = fit("python", JOB, "alone", gpu="3GiB", options=["--overflow", "1GiB", "--steps", 99])
    assert result.verdict == (1, False)
    assert 0 < result.report["overflow"]["peak_bytes"] <= 1 << 30
    assert "--overflow allowed no more" in " ".join(result.finding["evidence"])


LOOP = """
    import torch
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range({layers}))).cuda()
    optimizer, kept = torch.optim.Adam(model.parameters()), []
    for _ in range(12):
        model(torch.zeros(64, 2048).cuda()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(torch.empty({leak}, dtype=torch.uint8, device="cuda"))
"""


@pytest.mark.parametrize(("layers", "leak", "pattern"), [(64, 1, "too-big"), (1, 2**27, "leak")])
def test_a_job_that_lives_on_the_spill_is_told_why(layers, leak, pattern):
    job = script(LOOP.format(layers=layers, leak=leak))
    result = fit("python", job, gpu="1GiB", options=SPILLING)
    assert result.verdict == (0, True)
    assert (result.finding["cause"], result.finding["pattern"]) == ("gpu-capacity", pattern)


def test_an_extensions_own_buffer_spills_at_once():
    job = """
        import ctypes, torch
        torch.cuda.init()
        cuda, address = ctypes.CDLL(None), ctypes.c_void_p()
        print(cuda.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(2 << 30)))
        print(cuda.cudaFree(address))
    """
    result = fit("python", script(job), gpu="1GiB", options=SPILLING)
    assert result.process.stdout.split() == ["0", "0"]
    assert result.report["overflow"]["peak_bytes"] == 2 << 30


def test_a_size_that_the_host_cannot_hold_for_all_ranks_is_refused(confine):
    def start(*ranks):
        command = ["oomless", "run", "--overflow", "400MiB", "--", "echo", "started", *ranks]
        return call(*confine(memory=1024), *command)

    assert start("--nproc-per-node=2").stdout.startswith("started")
    refused = start("--nproc-per-node=4")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "4 local rank" in refused.stderr
