"""Frames of a video file, by index or by time."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from oomless import _ffmpeg, _native

_LARGEST_SIDE = 16384


def read_frames(
    path: str | os.PathLike[str],
    indices: Iterable[SupportsIndex] | None = None,
    *,
    timestamps: Iterable[SupportsFloat] | None = None,
    nearest: bool = False,
    resize: int | Sequence[int] | None = None,
    threads: int | None = None,
) -> torch.Tensor:
    """Decodes frames of a local video, as a uint8 tensor of N x 3 x height x width.

    Args:
        path: The video file.
        indices: Frame numbers, in any order. A negative one counts from the end.
        timestamps: Seconds, in place of `indices`. Each gives the frame on screen at that time.
        nearest: Give the frame that starts nearest to each timestamp instead.
        resize: A height and a width, or one number for both. Antialiased bilinear.
        threads: The most threads to decode on. By default this rank's share of the CPUs, up to 8,
            and 1 in a DataLoader worker.

    Raises:
        OSError: The file cannot be opened or read.
        IndexError: An index or a timestamp is outside the video.
        ValueError: The file is truncated, corrupt or not a video.
    """
    return torch.from_numpy(read_array(path, indices, timestamps, nearest, resize, threads))


def read_array(
    path: str | os.PathLike[str],
    indices: Iterable[SupportsIndex] | None = None,
    timestamps: Iterable[SupportsFloat] | None = None,
    nearest: bool = False,
    resize: int | Sequence[int] | None = None,
    threads: int | None = None,
    channels_last: bool = False,
) -> NDArray[np.uint8]:
    """`read_frames` as a NumPy array, which may be N x height x width x 3."""
    if threads is not None and threads < 1:
        raise ValueError(f"threads is {threads}: give 1 or more")
    if threads is None and get_worker_info() is not None:
        threads = 1
    _ffmpeg.load()
    return _native.read_frames(
        os.fsdecode(path),
        _listed("indices", indices),
        _listed("timestamps", timestamps),
        nearest,
        None if resize is None else sides(resize),
        threads,
        channels_last,
    )


def _listed(name: str, values: Any) -> list[Any] | None:
    if values is None:
        return None
    plain = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(plain, str | bytes) or not isinstance(plain, Iterable):
        raise TypeError(f"{name} is {values!r}: give a list of numbers")
    listed = list(plain)
    if listed and isinstance(listed[0], bool):
        raise TypeError(f"{name} holds booleans: give numbers, not a mask")
    return listed


def sides(resize: int | Sequence[int]) -> tuple[int, int]:
    given = resize if isinstance(resize, Iterable) else (resize, resize)
    sides = [operator.index(side) for side in given]
    if len(sides) != 2 or not all(1 <= side <= _LARGEST_SIDE for side in sides):
        raise ValueError(f"resize is {resize!r}: give (height, width), from 1 to {_LARGEST_SIDE}")
    return sides[0], sides[1]
