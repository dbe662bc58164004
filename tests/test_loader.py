"""LeRobotLoader's batches, order and memory. test_lerobot.py compares it with LeRobot itself."""

import gc
import itertools
import json
import os
import pickle
import re
import shutil
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
from helpers import call, fit, script
from oomless import LeRobotLoader
from robot_data import CODECS, FPS, SIDE, STILL, UP, write_dataset
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler
from torchvision.transforms.v2.functional import resize

FRAMES = 50
WINDOWS = {
    UP: [-2 / FPS, 0, 1 / FPS],
    SIDE: [-20 / FPS, 9 / FPS],
    STILL: [0],
    "action": [n / FPS for n in range(-1, 10)],
    "next.done": [0, 1 / FPS],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("v3"), cameras=[*CODECS, STILL])


@pytest.fixture(scope="module")
def old_data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("v2"), "v2.1", cameras=[*CODECS, STILL])


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def order(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def caching(data, frames, **options):
    """A loader whose memory leaves room for this many frames of each camera."""
    low, high = LeRobotLoader(data.root, **options).stats()["least_memory"], 1 << 30
    while high - low > 1024:
        middle = (low + high) // 2
        loader = LeRobotLoader(data.root, memory=middle, **options)
        if loader.stats()["cache_frames"] == frames:
            return loader
        low, high = (middle, high) if loader.stats()["cache_frames"] < frames else (low, middle)
    raise AssertionError(f"no memory holds {frames} frames")


@pytest.mark.parametrize("frames", [0, 3, 25, FRAMES])
@pytest.mark.parametrize("windows", [None, WINDOWS])
def test_batches_are_right_and_in_one_order_whatever_is_cached(data, old_data, frames, windows):
    reference = LeRobotLoader(data.root, exclude=[UP, SIDE, STILL])
    epochs = [order(reference) for _ in range(3)]
    assert sorted(epochs[0]) == list(range(FRAMES)) != epochs[0] != epochs[1] != epochs[2]
    for written, threads in (data, 4), (old_data, 1):
        loader = caching(written, frames, batch_size=8, delta_timestamps=windows, threads=threads)
        for expected in epochs:
            seen = []
            for batch in loader:
                written.check(batch, windows)
                seen += order([batch])
            assert (seen, len(loader)) == (expected, 7)


def test_a_cache_saves_decoding_and_a_full_one_ends_it(data):
    def decodes(frames):
        loader = caching(data, frames, batch_size=2, threads=1, exclude=[SIDE, STILL])
        counts = [order(loader) and loader.stats()["decodes"] for _ in range(9)]
        return (counts[-1] - counts[0]) / (8 * FRAMES)

    assert decodes(0) == pytest.approx(1, abs=0.02)
    assert decodes(FRAMES // 2) < 0.36
    assert decodes(FRAMES) == 0


def test_resized_frames_match_torchvision_from_the_cache_too(data):
    loader = caching(data, 20, batch_size=16, resize=(24, 40))
    first = {}
    for batch in itertools.chain(loader, loader):
        for key, levels in (UP, 1), (SIDE, 1), (STILL, 255):
            expected = resize(data.rows[key][batch["index"]], [24, 40], antialias=True)
            assert (batch[key].float() - expected).abs().max() * levels <= 2
            for index, frame in zip(order([batch]), batch[key], strict=True):
                assert torch.equal(first.setdefault((key, index), frame), frame)


def test_chosen_episodes_need_only_their_own_files(data, old_data):
    for written, gone in (data, 0), (old_data, 1):
        root = shutil.copytree(written.root, written.version)
        for camera in None, UP, SIDE:
            Path(root, written.file(gone, camera).relative_to(written.root)).unlink()
        loader = LeRobotLoader(root, 64, False, episodes=[3, 2], delta_timestamps=WINDOWS)
        (batch,) = loader
        written.check(batch, WINDOWS)
        assert order([batch]) == list(range(21, FRAMES))
        with pytest.raises(FileNotFoundError, match=r"\.parquet is missing.*episodes=\[.*2, 3\]"):
            LeRobotLoader(root)


@pytest.mark.parametrize("cache", ["lerobot/hub", "hub", None])
def test_a_dataset_is_found_by_its_name(data, cache, monkeypatch):
    for name in "HF_HUB_CACHE", "HF_LEROBOT_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", "home")
    with pytest.raises(FileNotFoundError, match="hf download --repo-type dataset lab/arm"):
        LeRobotLoader("lab/arm")
    place = Path("home/lerobot/lab/arm")
    if cache:
        place = Path("home", cache, "datasets--lab--arm/snapshots/abc")
        (place.parents[1] / "refs").mkdir(parents=True)
        (place.parents[1] / "refs/v3.0").write_text("abc")
    shutil.copytree(data.root, place, copy_function=os.symlink)
    loader = LeRobotLoader("lab/arm")
    os.chdir("home")
    data.check(next(iter(loader)))


def test_any_sampler_is_served_in_its_own_order(data):
    picks = [3, 3, 49, 0, 3, 20, 21]
    for sampler in picks, torch.tensor(picks), torch.tensor(picks).numpy(), iter(picks):
        batches = list(LeRobotLoader(data.root, 3, sampler=sampler))
        data.check(batches[0])
        assert order(batches) == picks
    assert order(LeRobotLoader(data.root, 3, sampler=picks, drop_last=True)) == picks[:6]
    assert list(LeRobotLoader(data.root, sampler=[])) == []
    endless = LeRobotLoader(data.root, 5000, sampler=itertools.cycle(picks), exclude=[*WINDOWS])
    assert order(itertools.islice(endless, 42)) == picks * 30_000
    with pytest.raises(IndexError, match="gave 50, and there are 50 frames"):
        order(LeRobotLoader(data.root, sampler=[50]))
    with pytest.raises(TypeError, match="one index at a time"):
        order(LeRobotLoader(data.root, sampler=BatchSampler(picks, 2, False)))


@pytest.mark.parametrize("sampler", [None, range(FRAMES)])
def test_ranks_share_an_epoch_and_take_equally_many_steps(data, sampler):
    whole = order(LeRobotLoader(data.root, sampler=sampler))
    for drop_last, expected in (False, whole + whole[:1]), (True, whole[:48]):
        options = {"sampler": sampler, "world_size": 3, "drop_last": drop_last}
        loaders = [LeRobotLoader(data.root, 4, rank=rank, **options) for rank in range(3)]
        assert [order(loader) for loader in loaders] == [expected[rank::3] for rank in range(3)]
        assert [len(loader) for loader in loaders] == [len(list(loaders[0]))] * 3


def test_the_rank_is_torch_distributeds_unless_the_sampler_has_its_own(data):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    whole = order(LeRobotLoader(data.root))
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        sampler = DistributedSampler(range(FRAMES))
        loader = LeRobotLoader(data.root, sampler=sampler)
        loader.set_epoch(4)
        assert (order(loader), sampler.epoch) == (list(sampler), 4)
        assert order(LeRobotLoader(data.root)) == whole[1::2]
        assert order(LeRobotLoader(data.root, world_size=1)) == whole
    finally:
        torch.distributed.destroy_process_group()


SAMPLERS = {
    "own": lambda: None,
    "distributed": lambda: DistributedSampler(range(FRAMES), 1, 0),
    "seeded": lambda: RandomSampler(range(FRAMES), generator=torch.Generator().manual_seed(1)),
    "unseeded": lambda: RandomSampler(range(FRAMES)),
}


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_job_resumes_exactly_after_any_batch(data, kind, sets_epoch):
    def train(checkpoint=None):
        loader = LeRobotLoader(data.root, 16, sampler=SAMPLERS[kind](), exclude=[SIDE, STILL])
        first = 0
        if checkpoint:
            first, random, state = checkpoint
            torch.set_rng_state(random)
            loader.load_state_dict(json.loads(state))
            assert loader.state_dict() == json.loads(state)
            first = first if sets_epoch else json.loads(state)["epoch"]
        for epoch in range(first, 3):
            if sets_epoch:
                loader.set_epoch(epoch)
            for batch in loader:
                torch.rand(1)
                yield (
                    order([batch]),
                    (epoch, torch.get_rng_state(), json.dumps(loader.state_dict())),
                )

    steps = list(train())
    for done, (_, checkpoint) in enumerate(steps, 1):
        assert [batch for batch, _ in train(checkpoint)] == [batch for batch, _ in steps[done:]]


def test_a_state_that_cannot_be_followed_says_so(data):
    loader = LeRobotLoader(data.root, 8)
    rest = iter(loader)
    next(rest)
    state = loader.state_dict()
    other = LeRobotLoader(data.root, 5)
    other.load_state_dict(state)
    assert order(other) == order(rest)
    with pytest.raises(ValueError, match="saved with seed=0"):
        LeRobotLoader(data.root, seed=1).load_state_dict(state)
    with pytest.raises(ValueError, match="version 2"):
        loader.load_state_dict(state | {"version": 2})
    loader, other = (LeRobotLoader(data.root, 2, sampler=picks) for picks in ([1, 2, 3], [2, 3, 1]))
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="did not repeat the order"):
        iter(other)


