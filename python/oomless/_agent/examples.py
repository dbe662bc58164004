"""Says which examples were in each batch that is the largest of its dataset so far."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import torch_hooks, torch_state
from .channel import Channel

MOST_NAMED = 64
MOST_DATASETS = 64
MOST_ROWS = 4096
# How many values of a row, at one place along its length, are compared with the padding.
MOST_VALUES = 8


def _tensors(batch: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    if type(batch) is torch.Tensor:
        yield batch
    elif depth:
        fields = batch if isinstance(batch, dict) else getattr(batch, "__dict__", {})
        parts = batch[:16] if isinstance(batch, (list, tuple)) else dict.values(fields)
        for part in parts:
            yield from _tensors(part, depth - 1)


def _long_rows(tensor: torch.Tensor, before: torch.Size, rows: int) -> list[int]:
    """The rows that are not padding where the largest batch until now had ended."""
    axes = range(tensor.dim())
    grown = [axis for axis in axes if tensor.shape[axis] > before[axis]]
    across = next((axis for axis in axes if tensor.shape[axis] == rows and axis not in grown), None)
    if across is None or not grown:
        return []
    along = max(grown, key=lambda axis: tensor.shape[axis] - before[axis])
    # Padding may be on either side.
    for place in (before[along], -1 - before[along]):
        cut = tensor.detach().movedim((across, along), (0, 1))[:, place]
        while cut.dim() > 2:
            cut = cut[:, 0]
        values = [tuple(row) for row in cut.view(rows, -1)[:, :MOST_VALUES].tolist()]
        padding, count = Counter(values).most_common(1)[0]
        if 1 < count < rows:
            return [row for row, value in enumerate(values) if value != padding]
    return []


class Examples:
    def __init__(self, channel: Callable[[], Channel]) -> None:
        self._channel = channel
        # By the dataset's address: its largest batch's bytes, and its tensors' shapes.
        self._largest: dict[int, tuple[int, list[torch.Size]]] = {}

    def start(self, hooks: torch_hooks.Hooks) -> None:
        torch_state.keep_indices()
        hooks.on_delivery.append(self._delivered)

    def _delivered(self, batch: object, iterator: Any, size: int, shapes: list[list[int]]) -> None:
        dataset = torch_state.dataset_of(iterator)
        largest, before = self._largest.get(id(dataset), (0, []))
        if size <= largest:
            return
        if len(self._largest) >= MOST_DATASETS:
            self._largest.clear()
        tensors = [tensor for tensor in _tensors(batch) if torch_hooks.describe_tensor(tensor)]
        self._largest[id(dataset)] = size, [tensor.shape for tensor in tensors]
        indices = torch_state.indices_of_last_batch(iterator)
        if not largest or not 0 < len(indices) <= MOST_ROWS:
            return
        # `random_split` numbers its parts anew.
        while type(dataset) is torch.utils.data.Subset:
            indices, dataset = [dataset.indices[index] for index in indices], dataset.dataset
        indices = [*map(operator.index, indices)]
        pairs = [pair for pair in zip(tensors, before, strict=False) if pair[0].is_cpu]
        found = (_long_rows(now, old, len(indices)) for now, old in pairs if now.dim() == len(old))
        long = [indices[row] for row in next(filter(None, found), [])]
        named = {"indices": indices[:MOST_NAMED], "long": long[:MOST_NAMED]}
        name = "dataset" if type(dataset) is list else type(dataset).__name__
        facts = {"dataset": name, "shapes": shapes, "count": len(indices)}
        self._channel().note(examples=named | facts)
