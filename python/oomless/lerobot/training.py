"""Puts a `LeRobotLoader` under the DataLoaders of `lerobot-train`.

LeRobot and accelerate still make the sampler, divide it among the ranks and resume it. Only the
DataLoader inside accelerate's wrapper is replaced. All that is private to them is used here alone.
"""

import copy
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, wraps
from importlib import import_module
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from oomless import _native
from oomless.lerobot import values
from oomless.lerobot.launch import decline, say
from oomless.lerobot.loader import LeRobotLoader
from oomless.lerobot.order import Foreseeable, is_lerobots

# Held-out frames are read in order, so a cache of this share does for them.
_EVALUATION_SHARE = 8


class Unserved(Exception):
    """Why LeRobot's own loader has to be used."""


def install(memory: int | None, threads: int | None) -> None:
    program: Any = import_module("lerobot.scripts.lerobot_train")
    accelerator: Any = import_module("accelerate").Accelerator
    make, prepare = program.make_dataloaders, accelerator.prepare_data_loader
    replacements: dict[int, tuple[DataLoader[Any], LeRobotLoader]] = {}

    @wraps(make)
    def make_dataloaders(*arguments: Any, **keywords: Any) -> Any:
        originals = make(*arguments, **keywords)
        try:
            present = [loader for loader in originals if loader is not None]
            loaders = _open_all(present, memory, threads)
        except Exception as error:
            decline(error)
        else:
            replacements.update({id(pair[0]): pair for pair in zip(present, loaders, strict=True)})
        return originals

    @wraps(prepare)
    def prepare_data_loader(self: Any, original: Any, *arguments: Any, **keywords: Any) -> Any:
        prepared = prepare(self, original, *arguments, **keywords)
        _, loader = replacements.pop(id(original), (None, None))
        inner = getattr(prepared, "base_dataloader", None)
        if loader is not None and type(inner) is DataLoader and inner.batch_sampler is not None:
            prepared.base_dataloader = Served(inner, loader)
            if is_lerobots(original.sampler):
                say(_summary(loader))
        elif loader is not None:
            decline("this accelerate wraps its loaders in a way that is not known")
        return prepared

    program.make_dataloaders = make_dataloaders
    accelerator.prepare_data_loader = prepare_data_loader


def _summary(loader: LeRobotLoader) -> str:
    stats = loader.stats()
    return (
        f"loading with {stats['threads']} threads in {_native.format_size(stats['memory'])}, "
        f"which caches {stats['cache_frames'] / loader.num_frames:.0%} of the frames"
    )


def _open_all(
    originals: list[DataLoader[Any]], memory: int | None, threads: int | None
) -> list[LeRobotLoader]:
    """The training loader, and the held-out one if there is one, within one `memory`."""
    training, *others = originals
    held_out = []
    for original in others:
        least = _open(original, None, threads).stats()
        share = (memory or least["memory"]) // _EVALUATION_SHARE
        held_out.append(_open(original, max(least["least_memory"], share), threads))
        memory = memory and max(1, memory - held_out[-1].stats()["memory"])
    return [_open(training, memory, threads), *held_out]


def _open(original: DataLoader[Any], memory: int | None, threads: int | None) -> LeRobotLoader:
    dataset, _ = _unwrapped(original.dataset)
    if isinstance(dataset, torch.utils.data.IterableDataset):
        raise Unserved("the dataset is streamed")
    reader = dataset.reader
    if (type(dataset).__name__, type(reader).__name__) != ("LeRobotDataset", "DatasetReader"):
        raise Unserved(f"the dataset is a {type(dataset).__name__} read by {type(reader).__name__}")
    if not reader._return_uint8:
        raise Unserved("the dataset gives its frames as floats")
    transforms = reader._image_transforms
    if transforms is not None and original.num_workers and not _takes_generator(transforms):
        raise Unserved("some of the image transforms draw from the process's random numbers")
    loader = LeRobotLoader(
        dataset.root,
        original.batch_size or 1,
        sampler=_Flattened(),
        episodes=reader.episodes,
        delta_timestamps=dataset.delta_timestamps,
        memory=memory,
        threads=threads,
        image_transforms=None if original.num_workers else transforms,
        pin_memory=original.pin_memory,
        tolerance_s=dataset.tolerance_s,
        depth_output_unit=reader._depth_output_unit,
    )
    listed = dataset.meta.episodes
    starts, ends = (np.asarray(listed[f"dataset_{end}_index"][:]) for end in ("from", "to"))
    chosen = range(len(starts)) if reader.episodes is None else sorted(set(reader.episodes))
    in_order = np.concatenate([np.arange(starts[index], ends[index]) for index in chosen])
    if not np.array_equal(dataset.hf_dataset.data.column("index").to_numpy(), in_order):
        raise Unserved("the rows of the dataset's tables are not in the order of its episodes")
    return loader


