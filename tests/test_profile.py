"""`oomless.profile` predicts a step's peak, and leaves the job as it found it."""

import json
import os
import pickle
import sys
from pathlib import Path

import oomless
import pytest
from helpers import JOBS, call, fit, run, script
from test_sandbox import FORBID, UNSHARE

PREDICTED = ["attention", "strides", "a_total", "a_loop", "accumulation"]
ON_THE_CPU = [
    "only_multiples",
    "skipped_layers",
    "left_as_found",
    "mistakes",
    "no_rule",
    "progress",
]
ON_A_GPU = ["a_small_card", "own_history"]

# 1,000 bytes, and 4 for each token.
SAVED = {
    "oomless_profile": 1,
    "dims": [{"name": "text", "largest": 100}],
    "formula": {
        "steps": [1, 1, 1],
        "nodes": [{"product": [1, 2]}],
        "moments": [{"bytes": [[1000, 0], [4, 5]]}],
        "margin": 1,
    },
}

TRAINING = """
    import sys, torch, oomless
    device = sys.argv[1]
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.BatchNorm1d(256)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    def loss(batch, text):
        return model(torch.zeros(batch * text, 256, device=device)).square().mean()
    if "profile" in sys.argv:
        # On a GPU of 2 GiB, some of its steps run out of memory.
        longest = 400_000 if device == "cuda" else 50
        oomless.profile(model, optimizer, loss, {"text": longest}).save("profile.json")
    for _ in range(0 if "only" in sys.argv else 5):
        loss(4, 100).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

RANKS = """
    import os, torch, oomless
    from torch import distributed, nn
    from torch.distributed.optim import ZeroRedundancyOptimizer

    rank = int(os.fork() == 0)
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    plain = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Linear(256, 256))
    ddp = nn.parallel.DistributedDataParallel(plain)
    def profile(model, optimizer):
        def loss(batch, text):
            return model(torch.randn(batch * text, 256)).square().mean()
        return oomless.profile(model, optimizer, loss, {"text": 64})

    optimizer = torch.optim.SGD(plain.parameters())
    if rank == 0:
        with_buckets, without = (profile(each, optimizer).peak(8, text=9) for each in (ddp, plain))
        assert with_buckets - without >= sum(weight.nbytes for weight in plain.parameters())
    sharded = ZeroRedundancyOptimizer(plain.parameters(), torch.optim.Adam)
    profiles = [None, None]
    distributed.all_gather_object(profiles, profile(ddp, sharded))
    assert profiles[0] == profiles[1] and not sharded.optim.state

    ddp(torch.full([2, 256], float(rank)).cumsum(0)).square().mean().backward()
    sums = [None, None]
    distributed.all_gather_object(sums, plain[2].weight.grad.abs().sum().item())
    assert sums[0] == sums[1] > 0
    if rank == 0:
        assert os.wait()[1] == 0
