"""The verdict of `oomless fit`, and how far it goes to reach one."""

import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import call, explain, fit, script, wait_for

pytestmark = pytest.mark.rehearsal

FITS, DOES_NOT_FIT, UNSURE = (0, True), (1, False), (2, None)
MIB = 1 << 20

# 128 MiB of weights. Each row of the batch adds 48 KiB of activations and their gradients.
LOOP = """
    import sys, torch
    rows = int(sys.argv[1])
    model = torch.nn.Sequential(
        torch.nn.Linear(4096, 4096, bias=False), torch.nn.GELU(),
        torch.nn.Linear(4096, 4096, bias=False),
    ).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(10**9):
        optimizer.zero_grad()
        model(torch.randn(rows, 4096).cuda()).square().mean().backward()
        optimizer.step()
"""

EPOCHS = """
    import sys, torch
    from torch.utils.data import DataLoader
    longest, evaluated = map(int, sys.argv[1:])
    lengths = [8 + index for index in range(12)] + [longest, 8, 9]
    train = DataLoader([torch.zeros(n, 1) for n in lengths], batch_size=1)
    held_out = DataLoader([torch.zeros(evaluated, 1)], batch_size=1)
    model = torch.nn.Linear(1, 4096).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(10**9):
        for batch in train:
            model(batch.cuda()).sum().backward()
            optimizer.step()
        if epoch % 2:
            for batch in held_out:
                model(batch.cuda())
"""


def test_a_job_that_fits_is_stopped_and_its_peak_is_split():
    result = fit("python", script(LOOP), 16, gpu="RTX 3060")
    assert result.verdict == FITS
    assert (result.report["steps"], result.report["findings"]) == (4, [])
    figures = result.report["fit"]
    (device,) = figures["devices"]
    split = device["split"]
    # Adam's update, with its temporary copy, is the peak of so small a batch.
    assert split["weights_bytes"] == split["gradients_bytes"] == 128 * MIB
    assert split["optimizer_state_bytes"] == 256 * MIB
    assert split["optimizer_temporaries_bytes"] == 128 * MIB
    assert sum(split.values()) == device["peak_reserved_bytes"]
    assert figures["allowance_bytes"] > 100 * MIB and result.assumed("allowance", "context")
    needed = device["peak_reserved_bytes"] + figures["allowance_bytes"]
    assert figures["margin_bytes"] == figures["card"]["usable_bytes"] - needed
    assert "fits RTX 3060 12GB" in result.process.stderr
    assert explain(result.report["record"]) == result.report


def test_a_job_that_does_not_fit_learns_its_need_and_what_would_do():
    result = fit("python", script(LOOP), 2**16, gpu="2GiB")
    assert result.verdict == DOES_NOT_FIT
    assert "torch.OutOfMemoryError" in result.process.stderr
    assert result.finding["cause"] == "gpu-capacity"
    figures = result.report["fit"]
    assert 4096 * MIB < figures["needs_at_least_bytes"] <= figures["needs_at_most_bytes"]
    assert figures["margin_bytes"] < 0
    largest = figures["devices"][0]["largest"]
    assert any(line["location"] and line["location"]["line"] == 10 for line in largest[:2])

    savings = [remedy["saves_bytes"] for remedy in figures["remedies"]]
    assert savings == sorted(savings, reverse=True) and len(savings) > 2
    best = figures["remedies"][0]
    assert best["enough"] and best["change"].startswith("a batch of")
    assert fit("python", "job.py", best["change"].split()[3], gpu="2GiB").verdict == FITS

    again = fit("python", "job.py", 2**16, gpu=figures["cards_that_would_do"][0])
    assert again.verdict == FITS
    assert again.peak == pytest.approx(result.peak, rel=0.01)


def test_varying_shapes_fit_only_so_far():
    result = fit("python", script(EPOCHS), 10**6, 8, gpu="2GiB")
    assert result.verdict == UNSURE
    assert result.report["fit"]["so_far"] and "--epoch" in result.report["reason"]
    assert "fits so far" in result.process.stderr


@pytest.mark.parametrize(
    ("longest", "evaluated", "verdict"),
    [(10**6, 8, DOES_NOT_FIT), (20, 10**6, DOES_NOT_FIT), (20, 8, FITS)],
    ids=["late-example", "evaluation", "neither"],
)
def test_an_epoch_reaches_the_last_example_and_the_first_evaluation(longest, evaluated, verdict):
    result = fit("python", script(EPOCHS), longest, evaluated, gpu="2GiB", options=["--epoch"])
    assert result.verdict == verdict
    assert result.report["steps"] < 40


def test_one_step_is_not_enough():
    result = fit("python", script(LOOP), 16, options=["--steps", 1])
    assert (*result.verdict, result.report["steps"]) == (*UNSURE, 1)


def test_a_leak_fits_only_so_far():
    leaky = LOOP.replace("for step", "kept = []\n    for step")
    leaky += "        kept.append(torch.empty(step % 2 * 2**21, device='cuda'))\n"
    result = fit("python", script(leaky), 16)
    assert result.verdict == UNSURE
    assert "memory rose by" in result.report["reason"]


def test_it_waits_for_an_optimizer_that_steps_less_often():
    job = """
        import torch
        critic, generator = (torch.nn.Linear(width, width).cuda() for width in (8, 8192))
        optimizers = {model: torch.optim.Adam(model.parameters()) for model in (critic, generator)}
        for step in range(1, 10**9):
            for model in (critic, generator) if step % 5 == 0 else (critic,):
                model(torch.zeros(2, model.in_features).cuda()).sum().backward()
                optimizers[model].step()
    """
    assert fit("python", script(job), gpu="1GiB").verdict == DOES_NOT_FIT
    assert fit("python", "job.py", gpu="1GiB", options=["--steps", 4]).verdict == UNSURE


