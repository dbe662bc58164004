import copy
import json
import math
import os
import pickle
import sys
from itertools import chain, islice

import numpy as np
import oomless
import pytest
import sampling
import torch
from helpers import call
from oomless.sampler import OutlierError
from sampling import shape, speech
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

LENGTHS = speech(3000)
EVERY = list(range(3000))
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _no_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def make(lengths=LENGTHS, budget="4MiB", **options):
    return oomless.BudgetSampler(lengths, sampling.profile(), budget, **options)


def epochs(count, **options):
    sampler = make(**options)
    return [list(sampler) for _ in range(count)]


def peak(batch, lengths=LENGTHS):
    return sampling.profile().peak(len(batch), **shape(batch, lengths))


def loader(sampler, kind=DataLoader, **options):
    return kind(EVERY, batch_sampler=sampler, collate_fn=list, **options)


def test_every_example_comes_once_in_batches_that_are_full_and_fit():
    sampler = make()
    for batches in (list(sampler) for _ in range(5)):
        assert sorted(chain(*batches)) == EVERY
        assert len(batches) == len(sampler)
        peaks = list(map(peak, batches))
        assert max(peaks) <= sampler.live_bytes < sampler.budget == 4 * MIB
        assert np.mean(peaks) > 0.93 * sampler.live_bytes


def test_outliers_cost_little_and_there_is_little_padding():
    lengths = speech(50_000)
    batches = list(make(lengths, "16MiB"))
    assert len(batches) < 1.03 * len(make(speech(50_000, outliers=0), "16MiB"))
    for column in lengths.values():
        assert column.sum() > 0.85 * sum(len(batch) * column[batch].max() for batch in batches)


@pytest.mark.parametrize("text", ["varies", "is constant"])
def test_batches_differ_from_epoch_to_epoch_and_show_no_trend(text):
    lengths = LENGTHS if text == "varies" else {**LENGTHS, "text": np.full(3000, 9)}
    passes = epochs(20, lengths=lengths)
    first, second = (set(map(frozenset, batches)) for batches in passes[:2])
    assert len(first & second) < 0.1 * len(first)
    longest = [[shape(batch, lengths)["audio"] for batch in batches] for batches in passes]
    assert abs(np.mean([np.corrcoef(range(len(each)), each)[0, 1] for each in longest])) < 0.1
    assert epochs(2, lengths=lengths) == passes[:2] != epochs(2, lengths=lengths, seed=1)


def test_the_number_of_cores_changes_nothing():
    lengths, cores = speech(530_000), os.sched_getaffinity(0)
    batches = list(make(lengths, "1GiB"))
    assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(530_000))
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert list(make(lengths, "1GiB")) == batches
    finally:
        os.sched_setaffinity(0, cores)


def test_lists_arrays_and_tensors_give_the_same_batches():
    expected = list(make())
    for convert in (
        np.ndarray.tolist,
        lambda column: map(float, column),
        lambda column: column.astype(np.uint16),
        lambda column: column.astype(">i8"),
        lambda column: column.astype(object),
        lambda column: column.repeat(2)[::2],
        lambda column: column * 0.01 * 100,
        lambda column: column - 0.5,
        torch.tensor,
        lambda column: torch.tensor(column, dtype=torch.float32, requires_grad=True),
    ):
        assert list(make({name: convert(LENGTHS[name]) for name in ("text", "audio")})) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ([3, None, 3], '"text" length of example 1 is None'),
        ([3, 3, "3"], "\"text\" length of example 2 is '3'"),
        (np.array([3, 3, -1]), "example 2 is -1"),
        (torch.tensor([math.nan, 3, 3]), "example 0 is NaN"),
        ([3, math.inf, 3], "example 1 is inf"),
        (np.ma.array([3, 3, 3], mask=[0, 1, 0]), "example 1 is None"),
        ([3, 3], '"audio" has 3 lengths and "text" has 2'),
        (np.ones((3, 2)), r"shape \(3, 2\)"),
        (3, "one number for each example"),
    ],
)
def test_a_bad_length_is_named(text, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make({"audio": [50, 60, 70], "text": text})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lengths": {"audio": [1], "txt": [1]}}, "the profile needs"),
        ({"lengths": {"audio": [], "text": []}}, "no examples"),
        ({"budget": None}, "no GPU"),
        ({"budget": "lots"}, "not a size"),
        ({"budget": 20, "outliers": "skip"}, "Raise the budget"),
        ({"rank": 2, "world_size": 2}, "world_size is only 2"),
        ({"world_size": 2}, "give the rank too"),
        ({"max_batch_size": 0}, "1 or more"),
        ({"max_batch_size": 1, "rank": 0, "world_size": 7}, "cannot be shared equally"),
        ({"outliers": "drop"}, '"skip"'),
        ({"headroom": 20}, "such as 0.1"),
    ],
)
def test_a_bad_setting_says_what_to_do(options, words):
    with pytest.raises(ValueError, match=words):
        make(**options)


def test_outliers_are_listed_or_skipped_or_sent_alone():
    lengths = {name: column.clip(max=100) for name, column in LENGTHS.items()}
    lengths["audio"][[7, 2000]] = 901, 900
    options = {"lengths": lengths, "budget": sampling.profile().peak(5, audio=100, text=100)}
    with pytest.raises(OutlierError, match=r"7: audio=901 \(the profile ends at 900") as raised:
        make(**options)
    assert raised.value.examples == [7, 2000]
    assert raised.match(r"2000: audio=900, text=\d+ \(needs .* alone")
    with pytest.warns(UserWarning, match="beyond the profile: 2"):
        skipping, alone = (make(**options, outliers=choice) for choice in ("skip", "alone"))
    assert (skipping.skipped, alone.skipped, skipping.outliers) == (2, 0, [7, 2000])
    assert sorted(chain([7, 2000], *skipping)) == sorted(chain(*alone)) == EVERY
    assert {(7,), (2000,)} < set(map(tuple, alone))


