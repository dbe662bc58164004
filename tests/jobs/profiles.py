"""Checks of `oomless.profile` on one device. Prints each one's error, or null, as JSON."""

import contextlib
import copy
import gc
import io
import json
import random
import sys
import traceback
from itertools import accumulate

import numpy
import oomless
import pytest
import torch
from oomless.profiling import state as keeping
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = sys.argv[1]
ON_GPU = DEVICE == "cuda"
# On a GPU, tensors must be large enough to get whole blocks.
WIDTH, MOST = (512, 400) if ON_GPU else (16, 24)
MEDIAN = 0.005


def zeros(*shape):
    return torch.zeros(shape, device=DEVICE)


def trainee(model, kind=torch.optim.AdamW, **options):
    model.to(DEVICE)
    return model, kind(model.parameters(), **options)


def mlp():
    model, optimizer = trainee(
        nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    )
    return model, optimizer, lambda batch, text: model(zeros(batch, text, WIDTH)).square().mean()


def measured(model, optimizer, loss, *shape, keeps=False):
    def step():
        loss(*shape).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=not keeps)

    if not optimizer.state:
        step()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    state = [part for each in optimizer.state.values() for part in each.values()]
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    held = sum(each.nbytes for each in [*model.parameters(), *model.buffers(), *state, *gradients])
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        step()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return held + max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def errors_of(profile, peak, batch, **lengths):
    """The error at the step just measured, and the same with whole blocks left out on both sides.

    The allowance for them is tens of MiB, which would hide a poor fit in models this small.
    """
    error = profile.peak(batch, **lengths) / peak - 1
    if not ON_GPU or profile.made_for["expandable_segments"]:
        return error, error
    saved = json.loads(*profile.__getnewargs__())
    for moment in saved["formula"]["moments"]:
        del moment["blocks"]
    figures = torch.cuda.memory_stats()
    asked = figures["requested_bytes.all.peak"] - figures["requested_bytes.all.current"]
    bare = oomless.Profile(json.dumps(saved)).peak(batch, **lengths)
    return error, bare / (torch.cuda.memory_allocated() + asked) - 1


def compare(model, optimizer, loss, dims, *, multiple=1, accumulate=False):
    """Returns the number of steps that the profile took."""
    calls = []

    def counted(*shape):
        calls.append(shape)
        return loss(*shape)

    profile = oomless.profile(
        model, optimizer, counted, dims, accumulate=accumulate, progress=False
    )
    chance, errors = random.Random(0), []
    for number in range(9):
        batch = chance.randint(2, MOST) if number else 1
        lengths = {name: chance.randrange(16, most + 1, multiple) for name, most in dims.items()}
        lengths = dims if number == 1 else lengths
        if "total" in dims:
            parts = lengths["audio"], lengths["text"]
            lengths["total"] = min(dims["total"], chance.randint(max(parts), sum(parts)))
        peak = measured(model, optimizer, loss, batch, *lengths.values(), keeps=accumulate)
        errors.append(errors_of(profile, peak, batch, **lengths))
    whole, bare = map(sorted, zip(*errors, strict=True))
    assert whole[0] >= 0 and bare[4] <= MEDIAN, errors
    return len(calls)


def attention():
    layer = nn.TransformerDecoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)
    model, optimizer = trainee(layer)

    def loss(batch, audio, text):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            inputs = zeros(batch, text, WIDTH), zeros(batch, audio, WIDTH)
            return checkpoint(model, *inputs, use_reentrant=False).float().square().mean()

    assert compare(model, optimizer, loss, {"audio": 300, "text": 150}) <= 20


