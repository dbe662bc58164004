"""Why a GPU filled, on the null GPU. A job runs under `run` inside `fit`, so both judge it."""

import json
import os

import pytest
from helpers import JOBS, blamed_line, explain, fit, script

pytestmark = pytest.mark.rehearsal

TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node", 2]
FULL, OTHER = "gpu-capacity", "gpu-other-process"
# The cause, the pattern, the phase where it matters, and words of the evidence or the fixes.
DEATHS = {
    "leak_features": (FULL, "leak", None, "rose 32 MiB a step"),
    "leak_meter": (FULL, "leak", None, "`Meter.total`"),
    "leak_state": (FULL, "leak", None, "`state` kept growing"),
    "outlier_text": (FULL, "outlier-batch", None, "The long example is Sentences[137]"),
    "outlier_image": (FULL, "outlier-batch", None, "batch of 4 x 3 x 900 x 900"),
    "big_loading": (FULL, "too-big", "loading", "weights need at least 2.5 GiB"),
    "big_forward": (FULL, "too-big", "forward", "in place of 64"),
    "big_backward": (FULL, "too-big", "backward", "No batch size helps"),
    "big_update": (FULL, "too-big", "optimizer", "optimizer state (1.0 GiB)"),
    "eval_total": (FULL, "eval-with-grad", None, "`total` holds each batch's graph"),
    "eval_whole_set": (FULL, "eval-with-grad", None, "torch.no_grad()"),
    "eval_outputs": (FULL, "eval-with-grad", None, "`results['masks']` held"),
    "eval_joined": (FULL, "eval-with-grad", None, "`vectors` held"),
    "logits_head": ("gpu-huge-request", "large-logits", None, "8192 tokens x 128256 words"),
    "logits_backward": (FULL, "large-logits", "backward", "3072 tokens x 50257 words"),
    "device_ranks": (OTHER, "wrong-device", None, "set_device(local_rank)"),
    "device_spawned": (OTHER, "wrong-device", None, "2 processes of this job"),
    "device_checkpoint": (OTHER, "wrong-device", None, "in rank 1"),
    "device_kept_checkpoint": (FULL, "wrong-device", None, 'map_location="cpu"'),
    "pieces_pinned": ("gpu-fragmentation", None, None, "expandable_segments:True"),
    "pieces_interleaved": ("gpu-fragmentation", None, None, "expandable_segments:True"),
    "other_was_there": (OTHER, None, None, "ps -fp"),
    "other_arrives": (OTHER, None, None, "and now only"),
}


def watched(*command, gpu="2GiB", gpus=1, steps=140):
    """The rehearsal, and the report of the `run` inside it."""
    # After a death, `fit` starts the command again to measure it. That would double the time.
    once = ["sh", "-c", 'mkdir started/once && exec "$@"', "sh"]
    os.mkdir("started")
    inner = [*once, "oomless", "run", "--json", "-", "--", *command]
    rehearsal = fit(
        *inner, gpu=gpu, options=["--steps", steps, "--gpus", gpus, "--write", "started"]
    )
    print(rehearsal.process.stderr)
    reports = [line for line in rehearsal.process.stdout.splitlines() if line.startswith('{"v')]
    return rehearsal, json.loads(reports[0])


def words(finding):
    return " ".join(finding["evidence"] + finding["fixes"])


@pytest.mark.parametrize("name", DEATHS)
def test_each_death_gets_its_cause_pattern_and_line(name):
    cause, pattern, phase, said = DEATHS[name]
    job = JOBS / "gpu" / f"{name}.py"
    launcher = TORCHRUN if name in ("device_ranks", "device_checkpoint") else ["python"]
    rehearsal, watch = watched(*launcher, job, gpus=2 if name.startswith("device") else 1)
    for report in (watch, rehearsal.report):
        finding = report["findings"][0]
        assert (finding["cause"], finding["pattern"]) == (cause, pattern)
        place = finding["location"]
        assert (place["file"], place["line"]) == (str(job), blamed_line(job))
        assert phase in (None, finding["phase"])
        assert said in words(finding)
        assert report["allocations"]
    assert rehearsal.report["fits"] is False
    assert explain(rehearsal.report["record"]) == rehearsal.report


def test_the_safe_length_is_safe():
    job, whole = JOBS / "gpu" / "outlier_text.py", ["--steps", 99]
    safe = fit("python", job, gpu="2GiB", options=whole).finding["figures"]["safe_length"]
    assert fit("python", job, safe, gpu="2GiB", options=whole).verdict == (0, True)
    assert fit("python", job, safe * 2, gpu="2GiB", options=whole).verdict == (1, False)


CATCHES = """
    import gc, sys, torch
    gc.disable()
    model = torch.nn.Linear(4096, 4096).cuda()
    optimizer = torch.optim.SGD(model.parameters())

    def step(rows):
        batch = torch.zeros(rows, 4096, device="cuda")
        model(batch).relu().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(8)
    before = torch.cuda.memory_allocated()
    for rows in [8, 60_000] * 20:
        try:
            step(rows)
        except torch.OutOfMemoryError as error:
            print("skipping:", error)
        # Looking at the job must not keep its tensors alive.
        assert torch.cuda.memory_allocated() == before
    for _ in range(5):
        step(8)
"""


def test_an_error_that_the_script_survives_is_no_death():
    rehearsal, watch = watched("python", script(CATCHES))
    assert "skipping: CUDA out of memory" in rehearsal.process.stdout
    assert (watch["exit_code"], watch["findings"], rehearsal.report["findings"]) == (0, [], [])


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("    raise ValueError('a typo')", "not-memory"),
        ("    try: step(60_000)\n    except RuntimeError: sys.exit(3)", FULL),
    ],
    ids=["later error", "quiet exit"],
)
def test_only_the_error_that_ends_it_is_the_cause(ending, cause):
    _, watch = watched(
        "python", script(CATCHES.replace('print("skipping:", error)', "pass") + ending)
    )
    assert watch["findings"][0]["cause"] == cause


@pytest.mark.parametrize("job", ["hf_trainer_with_eval.py", "lightning_with_eval.py"])
def test_a_healthy_trainer_with_evaluation_and_varying_lengths_gets_no_finding(job):
    rehearsal, watch = watched("python", JOBS / "gpu" / job)
    assert (watch["exit_code"], watch["findings"], rehearsal.report["findings"]) == (0, [], [])
    assert watch["steps"] == 60 and watch["allocations"]
    assert "oomless: at this rate" not in rehearsal.process.stderr


def test_trainer_is_told_its_own_setting_for_outputs_that_pile_up():
    job = JOBS / "gpu" / "hf_trainer_with_eval.py"
    result = fit("python", job, "keep", gpu="2GiB", options=["--steps", 21])
    assert result.verdict == (1, False) and result.finding["pattern"] == "eval-with-grad"
    assert result.finding["location"]["line"] == blamed_line(job)
    assert "eval_accumulation_steps" in result.finding["fixes"][0]
