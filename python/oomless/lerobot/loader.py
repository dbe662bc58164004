"""`LeRobotLoader`: its arguments, its epochs and its state."""

import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal, SupportsFloat, SupportsIndex

import torch
import torch.distributed

from oomless import _ffmpeg, _native
from oomless.lerobot import values
from oomless.lerobot.batches import Batches, Progress
from oomless.lerobot.order import Sampled, Share, Shuffle, is_lerobots
from oomless.video import sides

_STATE_VERSION = 1
_LARGEST_BATCH = 1 << 20
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    """What the engine is opened with."""

    root: str
    revision: str | None
    episodes: list[int] | None
    exclude: list[str]
    batch_size: int
    windows: dict[str, list[float]]
    tolerance: float
    resize: tuple[int, int] | None
    memory: int | None
    threads: int | None
    is_pinned: bool


class LeRobotLoader:
    """Gives the batches of LeRobot's own loader, from threads and within `memory`.

    Each loop over it is one epoch, and the next loop is the next epoch.

    Args:
        root: A v3.0 or v2.1 dataset's folder, or its name if it is in the hub's cache.
        batch_size: Samples in a batch, on each rank.
        shuffle: Use the order that `lerobot-train` has for this seed. A sampler overrules it.
        seed: With the epoch, it decides that order.
        sampler: Any iterable of indices into the chosen episodes' frames. It is read ahead.
        episodes: The episodes to use. By default all.
        delta_timestamps: For each feature that has a window, its offsets in seconds.
        resize: A height and a width, or one number for both. Antialiased bilinear.
        memory: All that the loader may hold, such as "2GiB". By default an eighth of what is free,
            divided among this machine's ranks.
        threads: By default this rank's share of the CPUs, up to 16.
        image_transforms: Called with each sample's frames from each camera, on the caller's thread.
        pin_memory: Decode straight into pinned memory.
        drop_last: Leave out a last batch that is short.
        rank: With `world_size`, the part of the order to serve. By default torch.distributed's,
            except with a sampler, which is taken to be this rank's own unless it is LeRobot's.
        world_size: See `rank`.
        tolerance_s: How far a frame's time may be from its row's.
        exclude: Features to leave out of the batches.
        revision: Which of the hub's cached revisions to use.
        depth_output_unit: The unit of depth video.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        batch_size: int = 64,
        shuffle: bool = True,
        seed: int = 0,
        sampler: Iterable[SupportsIndex] | None = None,
        episodes: Iterable[SupportsIndex] | None = None,
        delta_timestamps: Mapping[str, Iterable[SupportsFloat]] | None = None,
        resize: int | Sequence[int] | None = None,
        memory: str | float | None = None,
        threads: int | None = None,
        *,
        image_transforms: values.Transform | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        tolerance_s: float = 1e-4,
        exclude: Iterable[str] = (),
        revision: str | None = None,
        depth_output_unit: Literal["m", "mm"] = "mm",
    ) -> None:
        if not tolerance_s >= 0:
            raise ValueError(f"tolerance_s is {tolerance_s!r}: give 0 or more seconds")
        if depth_output_unit not in ("m", "mm"):
            raise ValueError(f"depth_output_unit is {depth_output_unit!r}: give 'm' or 'mm'")
        if image_transforms is not None and not callable(image_transforms):
            raise TypeError(f"image_transforms is {image_transforms!r}: give a function")
        if pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory has no effect, because there is no GPU", stacklevel=2)
            pin_memory = False
        self.batch_size = _whole("batch_size", batch_size, 1, _LARGEST_BATCH)
        self.sampler, self.drop_last, self.pin_memory = sampler, drop_last, pin_memory
        self.image_transforms = image_transforms
        self._depth_unit = depth_output_unit
        self._settings = Settings(
            root=os.path.expanduser(os.fsdecode(root)),
            revision=revision,
            episodes=None if episodes is None else [*map(operator.index, episodes)],
            exclude=[exclude] if isinstance(exclude, str) else [*exclude],
            batch_size=self.batch_size,
            windows={key: [*map(float, times)] for key, times in (delta_timestamps or {}).items()},
            tolerance=tolerance_s,
            resize=None if resize is None else sides(resize),
            memory=None if memory is None else _native.parse_size(memory),
            threads=None if threads is None else _whole("threads", threads, 1, _MOST_THREADS),
            is_pinned=bool(pin_memory),
        )
        share = _share(rank, world_size, drop_last, sampler is None or is_lerobots(sampler))
        own_seed = _whole("seed", seed, 0) if shuffle and sampler is None else None
        self._opened: tuple[int, _native.Engine] | None = None
        self._is_closed = False
        engine = self._engine()
        self.root, self.num_frames = engine.root, engine.frames
        self._settings = replace(self._settings, root=os.fspath(self.root))
        self._order = (
            Shuffle(self.num_frames, own_seed, share)
            if sampler is None
            else Sampled(sampler, share)
        )
        self._identity = {
            "frames": self.num_frames,
            "seed": own_seed,
            "world_size": share.ranks,
            "has_sampler": sampler is not None,
        }
        # Where the next loop starts, and the latest loop if it is part of the way through.
        self._next = Progress()
        self._current: Progress | None = None
        # A job that saved at an epoch's last batch resumes with that epoch, which must be empty.
        self._ended_on_loading: int | None = None
        self._has_nothing_left = False

    def __len__(self) -> int:
        """The batches in one of this rank's epochs."""
        whole, rest = divmod(len(self._order), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[values.Batch]:
        self._engine()
        start = self._next
        if self._has_nothing_left:
            self._has_nothing_left = start.is_ending = False
            return iter(())
        self._ended_on_loading = None
        progress = Progress(start.epoch, sampler=self._order.state())
        self._next, self._current = Progress(start.epoch + 1), progress
        return Batches(self, progress, start)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop this epoch. A loaded state's own epoch still resumes where it was."""
        epoch = _whole("epoch", epoch, 0)
        self._current = None
        self._has_nothing_left = epoch == self._ended_on_loading
        if self._has_nothing_left:
            return
        if epoch != self._next.epoch:
            self._next = Progress(epoch)
        self._order.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed over. It is plain data."""
        progress = self._current or replace(self._next, sampler=self._order.state())
        return {"version": _STATE_VERSION, **self._identity, **asdict(progress)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from that place."""
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"the state is of version {state.get('version')!r}, and this LeRobotLoader reads "
                f"version {_STATE_VERSION}: give what state_dict() gave, or upgrade oomless"
            )
        for name, value in self._identity.items():
            if state.get(name) != value:
                raise ValueError(
                    f"the state was saved with {name}={state.get(name)!r}, and this loader has "
                    f"{value!r}: make it alike, or start afresh with set_epoch({state['epoch']})"
                )
        epoch, samples = (_whole(name, state[name], 0) for name in ("epoch", "samples"))
        self._order.restore(state["sampler"], is_midway=samples > 0)
        self._next = Progress(epoch, samples, state["checksum"], is_ending=state["is_ending"])
        self._current, self._has_nothing_left = None, False
        self._ended_on_loading = epoch - 1 if state["is_ending"] else None

    def stats(self) -> dict[str, int]:
        """How `memory` was divided, and how many groups of frames have been decoded so far."""
        return self._engine().stats()

    def close(self) -> None:
        """Ends the threads and frees the cache. Batches that were handed over stay as they are."""
        self._opened, self._is_closed = None, True

    def __enter__(self) -> "LeRobotLoader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def _engine(self) -> _native.Engine:
        if self._is_closed:
            raise ValueError("the loader has been closed")
        opened = self._opened
        # Threads do not survive a fork.
        if opened is None or opened[0] != os.getpid():
            _ffmpeg.load()
            engine = _native.Engine(self._settings, partial(values.depths, self._depth_unit))
            opened = self._opened = os.getpid(), engine
        return opened[1]


def _whole(name: str, value: SupportsIndex, least: int, most: int | None = None) -> int:
    number = operator.index(value) if isinstance(value, SupportsIndex) else None
    if number is None or number < least or (most is not None and number > most):
        limits = f"{least} or more" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {value!r}: give a whole number, {limits}")
    return number


def _share(rank: int | None, ranks: int | None, drop_last: bool, divides: bool) -> Share:
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if ranks is None and rank is None and not (divides and in_group):
        return Share(0, 1, drop_last)
    if in_group and ranks != 1:
        rank = torch.distributed.get_rank() if rank is None else rank
        ranks = torch.distributed.get_world_size() if ranks is None else ranks
    if ranks is None or (rank is None and ranks != 1):
        raise ValueError("give both rank and world_size, or start torch.distributed first")
    ranks = _whole("world_size", ranks, 1)
    return Share(_whole("rank", rank or 0, 0, ranks - 1), ranks, drop_last)