def strides():
    layers = [nn.Conv2d(WIDTH // 4, WIDTH // 4, 3, stride=2, padding=at % 2) for at in range(3)]
    model, optimizer = trainee(nn.Sequential(*(x for each in layers for x in (each, nn.GELU()))))

    def loss(batch, height, width):
        return model(zeros(batch, WIDTH // 4, height, width)).sum()

    assert compare(model, optimizer, loss, {"height": 130, "width": 170}) <= 20


def a_total():
    model, optimizer, part = mlp()

    def loss(batch, audio, text, total):
        assert max(audio, text) <= total <= audio + text
        return part(batch, audio) + part(batch, text) + part(batch, 3 * total)

    assert compare(model, optimizer, loss, {"audio": 200, "text": 100, "total": 260}) <= 32


def a_loop():
    model, optimizer = trainee(nn.GRUCell(WIDTH, WIDTH))

    def loss(batch, frames):
        state, outputs = zeros(batch, WIDTH), []
        for _ in range(frames):
            outputs.append(state := model(state.tanh(), state))
        return torch.stack(outputs).square().mean()

    compare(model, optimizer, loss, {"frames": 24 if ON_GPU else 40})


def accumulation():
    model, optimizer = trainee(nn.Linear(WIDTH, 64 * WIDTH), torch.optim.SGD, momentum=0.9)

    def loss(batch, text):
        return model(zeros(batch, text // 16, WIDTH)).exp().mean()

    compare(model, optimizer, loss, {"text": 200}, accumulate=True)


def only_multiples():
    model, optimizer, part = mlp()

    def loss(batch, text):
        zeros(text).view(-1, 16)
        return part(batch, text)

    compare(model, optimizer, loss, {"text": 256}, multiple=16)
    profile = oomless.profile(model, optimizer, loss, {"text": range(32, 257, 16)}, progress=False)
    assert profile.peak(99, text=112) < profile.peak(99, text=113) == profile.peak(99, text=128)


def skipped_layers():
    model, optimizer, part = mlp()
    model.layerdrop = 0.5

    def loss(batch, text):
        return sum(
            part(batch, text) for at in range(4) if not at or random.random() >= model.layerdrop
        )

    profile = oomless.profile(model, optimizer, loss, {"text": 100}, progress=False)
    assert model.layerdrop == 0.5
    model.layerdrop = 0.0
    assert profile.peak(20, text=90) >= measured(model, optimizer, loss, 20, 90)


def everything_about(model, optimizer, scheduler):
    state = {
        "model": model.state_dict(),
        "gradients": [weight.grad for weight in model.parameters()],
        "optimizer": optimizer.state_dict(),
        "called": getattr(optimizer, "_opt_called", None),
        "scheduler": scheduler.state_dict(),
        "modes": [module.training for module in model.modules()],
        "random": [torch.get_rng_state(), random.getstate(), numpy.random.get_state()[1].tolist()],
    }
    return repr(copy.deepcopy(state)), [id(weight.grad) for weight in model.parameters()]


def left_as_found():
    class Own(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data = weight.data + 1

    torch.set_printoptions(precision=9, threshold=10**6)
    # With no room for copies, the weights are shielded.
    ways = [(1 << 28, 0, None), (1 << 28, 2, KeyboardInterrupt), (0, 2, None), (0, 0, RuntimeError)]
    for kind, (room, steps, error) in [(Own, ways[3]), *((torch.optim.AdamW, way) for way in ways)]:
        keeping.MOST_COPIED_BYTES = room
        layers = nn.Embedding(8, 8, max_norm=0.5), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4)
        model, optimizer = trainee(nn.Sequential(*layers), kind, lr=1e6)
        scheduler, calls = torch.optim.lr_scheduler.StepLR(optimizer, 1), []

        def loss(batch, text, model=model, calls=calls, error=error):
            calls.append(random.random() + numpy.random.rand())
            result = model(torch.randint(8, [batch * text])).square().mean()
            if error and len(calls) == 6:
                raise error("stop")
            return result

        for _ in range(steps):
            loss(2, 4).backward()
            optimizer.step()
        optimizer.register_step_post_hook(lambda *_: pytest.fail("a hook saw a dummy step"))
        model[1].eval()
        before = everything_about(model, optimizer, scheduler)
        with pytest.raises(error, match="stop") if error else contextlib.nullcontext():
            oomless.profile(model, optimizer, loss, {"text": 64}, progress=False)
        assert everything_about(model, optimizer, scheduler) == before, (kind, room, steps, error)


def mistakes():
    model, optimizer, loss = mlp()
    for dims in (
        {},
        dict.fromkeys("abcd", 9),
        {"text": 0},
        {"batch": 9},
        {"text": range(9, 99, 4)},
    ):
        with pytest.raises(ValueError, match=r"dimension|text"):
            oomless.profile(model, optimizer, loss, dims)
    for wrong, error, words in [
        (lambda batch, text: None, TypeError, "must return the loss"),
        (lambda batch, text: loss(batch, text).detach(), TypeError, "has a graph"),
        (lambda batch, text: loss(2, 8), RuntimeError, "does not grow with the batch"),
        (lambda batch, text: model(zeros(3)), RuntimeError, "shapes|size"),
    ]:
        with pytest.raises(error, match=words):
            oomless.profile(model, optimizer, wrong, {"text": 64}, progress=False)
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="already running"):
        oomless.profile(model, optimizer, loss, {"text": 64})


def no_rule():
    model, optimizer, part = mlp()
    calls = []

    def loss(batch, text):
        calls.append(None)
        return part(batch, text * int(1.3 ** len(calls)))

    with pytest.raises(RuntimeError, match="no profile can be trusted"):
        oomless.profile(model, optimizer, loss, {"text": 40}, progress=False)


def progress():
    model, optimizer, loss = mlp()
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        profile = oomless.profile(model.eval(), optimizer, loss, {"text": 64})
    assert "step 14 of 14: batch=1, text=" in stderr.getvalue()
    assert (profile.made_for["device"], profile.made_for["optimizer"]) == (DEVICE, "AdamW")


def a_small_card():
    model, optimizer, loss = mlp()
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        profile = oomless.profile(model, optimizer, loss, {"text": 8_000_000})
    assert "one example of the largest lengths needs" in stderr.getvalue()
    # Reductions over such long probes take scratch space that follows no exact rule.
    whole, bare = errors_of(profile, measured(model, optimizer, loss, 99, 5000), 99, text=5000)
    assert whole >= 0 and bare <= 0.02, (whole, bare)


def own_history():
    model, optimizer, loss = mlp()
    loss(2, 8).backward()
    gradients, before = (
        [weight.grad for weight in model.parameters()],
        torch.cuda.memory_allocated(),
    )
    torch.cuda.memory._record_memory_history(context=None, max_entries=100_000)
    torch.empty(12_345, dtype=torch.uint8, device=DEVICE)
    oomless.profile(model, optimizer, loss, {"text": 64}, progress=False)
    torch.empty(23_456, dtype=torch.uint8, device=DEVICE)
    sizes = {event["size"] for event in torch.cuda.memory._snapshot()["device_traces"][0]}
    torch.cuda.memory._record_memory_history(None)
    assert {12_345, 23_456} <= sizes
    assert abs(torch.cuda.memory_allocated() - before) < 4 << 20 and not optimizer.state
    assert all(
        w.grad is g and g.untyped_storage().nbytes()
        for w, g in zip(model.parameters(), gradients, strict=True)
    )


if __name__ == "__main__":
    results = {}
    for name in sys.argv[2:]:
        gc.collect()
        try:
            results[name] = globals()[name]()
        except BaseException:
            results[name] = traceback.format_exc()
    print(json.dumps(results))
