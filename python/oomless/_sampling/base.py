"""Settings, the budget, outliers and state, for any sampler."""

import operator
import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any, Generic, Literal, TypeVar

from oomless._native import Profile, format_size, live_bytes, parse_size
from oomless._sampling import machine
from oomless._sampling.passes import Cursor, Pass, Position
from oomless._sampling.whole_set import SEEDS, Packing, WholeSet

T = TypeVar("T")
OnOutlier = Literal["error", "skip", "alone"]

# Raise it whenever the same settings come to give other batches.
STATE_VERSION = 1
LISTED_OUTLIERS = 20
MOST_EXAMPLES = (1 << 32) - 1


class OutlierError(ValueError):
    """Some examples cannot fit alone, or lie beyond the profile. `examples` has them all."""

    examples: Sequence[int | str] = ()


def whole(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}: give a whole number") from None
    if least is not None and number < least:
        raise ValueError(f"{name} is {number}: give {least} or more")
    return number


def in_order(lengths: Mapping[str, T] | T, profile: Profile) -> list[T]:
    """A value for each of the profile's dimensions. With only one, it needs no name."""
    if not isinstance(profile, Profile):
        raise TypeError(
            f"profile is a {type(profile).__name__}: give what oomless.profile or "
            "oomless.Profile.load returns"
        )
    dims = list(profile.dims)
    if isinstance(lengths, Mapping) and set(lengths) == set(dims):
        return [lengths[name] for name in dims]
    if isinstance(lengths, Mapping):
        raise ValueError(f"the lengths are {list(lengths)}, but the profile needs {dims}")
    if len(dims) > 1:
        raise TypeError(f"give the lengths as a dict with the keys {dims}")
    return [lengths]