"""


def check_on(device, *names, **variables):
    command = [sys.executable, JOBS / "profiles.py", device, *names]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    if device == "cpu":
        process = call(*command, env=env)
    else:
        process = fit(*command, gpu="24GiB", options=["--steps", "9999"], env=env).process
    assert process.stdout, process.stderr
    errors = [error for error in json.loads(process.stdout).values() if error]
    assert not errors, "\n".join(errors)


def test_on_the_cpu_peaks_are_predicted_and_nothing_is_changed():
    check_on("cpu", *PREDICTED, *ON_THE_CPU)


@pytest.mark.rehearsal
def test_on_a_gpu_peaks_are_predicted_even_if_probes_do_not_fit():
    check_on("cuda", *PREDICTED, *ON_A_GPU)


@pytest.mark.rehearsal
def test_with_expandable_segments_nothing_is_allowed_for_whole_blocks():
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    check_on("cuda", "attention", **settings)


@pytest.mark.rehearsal
def test_a_profile_changes_nothing_in_a_rehearsals_verdict_and_leaves_its_sandbox():
    command = sys.executable, script(TRAINING), "cuda"
    without, after = fit(*command, gpu="2GiB"), fit(*command, "profile", gpu="2GiB")
    assert after.verdict == without.verdict == (0, True)
    for key in ("steps", "gpu", "assumptions"):
        assert after.report[key] == without.report[key]
    assert after.report["fit"]["margin_bytes"] == without.report["fit"]["margin_bytes"]
    assert oomless.Profile.load("profile.json").made_for["device"] == "cuda"


@pytest.mark.rehearsal
def test_run_does_not_blame_a_later_failure_on_probes_that_did_not_fit():
    # `fit` would start a command that failed again.
    inner = "sh", "-c", 'oomless run --json - -- "$@" || true', "sh"
    job = sys.executable, script(TRAINING + "    sys.exit(3)"), "cuda", "profile", "only"
    report = json.loads(fit(*inner, *job, gpu="2GiB").process.stdout)
    assert report["exit_code"] == 3
    assert [finding["cause"] for finding in report["findings"]] == ["not-memory"]


@pytest.mark.rehearsal
def test_a_rehearsal_that_only_profiles_succeeds_and_claims_nothing_of_training():
    only = fit(sys.executable, script(TRAINING), "cuda", "profile", "only")
    assert only.verdict == (0, True)
    assert only.assumed("did not train") and not only.report["fit"]["cards_that_would_do"]
    assert "made a profile" in only.process.stderr


def test_run_does_not_count_a_profiles_steps():
    assert run(sys.executable, script(TRAINING), "cpu", "profile").report["steps"] == 5


def test_one_rank_can_profile_alone_and_sharded_ranks_agree():
    process = call(sys.executable, script(RANKS))
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("has_layer", [True, False])
def test_only_a_profile_leaves_the_sandbox_and_it_replaces_only_a_profile(has_layer):
    Path("old.json").write_text(json.dumps(SAVED).replace("1000", "7"))
    Path("weights.pt").write_text("precious")
    job = script(f"""
        import contextlib, os, tempfile, oomless
        profile = oomless.Profile({json.dumps(SAVED)!r})
        for name in ("new.json", "old.json", "weights.pt"):
            profile.save(name)
        with tempfile.TemporaryDirectory() as folder:
            profile.save(f"{{folder}}/passing.json")
            print(folder)
        with contextlib.suppress(PermissionError), open("other.json", "w") as file:
            file.write(open("old.json").read())
    """)
    prefix = () if has_layer else (sys.executable, "-c", FORBID, UNSHARE)
    rehearsal = fit(sys.executable, job, prefix=prefix)
    assert rehearsal.last("rehearsal")["isolation"]["writes_denied"] != has_layer
    for name in ("new.json", "old.json"):
        assert oomless.Profile.load(name).peak(1, text=1) == 1004
    assert Path("weights.pt").read_text() == "precious"
    assert any(
        "weights.pt" in note and "not a profile" in note
        for note in rehearsal.report["fit"]["sandbox"]
    )
    assert not Path("other.json").exists() and not Path(rehearsal.process.stdout.strip()).exists()


def test_a_saved_profile_answers_and_refuses_what_it_does_not_cover():
    Path("profile.json").write_text(json.dumps(SAVED, indent=1), "utf-8-sig", newline="\r\n")
    profile = oomless.Profile.load("profile.json")
    assert profile.peak(batch=3, text=10) == 1120
    assert [profile.max_batch(size, text=10) for size in (1039, 1040, "1MiB")] == [0, 1, 26_189]
    assert pickle.loads(pickle.dumps(profile)) == profile
    with pytest.raises(ValueError, match="text=101 is outside the profile"):
        profile.peak(1, text=101)
    with pytest.raises(TypeError, match="text="):
        profile.peak(1, audio=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a profile"),
        ('{"dims": []}', "not a profile"),
        ('{"oomless_profile": 2}', "version 2"),
        (json.dumps(SAVED).replace("[4, 5]", "[-4, 5]"), "negative"),
        (json.dumps(SAVED).replace("[1, 2]", "[1, 5]"), "later one"),
    ],
)
def test_a_file_that_is_no_profile_is_named_with_its_fault(text, words):
    Path("wrong.json").write_text(text)
    with pytest.raises(ValueError, match=f"wrong.json is .*{words}"):
        oomless.Profile.load("wrong.json")
