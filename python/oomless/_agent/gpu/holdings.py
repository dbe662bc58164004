"""Finds what holds a card's memory: the model, its optimizer, and the job's variables."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

import torch

from .. import source, torch_hooks, torch_state
from ..census import Census, Key, Path, Weight, item_kind

SECONDS = 0.25
MOST_VARIABLES = 8
MOST_SHAPES = 48
# A tensor that is smaller is not worth naming.
LARGE = 16 << 20


def _facts(value: object, device: int) -> torch_hooks.TensorFacts | None:
    tensor = torch_hooks.plain_tensor(value)
    is_there = tensor is not None and tensor.is_cuda and tensor.device.index == device
    return torch_hooks.describe_tensor(tensor) if is_there else None


def model_storages(
    weights: Iterable[Any], optimizers: Iterable[Any], device: int
) -> dict[int, tuple[str, int]]:
    """The kind and size of each storage that is a weight, a gradient or an optimizer's state."""
    return {
        facts.storage: (kind, facts.storage_bytes)
        for kind, tensor in torch_state.training_state(weights, optimizers)
        if (facts := _facts(tensor, device))
    }


def totals(storages: dict[int, tuple[str, int]]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for kind, size in storages.values():
        sums[kind] += size
    return sums


class Holdings(Census):
    """A census of all that is on the card now, where the other is of what has grown."""

    def __init__(self, device: int) -> None:
        super().__init__({}, SECONDS)
        self._device = device
        self._modules: dict[int, Any] = {}
        self._optimizers: dict[int, Any] = {}
        self._weights: Counter[tuple[int, ...]] = Counter()
        self._weight_bytes = 0
        self._is_frozen = False
        self._shapes: dict[tuple[int, ...], None] = {}
        self.storages: dict[int, tuple[str, int]] = {}

    def take(self, stacks: list[FrameType], optimizers: Iterable[Any]) -> dict[str, object]:
        self._optimizers = {id(optimizer): optimizer for optimizer in optimizers}
        try:
            self.walk(stacks)
        finally:
            self._modules, self._optimizers = {}, {}
        graphs = [found for found in self._grown if found[1]["graph"]]
        graphs.sort(key=lambda found: (found[1]["holds"] == "graph", -found[1]["items"]))
        with_graphs = graphs[: MOST_VARIABLES * 2]
        largest = sorted(self._grown, key=lambda found: -found[1]["gpu_bytes"])[:MOST_VARIABLES]
        widest = sorted(self._weights.items(), reverse=True)[:MOST_SHAPES]
        return {
            "variables": self.located(largest + with_graphs),
            "model": totals(self.storages),
            "gradients_on": torch.is_grad_enabled() and not self._is_frozen,
            "all_weights": self._weight_bytes,
            "matrices": [[*shape, count] for shape, count in widest],
            "shapes": [*islice(reversed(self._shapes), MOST_SHAPES)],
        }

    def _visit(self, path: Path, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            self._add_module(value)
        if issubclass(kind, torch.optim.Optimizer):
            self._optimizers[id(value)] = value
        elif tensor := _facts(value, self._device):
            self._shapes[tuple(value.shape)] = None
            if "[...]" in path.name or not source.is_outside_torch(path.file):
                return
            if tensor.graph or tensor.storage_bytes >= LARGE:
                self._count(path, value, torch_hooks.graph_depth(value) if tensor.graph else 1)
        elif kind is tuple and 0 < len(value) <= 2 and _facts(value[0], self._device):
            # An LSTM's state.
            self._visit(path, value[0])
        else:
            super()._visit(path, value)

    def _add_module(self, module: Any) -> None:
        if id(module) not in self._modules:
            self._modules[id(module)] = module
            for child in torch_state.own_modules(module):
                self._add_module(child)

    def _all_weights(self) -> Iterator[Any]:
        for module in self._modules.values():
            yield from torch_state.own_tensors(module)

    def _walked(self) -> None:
        weights = {id(weight): weight for weight in self._all_weights()}.values()
        self._weight_bytes = sum(weight.numel() * weight.itemsize for weight in weights)
        self._is_frozen = bool(weights) and not any(weight.requires_grad for weight in weights)
        self._weights = Counter(tuple(weight.shape) for weight in weights if weight.dim() == 2)
        self.storages = model_storages(weights, self._optimizers.values(), self._device)

    def _compare(self, key: Key, found: list[tuple[Path, object, int]]) -> None:
        path, value, items = max(found, key=lambda one: one[2])
        if not source.is_outside_torch(path.file):
            return
        weight = Weight(value, on_gpu=True, leave_out=self.storages)
        if items and weight.uses_gpu and (weight.bytes >= LARGE or (weight.graph and items > 1)):
            holder = {"name": path.name[-120:], "items": items, "gpu_bytes": weight.bytes}
            holds = item_kind(value, weight.graph and items > 1)
            holder |= {"holds": holds, "graph": weight.graph}
            self._grown.append((path, holder))

    def _line_of(self, path: Path, places: list[tuple[str, int]]) -> tuple[str, int] | None:
        return source.line_that_adds(path.words, places, or_sets=True)
