"""Each process's memory by step, in the run record."""

import pytest
from helpers import JOBS, fit, run, script

MIB = 1 << 20


def timeline(result, part):
    return [item for event in result.events for item in event.get("timeline", {}).get(part, [])]


@pytest.mark.rehearsal
def test_each_steps_gpu_peak_goes_with_its_own_batch_even_when_batches_are_loaded_ahead():
    result = fit("python", JOBS / "accelerated_lengths.py", options=["--steps", 99])
    assert result.verdict == (0, True)
    pairs = timeline(result, "pairs")
    lengths = [4000 if step == 30 else 100 + step * 37 % 400 for step in range(1, 41)]
    assert [(pair["step"], pair["shapes"][0][1]) for pair in pairs] == [*enumerate(lengths, 1)]
    by_size = sorted(pairs[1:], key=lambda pair: pair["bytes"])
    assert [pair["forward"] for pair in by_size] == sorted(pair["forward"] for pair in by_size)
    assert (by_size[-1]["peak"], by_size[-1]["is_exact"]) == (result.peak, True)
    floors = [point for point in timeline(result, "gpu") if point.get("is_floor")]
    assert [point["step"] for point in floors] == [*range(1, 41)]
    assert all(point["held"] < point["peak"] <= point["capacity"] <= 8 << 30 for point in floors)


def test_a_host_spike_too_short_for_any_sample_is_dated_to_its_step():
    job = script("""
        import torch
        optimizer = torch.optim.SGD([torch.zeros(1)])
        for step in range(1, 5001):
            if step == 3777:
                b"x" * (64 << 20)
            optimizer.step()
    """)
    points = timeline(run("python", job), "host")
    before = max(point["peak"] for point in points if point["step"] < 3777)
    assert max(point["peak"] for point in points if point["step"] == 3777) > before + 55 * MIB
    assert max(point["peak"] for point in points if point["step"] > 3777) < before + 30 * MIB