def _unwrapped(dataset: Any) -> tuple[Any, np.ndarray[Any, Any] | None]:
    """The dataset inside any subsets, and the indices in it that they choose."""
    if not isinstance(dataset, Subset):
        return dataset, None
    inner, chosen = _unwrapped(dataset.dataset)
    indices = np.asarray(dataset.indices, np.int64)
    return inner, indices if chosen is None else chosen[indices]


def _takes_generator(transforms: Any) -> bool:
    kinds = {type(part).__name__ for part in getattr(transforms, "modules", list)()}
    return "ImageTransforms" in kinds and "PerSampleTransform" not in kinds


class _Flattened(Foreseeable):
    """The indices in accelerate's batches for this rank. Only the last batch can be short."""

    batches: Any = ()
    chosen: np.ndarray[Any, Any] | None = None

    def __iter__(self) -> Iterator[int]:
        return self._of(self.batches)

    def next_epoch(self) -> Iterator[int]:
        outer = inner = copy.copy(self.batches)
        if hasattr(outer, "batch_sampler"):
            inner = outer.batch_sampler = copy.copy(outer.batch_sampler)
        if not is_lerobots(inner.sampler):
            return iter(())
        inner.sampler = copy.copy(inner.sampler)
        return self._of(outer)

    def _of(self, batches: Any) -> Iterator[int]:
        indices = chain.from_iterable(batches)
        return indices if self.chosen is None else map(self.chosen.__getitem__, indices)


class Served(DataLoader[Any]):
    """Stands where a DataLoader stood, and draws the random numbers that it would have."""

    def __init__(self, original: DataLoader[Any], loader: LeRobotLoader) -> None:
        vars(self).update(vars(original))
        self._loader = loader
        self._generators: list[torch.Generator] = []
        flattened: Any = loader.sampler
        dataset, flattened.chosen = _unwrapped(self.dataset)
        flattened.batches = self.batch_sampler
        self._transforms: Any = dataset.reader._image_transforms if self.num_workers else None
        meta = dataset.meta
        self._cameras = [key for key in meta.camera_keys if key not in meta.depth_keys]

    def __iter__(self) -> Iterator[values.Batch]:  # type: ignore[override]
        if not (self.persistent_workers and self._generators):
            drawn = torch.empty((), dtype=torch.int64).random_(generator=self.generator)
            seeds = range(int(drawn), int(drawn) + self.num_workers)
            self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        batches = iter(self._loader)
        return batches if self._transforms is None else self._transformed(batches)

    def _transformed(self, batches: Iterator[values.Batch]) -> Iterator[values.Batch]:
        """A thread stands in for each worker, with that worker's random numbers and batches."""
        workers = len(self._generators)
        under_way: deque[Future[values.Batch]] = deque()
        with ThreadPoolExecutor(workers, "oomless-transforms") as threads:
            for number, batch in enumerate(batches):
                done = under_way.popleft().result() if len(under_way) == workers else None
                under_way.append(threads.submit(self._transform, batch, number % workers))
                if done is not None:
                    yield done
            while under_way:
                yield under_way.popleft().result()

    def _transform(self, batch: values.Batch, worker: int) -> values.Batch:
        change = partial(self._transforms, generator=self._generators[worker])
        values.transform(batch, self._cameras, change, self._loader.pin_memory)
        return batch
