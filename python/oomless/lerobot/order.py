"""Where an epoch's samples come from: the loader's own shuffle, or the user's sampler."""

import copy
import operator
import time
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler, SequentialSampler

Indices = NDArray[np.int64]

# A slow sampler is read ahead for this long at a time.
_READING_SECONDS = 0.4
_FIXED = (list, tuple, range, np.ndarray, torch.Tensor, SequentialSampler)


@dataclass(frozen=True)
class Share:
    """One rank's part of an order: every `ranks`-th sample, and as many as every other rank's."""

    rank: int
    ranks: int
    drop_last: bool

    def count(self, total: int) -> int:
        return total // self.ranks if self.drop_last else -(-total // self.ranks)

    def of_array(self, order: Indices) -> Indices:
        places = self.rank + self.ranks * np.arange(self.count(len(order)))
        return order.take(places, mode="wrap")

    def of_stream(self, order: Iterator[Any]) -> Iterator[Any]:
        first = part = list(islice(order, self.ranks))
        while len(part) == self.ranks:
            yield part[self.rank]
            part = list(islice(order, self.ranks))
        if part and not self.drop_last:
            yield next(islice(chain(part, cycle(first)), self.rank, None))


class Shuffle:
    """The order of LeRobot's `EpisodeAwareSampler`, which the seed and the epoch decide."""

    def __init__(self, frames: int, seed: int | None, share: Share) -> None:
        self._frames, self._seed, self._share = frames, seed, share

    def __len__(self) -> int:
        return self._share.count(self._frames)

    def read(self, epoch: int, most: int, batch_size: int) -> Iterator[Indices]:
        if self._seed is None:
            order = np.arange(self._frames)
        else:
            (seed,) = np.random.SeedSequence([self._seed, epoch]).generate_state(1, np.uint64)
            generator = torch.Generator().manual_seed(int(seed))
            order = torch.randperm(self._frames, generator=generator, device="cpu").numpy()
        if self._share.ranks > 1:
            order = self._share.of_array(order)
        return (order[start : start + most] for start in range(0, len(order), most))

    foresee = read

    def set_epoch(self, epoch: int) -> None:
        pass

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any], is_midway: bool) -> None:
        pass


def is_lerobots(sampler: object) -> bool:
    kind = type(sampler)
    return kind.__name__ == "EpisodeAwareSampler" and kind.__module__.startswith("lerobot.")


class Sampled:
    """Any iterable of indices. It is read ahead of the batches, and may be endless."""

    def __init__(self, sampler: Any, share: Share) -> None:
        self._sampler, self._share = sampler, share
        self._random_state: torch.Tensor | None = None

    def __len__(self) -> int:
        if not isinstance(self._sampler, Sized):
            raise TypeError(f"the sampler, a {type(self._sampler).__name__}, has no length")
        return self._share.count(len(self._sampler))

    def read(self, epoch: int, most: int, batch_size: int) -> Iterator[Indices]:
        saved, self._random_state = self._random_state, None
        with torch.random.fork_rng(devices=[], enabled=saved is not None):
            if saved is not None:
                torch.set_rng_state(saved)
            stretches = self._stretches(self._sampler, most, batch_size)
            # torch's samplers draw their order when they are first read.
            return chain(list(islice(stretches, 1)), stretches)

    def foresee(self, epoch: int, most: int, batch_size: int) -> Iterator[Indices]:
        """A guess at the next epoch, from a sampler that can be read without changing anything."""
        sampler = self._sampler
        if type(sampler) is DistributedSampler:
            sampler = copy.copy(sampler)
            sampler.set_epoch(sampler.epoch + 1)
        elif is_lerobots(sampler):
            sampler = copy.copy(sampler)
        elif isinstance(sampler, Foreseeable):
            sampler = sampler.next_epoch()
        elif type(sampler) not in _FIXED:
            return iter(())
        return self._stretches(sampler, most, batch_size)

    def _stretches(self, sampler: Any, most: int, batch_size: int) -> Iterator[Indices]:
        order = iter(sampler.cpu().numpy() if isinstance(sampler, torch.Tensor) else sampler)
        if self._share.ranks > 1:
            order = self._share.of_stream(order)
        indices = map(_index, order)
        while True:
            stretch, count = np.empty(most, np.int64), 0
            deadline = time.monotonic() + _READING_SECONDS
            while count < most and (not count or time.monotonic() < deadline):
                batch = list(islice(indices, batch_size))
                stretch[count : count + len(batch)] = batch
                count += len(batch)
                if len(batch) < batch_size:
                    yield from [stretch[:count]] * (count > 0)
                    return
            yield stretch[:count]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)

    def state(self) -> dict[str, Any]:
        """Whatever decides the sampler's next order."""
        sampler, state = self._sampler, dict[str, Any]()
        if hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict"):
            state["own"] = copy.deepcopy(sampler.state_dict())
        elif hasattr(sampler, "set_epoch") and hasattr(sampler, "epoch"):
            state["epoch"] = sampler.epoch
        generator = getattr(sampler, "generator", False)
        if generator is None:
            saved = self._random_state
            state["global"] = _text(torch.get_rng_state() if saved is None else saved)
        elif isinstance(generator, torch.Generator):
            state["generator"] = _text(generator.get_state())
        return state

    def restore(self, state: dict[str, Any], is_midway: bool) -> None:
        if "own" in state:
            self._sampler.load_state_dict(state["own"])
        if "epoch" in state:
            self.set_epoch(state["epoch"])
        if "generator" in state:
            self._sampler.generator.set_state(_tensor(state["generator"]))
        self._random_state = _tensor(state["global"]) if "global" in state and is_midway else None


class Foreseeable:
    """A sampler of ours that can tell its next order without moving on."""

    def next_epoch(self) -> Iterable[int]:
        raise NotImplementedError


def _index(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        kind = type(value).__name__
        raise TypeError(f"the sampler gave a {kind}: it must give one index at a time") from None


def _text(state: torch.Tensor) -> str:
    return state.numpy().tobytes().hex()


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