def test_buffers_are_reused_but_never_while_a_view_is_kept(data):
    loader = caching(data, 0, batch_size=4)
    assert len({batch[UP].data_ptr() for batch in loader}) == 2
    kept = [(batch["index"][1], batch[UP][1], batch[SIDE].numpy()[1, 0]) for batch in loader]
    order(loader)
    loader.close()
    for index, tensor, array in kept:
        assert torch.equal(tensor, data.rows[UP][index])
        assert (array == data.rows[SIDE][index, 0].numpy()).all()
    with pytest.raises(ValueError, match="closed"):
        iter(loader)


def test_transforms_see_each_sample_and_leave_the_cache_alone(data):
    loader = LeRobotLoader(data.root, 8, image_transforms=lambda frame: frame.mul_(0))
    assert not any(batch[key].any() for batch in loader for key in (UP, SIDE, STILL))
    loader.image_transforms = lambda frame: frame[:, :9].half()
    for batch in loader:
        assert torch.equal(batch[UP], data.rows[UP][batch["index"], :, :9].half())
    widths = itertools.count(1)
    loader.image_transforms = lambda frame: frame[..., : next(widths)]
    with pytest.raises(ValueError, match="must give one shape"):
        order(loader)


def test_abandoned_and_interleaved_loops_each_get_their_own_epoch(data):
    reference = LeRobotLoader(data.root)
    epochs = [order(reference) for _ in range(5)]
    loader = caching(data, 10, batch_size=4, threads=3, delta_timestamps=WINDOWS)
    assert order(itertools.islice(loader, 2)) == epochs[0][:8]
    one, other = zip(*zip(loader, loader, strict=True), strict=True)
    assert [order(one), order(other)] == epochs[1:3]
    results = [[], []]
    racers = [threading.Thread(target=own.extend, args=[iter(loader)]) for own in results]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, racers))
    assert list(map(order, results)) == epochs[3:]
    for batch in *one, *other, *results[0], *results[1]:
        data.check(batch, WINDOWS)
    assert order(pickle.loads(pickle.dumps(loader))) == order(reference)


