"""`oomless.profile`: runs and traces steps. crates/plan/src/profile chooses and fits them."""

import contextlib
import functools
import operator
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from oomless._native import Profile, Profiler

from . import ranks
from .step import MisuseError, Step
from .tracing import Tracer, TracingError

# What a model may raise at a length that it does not take.
REFUSALS = (AssertionError, IndexError, RuntimeError, ValueError)
MOST_LENGTH = (1 << 32) - 1
MOST_CAUSES = 8
CPU_OUT_OF_MEMORY = "can't allocate memory"


def profile(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    loss: Callable[..., Any],
    dims: Mapping[str, int | range],
    *,
    accumulate: bool = False,
    progress: bool = True,
) -> Profile:
    """Learns a training step's peak memory as a function of its batch size and padded lengths.

    `loss(batch, *lengths)` builds a dummy batch of that shape and returns the loss. `dims` gives
    each dimension's largest length, or a `range` of the lengths that the model takes. With
    `accumulate`, gradients stay in memory through the next batch. The model, the optimizer and
    random state are left as they were.
    """
    if not isinstance(dims, Mapping):
        raise TypeError('dims must give each largest length by name, such as {"text": 512}')
    lengths = [_lengths(name, given) for name, given in dims.items()]
    step = Step(model, optimizer, loss, [name for name, *_ in lengths], accumulate)
    profiler, tracer = Profiler(lengths, step.gpu()), Tracer(step.device)
    display = _Display(progress)
    with contextlib.ExitStack() as undo:
        # Under `oomless run` and `oomless fit`, these steps are not the job's.
        for aside in getattr(sys, "oomless_asides", ()):
            undo.enter_context(aside())
        undo.callback(display.clear)
        step.prepare(undo)
        try:
            (_together if step.has_collectives else _alone)(step, profiler, tracer, display)
        except BaseException as error:
            _let_go(error)
            raise
    finish = functools.partial(profiler.finish, step.made_for(), accumulate)
    made, notes = ranks.on_first_rank(finish) if step.has_collectives else finish()
    display.say(f"profiled {made.made_for['model']} in {profiler.progress()[0]} steps")
    for note in notes:
        display.say(note)
    return made


def _lengths(name: str, given: Any) -> tuple[str, int, int, int]:
    try:
        lengths = given if isinstance(given, range) else range(1, operator.index(given) + 1)
    except TypeError:
        raise TypeError(
            f"dims[{name!r}] must be a whole number or a range, not {given!r}"
        ) from None
    if not (lengths and lengths.start >= 0 and lengths.step > 0 and 0 < lengths[-1] <= MOST_LENGTH):
        raise ValueError(f"dims[{name!r}] is {given!r}. Give the largest length, such as 512")
    return name, max(lengths.start, 1), lengths[-1], lengths.step


class _Display:
    """One line that is rewritten on a terminal, and a line for each step elsewhere."""

    def __init__(self, is_wanted: bool) -> None:
        self._stream = sys.stderr if is_wanted and ranks.is_first() else None
        self._rewrites = self._stream is not None and self._stream.isatty()

    def say(self, text: str, *, passing: bool = False) -> None:
        if self._stream is not None:
            self.clear()
            end = "" if passing and self._rewrites else "\n"
            print(f"oomless: {text}", end=end, file=self._stream, flush=True)

    def step(self, profiler: Profiler, words: str) -> None:
        done, expected = profiler.progress()
        self.say(f"profiling, step {done + 1} of {expected}: {words}", passing=True)

    def clear(self) -> None:
        if self._rewrites:
            print("\r\x1b[K", end="", file=self._stream, flush=True)


def _alone(step: Step, profiler: Profiler, tracer: Tracer, display: _Display) -> None:
    """Runs the steps that the profiler asks for, and goes on from those that fail if it can."""

    def attempt(batch: int, lengths: list[int]) -> Exception | None:
        try:
            _run(step, profiler, tracer, batch, lengths, step.floor())
        except (MisuseError, TracingError):
            raise
        except REFUSALS as error:
            _let_go(error)
            step.recover()
            return error
        return None

    while shape := profiler.shape():
        batch, lengths, words = shape
        display.step(profiler, words)
        if (error := attempt(batch, lengths)) is None:
            continue
        is_memory = isinstance(error, torch.OutOfMemoryError) or CPU_OUT_OF_MEMORY in str(error)
        # An error that does not come again has nothing to do with the shape.
        if not is_memory and attempt(batch, lengths) is None:
            raise error
        if not profiler.failed(is_memory):
            hint = "" if is_memory else ". If the model takes only some lengths, give dims a range"
            display.say(f"gave up profiling at {words}{hint}")
            raise error
        # Even cleared frames hold tensors, through closures. They would count in the next floor.
        del error
        step.release()


def _together(step: Step, profiler: Profiler, tracer: Tracer, display: _Display) -> None:
    """The first rank chooses and traces. A step that fails is the end, since others are in it."""
    is_warm = False
    while shape := ranks.of_first_rank(profiler.shape()):
        batch, lengths, words = shape
        display.step(profiler, words)
        floor = ranks.most(step.floor())
        if ranks.is_first():
            _run(step, profiler, tracer, batch, lengths, floor)
        else:
            (step.run if is_warm else step.warm_up)(batch, lengths)
        is_warm = True


def _run(
    step: Step, profiler: Profiler, tracer: Tracer, batch: int, lengths: list[int], floor: int
) -> None:
    if profiler.is_warm():
        profiler.ran(floor, tracer.trace(functools.partial(step.run, batch, lengths)))
    else:
        step.warm_up(batch, lengths)
        profiler.allow_for(step.remade())
        profiler.ran(floor, [])


def _let_go(error: BaseException | None) -> None:
    """Its frames hold the step's tensors, and so may those of the errors that led to it."""
    for _ in range(MOST_CAUSES):
        if error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__ or error.__context__
