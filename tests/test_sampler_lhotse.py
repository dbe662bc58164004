import json
import weakref
from itertools import chain, islice

import pytest
import sampling
import torch
from lhotse import CutSet, MonoCut, SupervisionSegment
from lhotse.dataset import IterableDatasetWrapper
from oomless.integrations.lhotse import BudgetCutSampler
from oomless.sampler import OutlierError
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

LENGTHS = sampling.speech(1200)
EVERY = list(range(1200))
MEASURES = {"audio": lambda cut: cut.duration * 25, "text": lambda c: len(c.supervisions[0].text)}


@pytest.fixture(autouse=True)
def _no_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def cut(index, audio, text):
    said = SupervisionSegment(str(index), "recording", 0.0, audio / 25, text="a" * text)
    return MonoCut(str(index), 0.0, audio / 25, 0, [said])


def cut_set(lazy, more=()):
    columns = (column.tolist() for column in LENGTHS.values())
    cuts = CutSet.from_cuts([*map(cut, EVERY, *columns), *more])
    if lazy:
        cuts.to_file("cuts.jsonl")
    return CutSet.from_jsonl_lazy("cuts.jsonl") if lazy else cuts


def make(cuts, measures=MEASURES, window=400, **options):
    return BudgetCutSampler(cuts, measures, sampling.profile(), "2MiB", window=window, **options)


class Ids:
    def __getitem__(self, cuts):
        return [int(each.id) for each in cuts]


def loader(sampler, kind=DataLoader, **options):
    return kind(Ids(), sampler=sampler, batch_size=None, **options)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("ranks", "window"), [(1, 400), (3, 500), (4, 7)])
def test_ranks_share_every_cut_in_batches_that_fit(lazy, ranks, window):
    cuts = cut_set(lazy)
    samplers = [make(cuts, window=window, rank=rank, world_size=ranks) for rank in range(ranks)]
    shares = [list(loader(sampler)) for sampler in samplers]
    batches = list(chain(*zip(*shares, strict=True)))
    assert sorted(chain(*batches)) == EVERY
    peaks = [sampling.profile().peak(len(b), **sampling.shape(b, LENGTHS)) for b in batches]
    assert max(peaks) <= samplers[0].live_bytes < 1.25 * sum(peaks) / len(peaks)
    assert lazy or len(samplers[0]) == len(shares[0])
    assert list(loader(samplers[0])) != shares[0]
    samplers[0].set_epoch(0)
    assert list(loader(samplers[0])) == shares[0]


def test_an_endless_stream_is_held_a_window_at_a_time_and_starves_no_cut():
    alive = weakref.WeakValueDictionary()
    cuts = cut_set(lazy=True).repeat().map(lambda each: alive.setdefault(each.id, each))
    seen, most = set(), 0
    for batch in islice(make(cuts, window=200), 250):
        seen.update(batch.ids)
        most = max(most, len(alive))
    assert {f"{index}_repeat0" for index in EVERY} < seen
    assert most < 2 * 200


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_it_resumes_exactly_under_workers(lazy, kind):
    cuts = cut_set(lazy)
    loaders = first, second = [loader(make(cuts), kind, num_workers=1) for _ in range(2)]
    saver, taker = loaders if kind is StatefulDataLoader else (first.sampler, second.sampler)
    list(first)
    batches = iter(first)
    list(islice(batches, 30))
    state = saver.state_dict()
    taker.load_state_dict(state if kind is StatefulDataLoader else json.loads(json.dumps(state)))
    assert list(second) == list(batches) != []


def test_another_stream_is_not_resumed():
    cuts = cut_set(lazy=True)
    first, other = make(cuts), make(cuts.filter(lambda each: each.id != "3"))
    next(first)
    other.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="does not begin as it did"):
        list(other)


def test_it_feeds_lhotses_iterable_wrapper():
    wrapper = IterableDatasetWrapper(Ids(), make(cut_set(lazy=True)))
    assert sorted(chain(*DataLoader(wrapper, batch_size=None, num_workers=1))) == EVERY


@pytest.mark.parametrize("lazy", [False, True])
def test_an_outlier_is_named_before_training_or_skipped_and_counted(lazy):
    cuts = cut_set(lazy, [cut(9999, 2000, 5)])
    with pytest.raises(OutlierError, match="'9999': audio=2000"):
        make(cuts)
    with pytest.warns(UserWarning, match="9999") as warnings:
        sampler = make(cuts, outliers="skip", scan=False)
        assert [sorted(chain(*loader(sampler))) for _ in range(2)] == [EVERY, EVERY]
    assert sum("9999" in str(warning.message) for warning in warnings) == 1
    assert (sampler.skipped, sampler.outliers) == (1, ["9999"])


@pytest.mark.parametrize("lazy", [False, True])
def test_a_cut_with_no_length_is_named(lazy):
    cuts = cut_set(lazy, [MonoCut("silent", 0.0, 1.0, 0)])
    with pytest.raises(ValueError, match="cannot measure the cut 'silent'"):
        make(cuts)
    with pytest.raises(ValueError, match="length of example '0' is None"):
        make(cuts, {**MEASURES, "text": lambda each: each.num_frames})