def test_a_forked_child_goes_on_with_the_loop_and_the_parent_too(data):
    batches = iter(LeRobotLoader(data.root, 4))
    held = next(batches)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    try:
        if child == 0:
            signal.alarm(60)
            # torch's own threads do not survive a fork.
            torch.set_num_threads(1)
        everything = [held, *batches]
        for batch in everything:
            data.check(batch)
        is_right = sorted(order(everything)) == list(range(FRAMES))
        del held, batches, everything, batch
    finally:
        if child == 0:
            os._exit(0 if locals().get("is_right") else 1)
    assert is_right and os.waitpid(child, 0)[1] == 0


def test_ctrl_c_interrupts_a_slow_batch_and_loses_nothing(old_data):
    options = {"sampler": [6, 13] * 3000, "threads": 1, "exclude": [UP, STILL]}
    batches = iter(caching(old_data, 0, batch_size=6000, **options))
    threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        next(batches)
        time.sleep(60)
    assert order(batches) == [6, 13] * 3000


def test_dropping_a_loader_ends_its_threads_and_closes_its_files(data):
    def held():
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        return names.count("oomless-loader\n"), len(os.listdir("/proc/self/fd"))

    gc.collect()
    before = held()
    loader = LeRobotLoader(data.root, 4, threads=3)
    order(loader)
    assert held()[0] == before[0] + 3
    del loader
    assert held() == before


