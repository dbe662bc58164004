"""Host copies of the small device tensors whose values are known, kept by storage."""

import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .private import base_of, storage_id

# The most elements in a storage that is mirrored. One value repeated is mirrored at any size.
MOST_FLOATS = 4 << 20
MOST_INTEGERS = 8 << 20
# Past this many bytes in all, only tensors up to `ALWAYS_BYTES` are.
MOST_BYTES = 256 << 20
ALWAYS_BYTES = 64 << 10


class Trust(IntEnum):
    GUESSED = 0
    # Known values were put at guessed places, so the places are a guess and their number is not.
    PLACED = 1
    # Right, so long as training has not diverged.
    FINITE = 2
    KNOWN = 3


class Value(NamedTuple):
    # With no dimensions, it stands for every element.
    data: Tensor
    trust: Trust
    # Which elements are unknown after all. Only what is written, or read in part, has any.
    holes: Tensor | None = None


def is_small(tensor: Tensor, count: int | None = None) -> bool:
    most = MOST_FLOATS if tensor.is_floating_point() or tensor.is_complex() else MOST_INTEGERS
    return (tensor.numel() if count is None else count) <= most


def _view(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Mirror:
    __slots__ = ("arriving", "data", "holes", "size", "storage", "trust")

    def __init__(self, storage: "weakref.ref[torch.UntypedStorage]", size: int) -> None:
        self.storage = storage
        self.size = size
        # One value for the whole storage, or all of them in its order.
        self.data: Tensor | None = None
        self.trust = Trust.KNOWN
        # Which elements are unknown, if only some are.
        self.holes: Tensor | None = None
        # Waits for another rank to send the values.
        self.arriving: Callable[[], Value | None] | None = None


class Mirrors:
    def __init__(self) -> None:
        self.by_storage: dict[int, _Mirror] = {}
        # Filled with one value and not yet read. Extensions make their outputs so.
        self._blank: set[int] = set()
        self._bytes = 0

    def read(self, tensor: Tensor) -> Value | None:
        value = self.read_in_part(tensor)
        return value if value is None or value.holes is None else None

    def read_in_part(self, tensor: Tensor) -> Value | None:
        key = storage_id(tensor)
        mirror = self.by_storage.get(key)
        if not tensor.numel():
            return Value(torch.empty(tensor.shape, dtype=tensor.dtype), Trust.KNOWN)
        if mirror is None or _is_turned(tensor):
            return None
        self._blank.discard(key)
        if mirror.arriving is not None:
            arrived, mirror.arriving = mirror.arriving(), None
            if arrived is not None:
                self._set(mirror, arrived.data.reshape(-1))
                mirror.trust = arrived.trust
        data, holes, storage = mirror.data, mirror.holes, mirror.storage()
        # Weights change with training, so nothing that depends on them is known.
        if data is None or storage is None or storage.nbytes() != mirror.size or _is_weight(tensor):
            self._drop(key)
            return None
        if data.dtype != tensor.dtype:
            count = mirror.size // data.itemsize
            if holes is not None or not is_small(data, count) or mirror.size % tensor.itemsize:
                return None
            data = (data if data.dim() else data.repeat(count)).view(tensor.dtype)
        if holes is not None and (holes := _view(holes, tensor)).any():
            return Value(_view(data, tensor), mirror.trust, holes)
        return Value(_view(data, tensor) if data.dim() else data, mirror.trust)

    def write(self, tensor: Tensor, value: Value | None, *, blank: bool = False) -> None:
        """Note what a tensor now holds. `None` means that it is unknown."""
        key = storage_id(tensor)
        mirror = self.by_storage.get(key)
        if (value is None and mirror is None) or not tensor.numel():
            return None
        value = None if _is_turned(tensor) else value
        size = tensor.untyped_storage().nbytes()
        count = size // tensor.itemsize
        is_whole = tensor.numel() >= count and 0 not in tensor.stride()
        is_same = mirror and mirror.size == size and mirror.data is not None
        if is_whole or not (is_same and mirror.data.dtype == tensor.dtype):  # type: ignore[union-attr]
            self._drop(key)
            mirror = None
        if _is_weight(tensor) or (value is None and mirror is None):
            return self._drop(key)
        if value is not None and value.holes is None and is_whole and not value.data.dim():
            mirror = self._add(tensor)
            self._set(mirror, value.data.to(tensor.dtype, copy=True))
            mirror.trust = value.trust
            return self._blank.add(key) if blank else None
        if not is_small(tensor, count) or (size > ALWAYS_BYTES and self._bytes > MOST_BYTES):
            return self._drop(key)
        if mirror is None or mirror.data is None:
            mirror = self._add(tensor)
            mirror.holes = None if is_whole else torch.ones(count, dtype=torch.bool)
            flat = self._set(mirror, torch.empty(count, dtype=tensor.dtype))
        elif not (flat := mirror.data).dim():
            flat = self._set(mirror, flat.expand(count).clone())
        if value is not None:
            _view(flat, tensor).copy_(value.data)
            mirror.trust = min(mirror.trust, value.trust)
        holes = torch.tensor(True) if value is None else value.holes
        if mirror.holes is None and holes is not None:
            mirror.holes = torch.zeros(count, dtype=torch.bool)
        if mirror.holes is not None:
            _view(mirror.holes, tensor).copy_(torch.tensor(False) if holes is None else holes)
        return None

    def expect(self, tensor: Tensor, arriving: Callable[[], Value | None]) -> None:
        """The values are waited for only if they are read."""
        self.forget(tensor)
        if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            self._add(tensor).arriving = arriving

    def forget(self, tensor: Tensor) -> None:
        self._drop(storage_id(tensor))

    def forget_blanks(self) -> None:
        for key in list(self._blank):
            self._drop(key)

    def _add(self, tensor: Tensor) -> _Mirror:
        key, storage = storage_id(tensor), tensor.untyped_storage()
        mirror = _Mirror(weakref.ref(storage, lambda _: self._drop(key)), storage.nbytes())
        self.by_storage[key] = mirror
        return mirror

    def _set(self, mirror: _Mirror, data: Tensor) -> Tensor:
        self._bytes += data.nbytes - (0 if mirror.data is None else mirror.data.nbytes)
        mirror.data = data
        return data

    def _drop(self, key: int) -> None:
        self._blank.discard(key)
        mirror = self.by_storage.pop(key, None)
        if mirror is not None and mirror.data is not None:
            self._bytes -= mirror.data.nbytes


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, Parameter) or isinstance(base_of(tensor), Parameter)


def _is_turned(tensor: Tensor) -> bool:
    """Such a view's values are not those in its storage."""
    return tensor.is_conj() or tensor.is_neg()