def _predictions(profile: Profile) -> list[int]:
    """Enough to tell two profiles apart."""
    dims = profile.dims
    shapes = list(product(*((largest, largest // 3) for largest in dims.values())))
    return [profile.peak(n, **dict(zip(dims, at, strict=True))) for n in (1, 64) for at in shapes]


class Sampler(ABC, Generic[T]):
    """A subclass calls `_settle` once it has its examples."""

    # None for a stream.
    _whole: WholeSet | None = None
    outliers: Sequence[int | str]
    budget: int
    """The bytes that the allocator may reserve: what was asked for, or what the card has."""
    live_bytes: int
    """The most that a batch's predicted peak may be. The rest of `budget` is for fragmentation."""

    def __init__(
        self,
        profile: Profile,
        budget: str | float | None,
        seed: int,
        rank: int | None,
        world_size: int | None,
        max_batch_size: int | None,
        outliers: OnOutlier,
        headroom: float | None,
    ) -> None:
        if outliers not in ("error", "skip", "alone"):
            raise ValueError(f'outliers is {outliers!r}: give "error", "skip" or "alone"')
        if headroom is not None and not 0 <= headroom < 1:
            raise ValueError(f"headroom is {headroom}: give a share of the budget, such as 0.1")
        self.profile, self.seed = profile, whole("seed", seed)
        self._asked = None if budget is None else parse_size(budget)
        self._cap = None if max_batch_size is None else whole("max_batch_size", max_batch_size, 1)
        self._on_outlier, self._headroom = outliers, headroom and float(headroom)
        self._follows_torch = rank is None and world_size is None
        own_rank, own_size = machine.ranks()
        self.world_size = own_size if world_size is None else whole("world_size", world_size, 1)
        if rank is None and self.world_size not in (1, own_size):
            raise ValueError(f"world_size is {world_size}: give the rank too")
        self.rank = own_rank % self.world_size if rank is None else whole("rank", rank, 0)
        if self.rank >= self.world_size:
            raise ValueError(f"rank is {rank}, but world_size is only {self.world_size}")
        self._cursor = Cursor()

    @property
    def skipped(self) -> int:
        """How many examples are left out."""
        return len(self.outliers) if self._on_outlier == "skip" else 0

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What tells these examples from others."""

    def _shared(self) -> dict[str, Any]:
        """What else the ranks must have in common."""
        return {}

    @abstractmethod
    def _plan(self) -> None:
        """Takes in the profile, the ranks and `live_bytes`."""

    @abstractmethod
    def _batches(self, epoch: int, step: int) -> Iterator[T]: ...

    def _settle(self, together: bool = True) -> None:
        """Ranks never talk while they sample, so here they must come to the same figures."""
        together = together and self._follows_torch and machine.can_gather()
        if together:
            self._agree()
        # NCCL has taken its memory by now.
        card, (settings, rounding) = machine.card(), machine.allocator()
        rooms = [self._asked] if self._asked is not None else []
        if card:
            rooms.append(card.safe if together or self.world_size == 1 else card.expected)
        if not rooms:
            raise ValueError('there is no GPU to take a budget from: give one, such as "20GiB"')

        lengths = self._whole.lengths if self._whole else None

        @cache
        def live(budget: int) -> int:
            if self._headroom is not None:
                return int(budget * (1 - self._headroom))
            return live_bytes(self.profile, int(budget / rounding), settings, lengths)

        budget = min(rooms)
        most = min(card.most, self._asked or card.most) if card else budget
        if budget > most:
            raise ValueError(
                f"rank {self.rank} has only {format_size(most)} of GPU memory, and cannot tell the "
                "others. Give every rank a lower budget, or make the sampler after "
                "init_process_group, without rank and world_size"
            )
        figures = budget, live(budget), max(live(budget), live(most))
        if together:
            figures = tuple(map(min, zip(*machine.gather(figures), strict=True)))
        self.budget, self.live_bytes, self._most_live = figures
        self._plan()

    def _agree(self) -> None:
        """Ranks that each made a profile all take the highest."""
        everyone = machine.gather(
            ({**self._settings(), **self._shared(), "profile": None}, self.profile)
        )
        for rank, (settings, _) in enumerate(everyone):
            if differences := _differences(everyone[0][0], settings):
                raise ValueError(
                    f"rank {rank}'s sampler differs from rank 0's in {differences}. Give every "
                    "rank all the examples, in the same order, and the same settings"
                )
        self.profile = max((profile for _, profile in everyone), key=_predictions)

    def _follow_torch(self) -> None:
        """The sampler may have been made before the ranks were started."""
        if self._follows_torch and machine.can_gather():
            before, (self.rank, self.world_size) = self.world_size, machine.ranks()
            if before != self.world_size:
                self._settle(together=False)

    def _packing(self, seed: int) -> Packing:
        cap = self._cap and min(self._cap, MOST_EXAMPLES)
        return seed % SEEDS, self.world_size, cap, self._on_outlier == "alone"

    def _report(self, examples: Sequence[int | str], faults: Sequence[str]) -> None:
        """Raises or warns of outliers. `faults` describes the first few."""
        if not examples:
            return
        least = self.profile.peak(1, **dict.fromkeys(self.profile.dims, 0))
        room = f"{format_size(self.live_bytes)} of the budget of {format_size(self.budget)}"
        lines = [f"  {name!r}: {fault}" for name, fault in zip(examples, faults, strict=False)]
        lines += [f"  and {len(examples) - len(lines)} more"] * (len(examples) > len(lines))
        summary = (
            f"examples that cannot fit alone, or lie beyond the profile: {len(examples)}. "
            f"Tensors may take {room}, and the rest is for fragmentation."
        )
        advice = {
            "error": 'Shorten or remove them, profile greater lengths, or pass outliers="skip" or '
            'outliers="alone".',
            "skip": "They are skipped.",
            "alone": "Each gets a batch of its own, which may run out of memory.",
        }[self._on_outlier]
        hopeless = least > self.live_bytes
        if hopeless:
            advice = (
                f"The least batch needs {format_size(least)}. Raise the budget, or keep less back: "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True needs the least."
            )
        message = "\n".join([summary, *lines, advice])
        if self._on_outlier != "error" and not (hopeless and self._on_outlier == "skip"):
            warnings.warn(message, stacklevel=5)
            return
        error = OutlierError(message)
        error.examples = examples
        raise error

    def __iter__(self) -> Iterator[T]:
        self._follow_torch()
        return Pass(self._cursor, self._batches)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the one to come."""
        return self._cursor.position.onward().epoch

    def set_epoch(self, epoch: int) -> None:
        """Names the next pass's epoch. Without it, each pass takes the one after the last."""
        self._cursor.set_epoch(whole("epoch", epoch, 0))

    def _settings(self) -> dict[str, Any]:
        return {
            **self._identity(),
            "profile": f"{zlib.crc32(repr(_predictions(self.profile)).encode()):08x}",
            "budget": self._asked,
            "headroom": self._headroom,
            "seed": self.seed,
            "world_size": self.world_size,
            "max_batch_size": self._cap,
            "outliers": self._on_outlier,
        }

    def state_dict(self) -> dict[str, Any]:
        """Where the training loop is, as plain data. It is the same on every rank."""
        self._follow_torch()
        position = self._cursor.position._asdict()
        return {"version": STATE_VERSION, **position, "live": self.live_bytes, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from where `state` was taken."""
        own = self.state_dict()
        if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
            version = state.get("version") if isinstance(state, Mapping) else None
            raise ValueError(
                f"this is no sampler's state of version {STATE_VERSION}: its version is {version}"
            )
        if missing := own.keys() - state.keys():
            raise ValueError(f"this state is not from such a sampler: it lacks {sorted(missing)}")
        start_over = "To start the epoch over instead, call set_epoch and leave the state out"
        if differences := _differences(self._settings(), state):
            raise ValueError(
                f"the saved state differs from this sampler in {differences}, so its batches were "
                f"others. Make the sampler as it was made then. {start_over}"
            )
        epoch, step, live = (whole(name, state[name], 0) for name in ("epoch", "step", "live"))
        if live > self._most_live:
            raise ValueError(
                f"the saved state's batches take up to {format_size(live)}, and there is room for "
                f"{format_size(self.live_bytes)} now. Free the GPU's memory, or set the allocator "
                f"as it was. {start_over}"
            )
        if live != self.live_bytes:
            self.live_bytes = live
            self._plan()
        self._cursor.restore(Position(epoch, step, bool(state["ended"])))


def _differences(expected: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    names = [name for name in expected if found.get(name) != expected[name]]
    return ", ".join(f"{name} ({found.get(name)}, not {expected[name]})" for name in names)