def test_too_little_memory_is_refused_with_the_least_that_would_do(data):
    with pytest.raises(ValueError, match="least that would do") as refusal:
        LeRobotLoader(data.root, memory="1MiB")
    least = int(re.search(r"do is (\d+)MiB", str(refusal.value))[1])
    data.check(next(iter(LeRobotLoader(data.root, memory=f"{least}MiB"))))
    with pytest.raises(ValueError, match="least that would do"):
        LeRobotLoader(data.root, memory=f"{least - 1}MiB")


def test_memory_holds_under_tight_limits_and_defaults_to_a_share_of_them(confine):
    write_dataset("data", "v2.1", lengths=[40] * 4, size=(480, 640), cameras=[SIDE])
    job = """
        import json, os, re, av, oomless
        from oomless import LeRobotLoader
        def status(name):
            return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
        idle = status("VmRSS")
        open("/proc/self/clear_refs", "w").write("5")
        loader = LeRobotLoader("data", 16, memory="120MiB", threads=2)
        for epoch in range(2):
            for batch in loader:
                pass
        peak, cached = status("VmHWM") - idle, loader.stats()["cache_frames"]
        del loader, batch
        defaults = []
        for os.environ["LOCAL_WORLD_SIZE"] in "12":
            defaults.append(LeRobotLoader("data", 1, threads=1).stats()["memory"] >> 20)
        print(json.dumps([peak >> 20, cached, *defaults]))
    """
    limits = confine(memory=2048, pids=16, nofile=32, shm=1)
    process = call(*limits, sys.executable, script(job))
    assert process.returncode == 0, process.stderr
    peak, cached, alone, shared = json.loads(process.stdout)
    assert 60 < peak <= 120 and 0 < cached < 160
    assert 160 < alone < 256 and shared == pytest.approx(alone / 2, abs=2)


@pytest.mark.rehearsal
def test_pinned_batches_reach_the_gpu_and_are_seen_by_the_agent(data):
    job = f"""
        import torch, oomless
        root = {str(data.root)!r}
        plain, pinned = (oomless.LeRobotLoader(root, 8, pin_memory=pin) for pin in (0, 1))
        weight = torch.nn.Parameter(torch.zeros(1, device="cuda"))
        optimizer = torch.optim.SGD([weight])
        for expected, batch in zip(plain, list(pinned), strict=True):
            for key in batch.keys() - {{"task"}}:
                assert batch[key].is_pinned() and torch.equal(batch[key], expected[key]), key
            (batch[{UP!r}].to("cuda", non_blocking=True) * weight).sum().backward()
            optimizer.step()
    """
    run = fit(sys.executable, script(job), options=["--steps", "100"])
    assert (run.verdict, run.report["steps"]) == ((0, True), 7)
    assert "[8,6]" in Path(run.report["record"]).read_text()
