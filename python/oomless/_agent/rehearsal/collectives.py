"""Passes known values between ranks, through files, since the null GPU's NCCL moves nothing.

Ranks agree on shapes, seeds and whole pickled objects by small collectives. Large ones are only
marked unknown, and do not wait.
"""

import ctypes
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import nullgpu, private
from .mirrors import Mirrors, Trust, Value, is_small
from .operation import tensors_in
from .private import BACKEND_SELECT, CUDA, without_overrides

# Gradients and weights are larger than this, and are never known.
MOST_FLOATS = 64 << 10
PATIENCE_SECONDS = 600
SHORTEST_PAUSE, LONGEST_PAUSE = 0.0002, 0.02

# By `ncclRedOp_t`. Each reduces the first dimension.
REDUCTIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda parts: parts.sum(0),
    1: lambda parts: parts.prod(0),
    2: lambda parts: parts.amax(0),
    3: lambda parts: parts.amin(0),
    4: lambda parts: parts.sum(0) / len(parts),
}


class Group:
    """Messages between the ranks of one process group. Each is deleted once it is read."""

    def __init__(self, folder: str, group: Any, while_waiting: Callable[[], None]) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._prefix = os.path.join(folder, str(group.group_name).encode().hex())
        self._while_waiting = while_waiting
        self._sent: Counter[int] = Counter()
        self._expected: Counter[int] = Counter()

    def send(self, receiver: int, value: Value | None) -> None:
        message = b""
        if value is not None:
            data = value.data.contiguous()
            message = bytes([value.trust]) + ctypes.string_at(data.data_ptr(), data.nbytes)
        self._sent[receiver] += 1
        path = f"{self._prefix}-{self.rank}-{receiver}-{self._sent[receiver]}"
        with open(f"{path}.part", "wb") as file:
            file.write(message)
        os.rename(f"{path}.part", path)

    def expect(self, sender: int, dtype: torch.dtype) -> Callable[[], Value | None]:
        self._expected[sender] += 1
        path = f"{self._prefix}-{sender}-{self.rank}-{self._expected[sender]}"
        return partial(self._receive, path, dtype)

    def _receive(self, path: str, dtype: torch.dtype) -> Value | None:
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, SHORTEST_PAUSE
        while not os.path.exists(path):
            self._while_waiting()
            if time.monotonic() > deadline:
                raise TimeoutError("another rank never joined this collective")
            time.sleep(pause)
            pause = min(pause * 1.5, LONGEST_PAUSE)
        with open(path, "rb") as file:
            message = file.read()
        os.unlink(path)
        if not message:
            return None
        body = bytearray(message[1:])
        data = torch.frombuffer(body, dtype=dtype) if body else torch.empty(0, dtype=dtype)
        return Value(data, Trust(message[0]))

    def swap(self, parts: list[Value | None], dtype: torch.dtype) -> list[Value | None]:
        """Send each rank its part, and return the part that each sent."""
        for receiver, part in enumerate(parts):
            self.send(receiver, part)
        return [self.expect(sender, dtype)() for sender in range(self.size)]


