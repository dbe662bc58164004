"""The sampler against PyTorch's real allocator, on the null GPU."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers import fit, script

pytestmark = pytest.mark.rehearsal

PRELUDE = f"""
import json, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import oomless, sampling, torch

def trained(parts, optimizer, loss, sampler, lengths):
    torch.cuda.reset_peak_memory_stats()
    seen = []
    for batch in sampler:
        loss(len(batch), **sampling.shape(batch, lengths)).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += batch
    peak = torch.cuda.max_memory_allocated()
    print("@" + json.dumps([seen, len(sampler), peak, sampler.budget]) + "\\n", end="", flush=True)
"""
CARD = 4 << 30


def rehearse(*command, settings="", options=()):
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": settings}
    run = fit(*command, gpu="4GiB", options=["--steps", "9999", *options], env=environment)
    assert run.verdict[1] is True
    lines = run.process.stdout.splitlines()
    return [json.loads(line[1:]) for line in lines if line.startswith("@")]


@pytest.mark.parametrize(
    ("settings", "line", "least"),
    [
        ("", "", 0.5),
        ("", "torch.cuda.memory._set_allocator_settings('expandable_segments:True')", 0.9),
        ("expandable_segments:True,roundup_power2_divisions:2", "", 0.6),
    ],
)
def test_a_budget_of_the_whole_card_never_runs_out(settings, line, least):
    source = f"""{PRELUDE}
{line}
for joint, words, count in (False, 50_000, 4000), (True, 1024, 2000):
    lengths, model = sampling.speech(count), sampling.model("cuda", 512, words, joint)
    lengths["text"].clip(max=130, out=lengths["text"])
    profile = oomless.profile(*model, sampling.DIMS, progress=False)
    trained(*model, oomless.BudgetSampler(lengths, profile, None if joint else "4GiB"), lengths)
"""
    results = rehearse(sys.executable, script(source), settings=settings)
    for (seen, _, peak, budget), count in zip(results, (4000, 2000), strict=True):
        assert sorted(seen) == list(range(count))
        assert 0.8 * CARD < budget < CARD and peak > least * budget


def test_ranks_with_other_profiles_and_free_memory_still_share_one_packing():
    source = f"""{PRELUDE}
import os, pytest
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
torch.distributed.init_process_group("nccl")
if rank:
    torch.cuda.set_per_process_memory_fraction(0.5)
    held = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
lengths, model = sampling.speech(2000), sampling.model("cuda", 512, 10_000)
profile = oomless.profile(*model, sampling.DIMS, progress=False)
with pytest.raises(ValueError, match="rank 1's sampler differs from rank 0's in seed"):
    oomless.BudgetSampler(lengths, profile, seed=rank)
trained(*model, oomless.BudgetSampler(lengths, profile), lengths)
"""
    command = "torchrun", "--nproc-per-node", 2, script(source)
    first, second = rehearse(*command, options=["--gpus", "2"])
    assert sorted(first[0] + second[0]) == list(range(2000))
    assert first[1] == second[1] and first[3] == second[3] == CARD // 2
