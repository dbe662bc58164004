"""Values on the null GPU: those that can be known are right, and the rest are declared."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import JOBS, blamed_line, call, fit, script

pytestmark = pytest.mark.rehearsal

FITS = 0, True


def test_known_values_are_those_of_the_cpu():
    result = fit("python", JOBS / "known_values.py")
    print(result.process.stderr)
    expected = call(sys.executable, JOBS / "known_values.py")
    assert len(expected.stdout.splitlines()) > 25, expected.stderr
    assert result.process.stdout == expected.stdout
    assert not result.assumed("cannot be known")


@pytest.mark.parametrize("recompute", ["plain", "checkpoint", "reentrant"])
def test_lengths_on_the_device_give_the_peak_of_lengths_on_the_host(recompute):
    on_host, on_device = (
        fit("python", JOBS / "lengths.py", place, recompute) for place in ("cpu", "cuda")
    )
    assert on_host.verdict == on_device.verdict == FITS
    assert on_device.peak == pytest.approx(on_host.peak, rel=0.01)
    assert on_device.process.stdout == on_host.process.stdout != ""
    assert not on_device.assumed("cannot be known")


def test_following_values_changes_no_allocation():
    followed, unfollowed = (
        fit("python", JOBS / "allocations.py", way, options=["--steps", 99])
        for way in ("followed", "unfollowed")
    )
    assert followed.verdict == unfollowed.verdict == FITS
    assert len(followed.process.stdout.split()) > 1000
    assert followed.process.stdout == unfollowed.process.stdout


STEP = """
    import torch
    model = torch.nn.Linear(16, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scores = model(torch.randn(100, 16).cuda())
    print({})  # blamed
    scores.sum().backward()
    optimizer.step()
"""

MARKED = "torch.zeros(100, device='cuda').index_fill_(0, scores[:, 0].topk(5).indices, 1)"


@pytest.mark.parametrize(
    ("expression", "printed", "assumed"),
    [
        ("len(scores[~(scores < 0)])", "800", "worst case"),
        ("len(scores.argmax(1).unique())", "100", "worst case"),
        ("int((scores[:, 0] < 0.5).sum())", "100", "read as 100"),
        ("scores.topk(2).indices.flatten().bincount().tolist()", "[100, 100]", "cannot be known"),
        (f"len({MARKED}.nonzero())", "5", "set at places"),
        ("scores.mean().item(), bool(scores.isfinite().all())", "1.0 True", "finite"),
    ],
    ids=["mask", "unique", "count", "routing", "sample", "loss"],
)
def test_an_unknown_value_is_taken_at_its_worst_and_listed(expression, printed, assumed):
    result = fit("python", script(STEP.format(expression)))
    assert result.verdict == FITS
    assert result.process.stdout.strip() == printed
    assert result.assumed(f"job.py:{blamed_line('job.py')}", assumed)


def test_a_size_with_no_worst_case_gives_no_verdict():
    result = fit("python", script(STEP.format("scores.repeat_interleave(scores[:, 0].long(), 0)")))
    assert result.verdict == (2, None)
    assert f"job.py:{blamed_line('job.py')}" in result.report["reason"]


@pytest.fixture
def extension():
    """Linked against the CUDA runtime that torch brings, with every call bound as it loads."""
    libraries = Path(find_spec("nvidia").submodule_search_locations[0])
    runtime = next(libraries.rglob("libcudart.so.*"))
    source = JOBS.parent / "extension.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-z,now", source, runtime, "-o", "ext.so"], check=True
    )
    return STEP.replace(
        "    print(", "    import ctypes; ext = ctypes.CDLL('./ext.so')\n    print("
    )


def test_an_extension_runs_and_what_it_writes_is_not_taken_for_zero(extension):
    use = "len(keep := torch.zeros(50, device='cuda')), ext.select_rows(), len(keep.nonzero())"
    result = fit("python", script(extension.format(use)))
    assert result.verdict == FITS
    assert result.process.stdout.split() == ["50", "0", "50"]
    assert result.assumed(f"job.py:{blamed_line('job.py')}", "native code read")
    assert result.report["fit"]["devices"][0]["allowance"]["others_bytes"] > 200 << 20


def test_a_call_with_no_answer_fails_by_name_even_if_the_script_goes_on(extension):
    result = fit(
        "python", script(extension.format("torch.cuda.current_device(), ext.use_a_texture()"))
    )
    assert result.verdict == (2, None)
    assert result.process.stdout.split() == ["0", "801"]
    assert "cudaMallocArray" in result.report["reason"]


def test_a_loop_that_waits_on_unknown_values_comes_to_an_end():
    job = script("""
        import torch
        model = torch.nn.Linear(64, 64, device="cuda")
        torch.nn.init.trunc_normal_(model.weight, std=0.02)
        guess = model(torch.zeros(4, 64, device="cuda")).detach()
        while (guess > 1).any():
            guess = guess / 2
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(9):
            model(guess).sum().backward()
            optimizer.step()
    """)
    result = fit("python", job)
    assert result.verdict == (0, True) and result.assumed("job.py:5")