class Collectives:
    def __init__(self, folder: str, mirrors: Mirrors, while_waiting: Callable[[], None]) -> None:
        self._folder = folder
        self._mirrors = mirrors
        self._while_waiting = while_waiting
        self._groups: dict[tuple[str, int, int], Group] = {}

    def install(self) -> None:
        os.makedirs(self._folder, exist_ok=True)
        for name in private.operations_with_cuda_kernels("c10d"):
            names = [argument.name for argument in private.schema_of(name).arguments]
            if "process_group" in names:
                private.intercept(name, partial(self._kernel, name, names))

    def _kernel(self, name: str, names: list[str], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(BACKEND_SELECT)
        run = partial(private.operation(name)[1], keys, *args, **kwargs)
        if keys.highestPriorityTypeId() != CUDA:
            return run()
        named = dict(zip(names, args, strict=False), **kwargs)
        group = private.unboxed_group(named["process_group"])
        # Gloo copies to the host by itself.
        if not private.uses_nccl(group):
            return run()
        with without_overrides():
            # The first argument is what it writes. The second, if it has tensors, is what it reads.
            outputs = list(tensors_in(args[:1]))
            inputs = list(tensors_in(args[1:2])) or outputs
            values = [self._value(tensor) for tensor in inputs]
            result = run()
            kind = name.removeprefix("c10d::").strip("_")
            if kind not in ("send", "barrier"):
                for tensor in outputs:
                    self._mirrors.write(tensor, None)
            self._pass(kind, self._group(group, kind), named, outputs, inputs, values)
        return result

    def _group(self, group: Any, kind: str) -> Group:
        key = group.group_name, group.rank(), group.size()
        if key not in self._groups:
            self._groups[key] = Group(self._folder, group, self._while_waiting)
            # Making a real communicator waits too, so no rank ends while another needs its store.
            if kind not in ("send", "recv"):
                self._groups[key].swap([None] * group.size(), torch.uint8)
        return self._groups[key]

    def _value(self, tensor: Tensor) -> Value | None:
        value = self._mirrors.read(tensor) if _travels(tensor) else None
        return value and Value(value.data.expand(tensor.shape).reshape(-1).clone(), value.trust)

    def _store(self, tensor: Tensor, parts: list[Value | None], join: Any = torch.cat) -> None:
        known = [part for part in parts if part is not None]
        if join is not None and len(known) == len(parts):
            data = join([part.data for part in known])
            if data.numel() == tensor.numel():
                trust = min(part.trust for part in known)
                self._mirrors.write(tensor, Value(data.view(tensor.shape), trust))

    def _pass(
        self,
        kind: str,
        group: Group,
        named: dict[str, Any],
        outputs: list[Tensor],
        inputs: list[Tensor],
        values: list[Value | None],
    ) -> None:
        size, root = group.size, named.get("root_rank", 0)
        nothing: list[Value | None] = [None] * size
        reduction = REDUCTIONS.get(nullgpu.take_reduction())
        reduce: Any = reduction and (lambda parts: reduction(torch.stack(list(parts))))
        pairs = [pair for pair in zip(outputs, inputs, values, strict=False) if _travels(pair[1])]
        match kind:
            case "send":
                group.send(named["dst"], values[0])
            case "recv":
                self._mirrors.expect(outputs[0], group.expect(named["src"], outputs[0].dtype))
            case "barrier":
                group.swap(nothing, torch.uint8)
            case "allreduce" | "allreduce_coalesced" | "reduce":
                for output, _, value in pairs:
                    parts = group.swap([value] * size, output.dtype)
                    keeps_its_own = kind == "reduce" and group.rank != root
                    self._store(output, [value] if keeps_its_own else parts, reduce)
            case "broadcast":
                for output, _, value in pairs:
                    mine = [value] * size if group.rank == root else nothing
                    self._store(output, [group.swap(mine, output.dtype)[root]])
            case "allgather_base" | "allgather_into_tensor_coalesced" | "gather_into_tensor":
                for output, origin, value in pairs:
                    self._store(output, group.swap([value] * size, origin.dtype))
            case "reduce_scatter_base" | "reduce_scatter_tensor_coalesced":
                for output, origin, value in pairs:
                    mine = _split(value, [origin.numel() // size] * size)
                    self._store(output, group.swap(mine, origin.dtype), reduce)
            case "allgather" | "gather" | "alltoall":
                mine = values if kind == "alltoall" else values[:1] * size
                for output, part in zip(outputs, group.swap(mine, inputs[0].dtype), strict=False):
                    self._store(output, [part])
            case "scatter":
                mine = values if group.rank == root else nothing
                self._store(outputs[0], [group.swap(mine, outputs[0].dtype)[root]])
            case "alltoall_base":
                origin = inputs[0]
                rows = named["input_split_sizes"] or [len(origin) // size] * size
                mine = _split(values[0], [count * origin.shape[1:].numel() for count in rows])
                self._store(outputs[0], group.swap(mine, origin.dtype))


def _travels(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided:
        return False
    return tensor.numel() <= MOST_FLOATS if tensor.is_floating_point() else is_small(tensor)


def _split(value: Value | None, sizes: list[int]) -> list[Value | None]:
    if value is None:
        return [None] * len(sizes)
    return [Value(part, value.trust) for part in torch.split(value.data, sizes)]
