"""Ordinary training scripts, unmodified, on one null GPU or several."""

import pytest
from helpers import JOBS, WORKLOADS, fit, script

pytestmark = pytest.mark.rehearsal

FITS = 0, True
TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node", 2]
TWO = ["--gpus", 2]
MIB = 1 << 20


def devices(result):
    return sorted(result.report["fit"]["devices"], key=lambda device: device["index"])


@pytest.mark.parametrize(
    ("name", "card", "weights_mib"),
    [
        ("plain", "V100", 135),
        ("hf_trainer", "RTX 4090", 475),
        ("lightning_amp", "H100", 55),
        ("resnet50", "B200", 98),
        ("speech_ctc", "RTX PRO 6000", 90),
    ],
)
def test_a_workload_runs_to_its_end_with_no_shape_guessed(name, card, weights_mib):
    result = fit("python", WORKLOADS / f"{name}.py", gpu=card, options=["--epoch"])
    assert result.verdict == FITS
    assert result.report["steps"] >= 8
    assert devices(result)[0]["split"]["weights_bytes"] / MIB == pytest.approx(weights_mib, abs=1)
    assert not result.assumed("worst case") and not result.assumed("native code")


def test_fsdp_shards_the_state_that_ddp_repeats():
    ddp, fsdp = (
        fit(
            *TORCHRUN,
            WORKLOADS / "qwen3.py",
            "--parallel",
            way,
            "--layers",
            4,
            gpu="H100",
            options=TWO,
        )
        for way in ("ddp", "fsdp2")
    )
    assert ddp.verdict == fsdp.verdict == FITS
    assert len(devices(ddp)) == len(devices(fsdp)) == 2
    whole, shard = (devices(run)[1]["split"]["optimizer_state_bytes"] for run in (ddp, fsdp))
    # The shard is half of the weights, in float32 where DDP has bfloat16.
    assert shard == pytest.approx(whole, rel=0.01)
    assert devices(ddp)[1]["allowance"]["nccl_bytes"] > 0


def test_ranks_exchange_values_and_each_device_has_its_own_peak():
    result = fit(*TORCHRUN, JOBS / "ranks.py", options=TWO)
    assert result.verdict == FITS
    first, second = (device["peak_allocated_bytes"] for device in devices(result))
    assert second > 1.8 * first
    assert not result.assumed("cannot be known")


def test_what_other_ranks_put_on_the_first_card_counts_against_it():
    result = fit(*TORCHRUN, JOBS / "ranks.py", "--stray", gpu="3GiB", options=TWO)
    assert result.verdict == (1, False)
    first, second = devices(result)
    assert first["needs_at_most_bytes"] > 3072 * MIB > second["needs_at_most_bytes"]
    assert first["allowance"]["others_bytes"] > 1024 * MIB


def test_data_parallel_puts_the_most_on_the_first_device():
    job = """
        import torch
        class Model(torch.nn.Linear):
            def forward(self, x, lengths):
                return super().forward(x[:, : lengths.max()]).sum(1)
        model = torch.nn.DataParallel(Model(2048, 2048).cuda())
        optimizer = torch.optim.Adam(model.parameters())
        while True:
            model(torch.zeros(8, 64, 2048).cuda(), torch.arange(8).cuda() + 1).sum().backward()
            optimizer.step()
    """
    result = fit("python", script(job), options=["--gpus", 4])
    assert result.verdict == FITS
    first, *others = (device["peak_allocated_bytes"] for device in devices(result))
    assert len(others) == 3 and first > max(others) and min(others) > 16 * MIB
    assert not result.assumed("cannot be known")


def test_spawned_ranks_are_rehearsed_too():
    job = """
        import torch, torch.distributed as dist
        def train(rank):
            dist.init_process_group("nccl", "tcp://127.0.0.1:29511", rank=rank, world_size=2)
            torch.cuda.set_device(rank)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
            optimizer = torch.optim.SGD(model.parameters(), lr=1)
            while True:
                for batch in torch.utils.data.DataLoader(torch.zeros(6, 8)):
                    model(batch.cuda()).sum().backward()
                    optimizer.step()
                if rank == 0:
                    model.eval()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
    """
    result = fit("python", script(job), options=[*TWO, "--epoch"])
    assert result.verdict == FITS
    assert len(devices(result)) == 2