def test_a_peak_in_evaluation_is_not_blamed_on_the_training_batch():
    job = (
        LOOP
        + """\
        with torch.no_grad(), torch.profiler.profile():
            torch.cat([model(torch.zeros(4096, 4096).cuda()) for _ in range(16)])
    """
    )
    result = fit("python", script(job), 4096, gpu="2GiB")
    assert result.verdict == DOES_NOT_FIT
    changes = [remedy["change"] for remedy in result.report["fit"]["remedies"]]
    assert "evaluation" in changes[0]
    assert not any("in place of" in change or "checkpointing" in change for change in changes)


def test_a_script_can_catch_the_real_error_and_reset_its_peaks():
    job = """
        import torch
        try:
            torch.empty(2**31, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError as error:
            print(error)
        torch.empty(2**29, dtype=torch.uint8, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        weight = torch.nn.Parameter(torch.ones(4, device="cuda"))
        weight.sum().backward()
        torch.optim.SGD([weight], lr=1).step()
    """
    result = fit("python", script(job), gpu="1GiB")
    assert result.verdict == FITS
    assert "total capacity of 1024.00 MiB" in result.process.stdout
    assert result.peak == 512 * MIB and result.assumed("refused 1 request")


def test_expandable_segments_are_served(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    check = "        assert all(s['is_expandable'] for s in torch.cuda.memory_snapshot())\n"
    assert fit("python", script(LOOP + check), 4096, gpu="2GiB").verdict == FITS
    assert fit("python", "job.py", 4096, gpu="700MiB").verdict == DOES_NOT_FIT


def test_a_card_that_torch_has_no_kernels_for_still_gets_an_answer():
    job = """
        import torch
        model = torch.compile(torch.nn.LSTM(8, 8).cuda(), fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model(torch.zeros(5, 2, 8).cuda())[0].prod().backward()
        optimizer.step()
        print(torch.cuda.get_device_name(), torch.cuda.get_device_capability())
    """
    result = fit("python", script(job), gpu="1080ti")
    assert result.verdict == FITS
    assert "GTX 1080 Ti (6, 1)" in result.process.stdout
    architectures = result.processes[0]["rehearsed"]["architectures"]
    assert result.assumed("no kernels", "sm_61") == ("sm_60" not in architectures)
    assert result.assumed("torch.compile ran eagerly")


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("print('no torch here')", "No process imported torch"),
        (LOOP.replace(".cuda()", "").replace("4096", "8"), "never used CUDA"),
        ("import torch; torch.ones(9, device='cuda')", "never took a step"),
        ("import torch; torch.ones(9, device='cuda:1')", "--gpus"),
        ("import torch; torch.ones(9, device='cuda').view(2)", "not for want of GPU memory"),
        ("import torch; torch.linalg.eigh(torch.ones(9, 9).cuda())", "cannot answer cusolverDn"),
    ],
    ids=["no-torch", "no-cuda", "no-step", "too-few-gpus", "bug", "unanswered"],
)
def test_it_says_why_it_could_not_tell(source, why):
    result = fit("python", script(source), 2)
    assert result.verdict == UNSURE
    assert why in result.report["reason"] and "could not tell" in result.process.stderr


def test_a_cpu_only_torch_is_named_before_the_script_trains():
    # Of a CPU-only wheel, oomless sees only that `torch.version.cuda` is None.
    real = Path(find_spec("torch").origin).parent
    Path("torch").mkdir()
    for entry in set(os.listdir(real)) - {"version.py", "__pycache__"}:
        Path("torch", entry).symlink_to(real / entry)
    Path("torch/version.py").write_text((real / "version.py").read_text() + "cuda = None\n")
    result = fit("python", script("import torch; print('training')"))
    assert result.verdict == UNSURE
    assert "CPU-only" in result.report["reason"] and "training" not in result.process.stdout


def test_an_unknown_card_or_command_exits_2():
    process = call("oomless", "fit", "--gpu", "RTX 3065", "--", "true")
    assert process.returncode == 2 and "RTX 3060" in process.stderr
    result = fit("no-such-program")
    assert result.verdict == UNSURE and "not found" in result.report["reason"]


def test_ctrl_c_gives_the_verdict_so_far():
    job = script(LOOP + "        print(step, file=sys.stderr)\n")
    verb = ["oomless", "fit", "--gpu", "T4", "--epoch", "--json", "report.json"]
    with open("log", "w") as log:
        process = subprocess.Popen([*verb, "--", sys.executable, job, "2"], stderr=log)
    wait_for(lambda: "\n3\n" in Path("log").read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 2
    assert "interrupted" in json.loads(Path("report.json").read_text())["reason"]


def test_a_restart_cures_the_real_allocators_fragmentation():
    job = """
        import torch
        def block(mib):
            return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        block(700)
        # The small one is cut from the middle of the cached segment, and pins it.
        before, pinning = block(300), block(4)
        del before
        block(500)
    """
    inner = ["oomless", "run", "--restarts", 1, "--json", "-", "--", "python", script(job)]
    report = json.loads(fit(*inner, gpu="1GiB").process.stdout)
    assert (report["exit_code"], report["restarts"]) == (0, 1)
    assert report["findings"][0]["cause"] == "gpu-fragmentation"
