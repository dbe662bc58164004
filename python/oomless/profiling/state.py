"""Puts back everything that a training step changes."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import private

# Weights and optimizer state of more than this are not copied, if they can be shielded instead.
MOST_COPIED_BYTES = 256 << 20
# Step counters are among these, and an optimizer reads them back.
ALWAYS_COPIED_BYTES = 64
# Dummy data must not drive the weights to infinity before they are put back.
SHARE_OF_THE_RATE = 1e-9
# What models call the chance of skipping a layer. The worst case is to skip none.
LAYER_DROPS = (
    "layerdrop",
    "layer_drop",
    "layer_drop_rate",
    "layer_drop_probs",
    "encoder_layerdrop",
    "decoder_layerdrop",
    "stochastic_depth_rate",
)
CONTAINERS = (dict, list, set)


def tensors_in(value: object, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, depth - 1)


def storages(tensors: Iterable[Tensor]) -> list[int]:
    """The size of each storage that they use."""
    parts = {private.storage_of(tensor): private.local_part(tensor) for tensor in tensors}
    return [part.untyped_storage().nbytes() for key, part in parts.items() if key is not None]


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(items)


def _reseat(tensor: Tensor, data: Tensor) -> None:
    """Some optimizers assign to `.data`."""
    if private.storage_of(tensor) != private.storage_of(data):
        tensor.data = data


def _take_back(tensor: Tensor, size: int) -> None:
    tensor.untyped_storage().resize_(size)  # type: ignore[no-untyped-call, unused-ignore]


class Keeper:
    """Notes how things are, and has `undo` put them back. Copies are on the host."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self._seen: set[int] = set()
        # What has not been copied and so must not be written to, by storage.
        self.shielded: dict[int | None, list[Tensor]] = {}

    def keep(self, modules: list[Any], optimizers: list[Any], weights: list[Tensor]) -> None:
        self._keep_random_state()
        for module in modules:
            # FSDP sets itself up in its first pass, and could not do so twice.
            if type(module).__module__.startswith("torch.distributed."):
                self._undo.callback(setattr, module, "training", module.training)
            else:
                self._keep_items(vars(module), depth=2)
        for optimizer in optimizers:
            self._keep_items(vars(optimizer), depth=4)

        stepped = {id(x): x for x in tensors_in([vars(each) for each in optimizers], depth=5)}
        held = list(({id(weight): weight for weight in weights} | stepped).values())
        is_large = sum(storages(held)) > MOST_COPIED_BYTES
        # Only torch's own optimizers are known to write through the dispatcher alone.
        is_stock = all(type(each).step.__module__.startswith("torch.optim.") for each in optimizers)
        for tensor in held:
            self._seen.add(id(tensor))
            key = private.storage_of(tensor)
            shields = is_large and (is_stock or id(tensor) not in stepped)
            if shields and key is not None and tensor.nbytes > ALWAYS_COPIED_BYTES:
                self.shielded.setdefault(key, []).append(tensor)
            else:
                self.copy(tensor)
            if type(tensor) is torch.nn.Parameter and not private.is_sharded(tensor):
                self._undo.callback(_reseat, tensor, tensor.data)
        for tensor in tensors_in([vars(module) for module in modules], depth=3):
            if id(tensor) not in self._seen:
                self._seen.add(id(tensor))
                self.copy(tensor)

    def copy(self, tensor: Tensor) -> None:
        part = private.local_part(tensor).data
        can_change = private.storage_of(part) is not None and not part.is_inference()
        is_whole = can_change and 0 not in part.stride() and part.untyped_storage().nbytes()
        if is_whole and not part.is_meta:
            saved = part.to("cpu", copy=True)
            self._undo.callback(self._put_back, part, saved)

    @staticmethod
    def _put_back(part: Tensor, saved: Tensor) -> None:
        # FSDP frees its gathered weights, and a tensor mapped from a file may be read-only.
        if part.untyped_storage().nbytes() and not (part.is_cpu and torch.equal(part, saved)):
            part.copy_(saved)

    def _keep_items(self, container: Any, depth: int) -> None:
        if depth and isinstance(container, CONTAINERS) and id(container) not in self._seen:
            self._seen.add(id(container))
            items = dict(container) if isinstance(container, dict) else list(container)
            self._undo.callback(self._restore_items, container, items)
            for item in items.values() if isinstance(items, dict) else items:
                self._keep_items(item, depth - 1)

    @staticmethod
    def _restore_items(container: Any, items: Any) -> None:
        """One that has not changed is left alone, since it may refuse to be changed."""
        now, then = list(container), list(items)
        if isinstance(container, dict):
            now, then = [*now, *container.values()], [*then, *items.values()]
        if list(map(id, now)) != list(map(id, then)):
            _refill(container, items)

    def _keep_random_state(self) -> None:
        self._undo.callback(random.setstate, random.getstate())
        self._undo.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            self._undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
            self._undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())

    def set_gradients_aside(self, weights: list[Tensor], may_move: bool) -> list[Tensor]:
        """Return those that stay on the device, which a real step would have dropped."""
        staying = []
        for weight in weights:
            gradient, weight.grad = weight.grad, None
            self._undo.callback(setattr, weight, "grad", gradient)
            if gradient is None:
                continue
            is_plain = type(gradient) is Tensor and gradient.layout is torch.strided
            if (
                may_move
                and is_plain
                and gradient.is_cuda
                and storages([gradient]) == [gradient.nbytes]
            ):
                self.copy(gradient)
                self._undo.callback(_take_back, gradient, gradient.nbytes)
                _take_back(gradient, 0)
            else:
                staying.append(gradient)
        return staying

    def make_worst_case(self, modules: list[Any], optimizers: list[Any]) -> None:
        """`keep` has noted all that this changes, but for a model's `config`."""
        for owner in [*modules, *(vars(module).get("config") for module in modules)]:
            settings = getattr(owner, "__dict__", {})
            for name in LAYER_DROPS:
                if isinstance(chance := settings.get(name), (float, list)) and chance:
                    self._undo.callback(settings.__setitem__, name, chance)
                    settings[name] = [0.0] * len(chance) if isinstance(chance, list) else 0.0
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            if isinstance(group.get("lr"), float):
                group["lr"] *= SHARE_OF_THE_RATE


class Shield(private.TorchDispatchMode):
    """Catches writes to what a keeper has shielded. It skips them, or has the keeper copy first."""

    supports_higher_order_operators = True

    def __init__(self, keeper: Keeper, *, skips: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._keeper, self._skips = keeper, skips

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shielded = self._keeper.shielded
        written = private.written_by(func, args, kwargs or {})
        keys = {private.storage_of(tensor) for tensor in tensors_in(written)} & shielded.keys()
        if keys and self._skips:
            count = private.returns_of(func)
            return written[0] if count == 1 else tuple(written[:count]) or None
        for key in keys:
            for tensor in shielded.pop(key):
                self._keeper.copy(tensor)
        return func(*args, **(kwargs or {}))