def test_the_cap_holds_and_batches_still_have_like_lengths():
    batches = list(make(budget="1GiB", max_batch_size=16))
    assert max(map(len, batches)) == 16 and len(batches) <= 190
    padded = sum(len(batch) * shape(batch, LENGTHS)["audio"] for batch in batches)
    assert LENGTHS["audio"].sum() > 0.85 * padded


def test_expandable_segments_give_larger_batches(monkeypatch):
    default = make().live_bytes
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.setenv(name, "garbage_collection_threshold:0.8, expandable_segments:True")
        assert make().live_bytes > 1.2 * default
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False")
    assert make().live_bytes == default
    assert make(headroom=0.5).live_bytes == 2 * MIB


@pytest.mark.parametrize("ranks", [2, 7, 64])
def test_ranks_share_the_examples_in_steps_of_like_cost(ranks):
    shares = [epochs(2, rank=rank, world_size=ranks)[1] for rank in range(ranks)]
    steps = list(zip(*shares, strict=True))
    assert sorted(chain(*chain(*steps))) == EVERY
    spreads = [max(map(peak, step)) / np.mean(list(map(peak, step))) for step in steps]
    assert max(spreads) < 1.35 and np.median(spreads) < 1.1


def test_ranks_come_from_torchrun_before_the_group_starts(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert list(make()) == list(make(rank=2, world_size=3)) != list(make(rank=0, world_size=3))


LOADERS = [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]


@pytest.mark.parametrize("options", LOADERS)
def test_each_loop_gets_the_next_epoch_even_after_a_break(options):
    expected, sampler = epochs(4), make()
    batches = loader(sampler, **options)
    assert list(batches) == expected[0]
    assert list(islice(batches, 3)) == expected[1][:3]
    assert list(batches) == expected[2]
    sampler.set_epoch(1)
    assert [list(batches), list(batches)] == expected[1:3]


@pytest.mark.parametrize("options", LOADERS)
def test_a_state_resumes_where_the_loop_was_though_workers_draw_ahead(options):
    expected, sampler = epochs(3), make()
    batches = loader(sampler, **options)
    list(batches)
    states = [json.dumps(sampler.state_dict()) for _ in batches]
    for done in (1, 5, len(states) - 1, len(states)):
        resumed = make()
        resumed.load_state_dict(json.loads(states[done - 1]))
        resumed.set_epoch(1)
        assert [list(resumed), list(resumed)] == [expected[1][done:], expected[2]]
    resumed.load_state_dict(sampler.state_dict())
    assert (resumed.epoch, list(resumed)) == (2, expected[2])
    for _ in islice(batches, 4):
        pass
    resumed.load_state_dict(sampler.state_dict())
    assert list(loader(resumed, **options)) == expected[2][4:]


@pytest.mark.parametrize("options", LOADERS)
def test_torchdatas_loader_resumes_exactly(options):
    expected = epochs(3)
    batches = loader(make(), StatefulDataLoader, **options)
    at_first = copy.deepcopy(batches.state_dict())
    assert list(batches) == expected[0]
    between = copy.deepcopy(batches.state_dict())
    during = [copy.deepcopy(batches.state_dict()) for _ in batches]
    for state, rest in [
        (at_first, expected[:2]),
        (between, expected[1:]),
        (during[4], [expected[1][5:], expected[2]]),
        (during[-2], [expected[1][-1:], expected[2]]),
    ]:
        resumed = loader(make(), StatefulDataLoader, **options)
        resumed.load_state_dict(state)
        assert [list(resumed), list(resumed)] == rest


def test_a_state_is_refused_by_another_sampler():
    state = make().state_dict()
    for words, other in {
        "lengths": make({name: column[::-1] for name, column in LENGTHS.items()}),
        r"examples \(3000, not 10\)": make(speech(10)),
        r"seed \(0, not 1\)": make(seed=1),
        "budget": make(budget="5MiB"),
        "world_size": make(rank=0, world_size=2),
        "profile": oomless.BudgetSampler(LENGTHS, sampling.profile(16), "4MiB"),
    }.items():
        with pytest.raises(ValueError, match=words):
            other.load_state_dict(state)
    with pytest.raises(ValueError, match="its version is 99"):
        make().load_state_dict({**state, "version": 99})


def test_a_state_outlives_a_change_of_allocator_if_its_batches_still_fit(monkeypatch):
    default = make()
    rest = iter(default)
    next(rest)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    expandable = make()
    with pytest.raises(ValueError, match="there is room for"):
        default.load_state_dict(expandable.state_dict())
    expandable.load_state_dict(default.state_dict())
    assert list(expandable) == list(rest)


def test_a_sampler_can_be_sent_to_another_process():
    sampler = make()
    list(loader(sampler, num_workers=1))
    assert list(pickle.loads(pickle.dumps(sampler))) == epochs(2)[1]


def test_it_needs_neither_torch_nor_numpy():
    sampling.profile().save("profile.json")
    source = """if True:
        import sys, oomless
        lengths = {"audio": range(900), "text": [5] * 900}
        batches = oomless.BudgetSampler(lengths, oomless.Profile.load("profile.json"), "4MiB")
        print(sum(map(len, batches)), {"torch", "numpy"} & set(sys.modules))
    """
    assert call(sys.executable, "-c", source).stdout == "900 set()\n"
