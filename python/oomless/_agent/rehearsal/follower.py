"""Follows every operation on the device, so that the values that decide shapes are right.

The real kernel always runs too, with the same arguments, so the allocator sees what it would.
"""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..torch_hooks import in_backward
from . import guesses, host, nullgpu, private
from .guesses import Guesses
from .mirrors import Mirrors, Trust, Value, is_small
from .operation import FILLS, OVERWRITES, Operation, results_in, tensors_in
from .private import BACKEND_SELECT, CUDA, storage_id, without_overrides
from .reads import ASKING, Reads

# These change no values.
UNFOLLOWED = {"set_", "record_stream", "is_set_to", "is_pinned", "as_strided", "as_strided_"}
# `2 ** tensor` calls this with a number wrapped on the device, which Python cannot be handed.
UNFOLLOWED_OVERLOADS = {"aten::pow.Tensor_Tensor_out"}
# This has no CUDA kernel of its own.
ALSO_FOLLOWED = ["aten::copy_"]
# These set some elements of a tensor, whose others may be unknown or were never set.
SCATTERS = host.MARKS | {"scatter_", "index_copy_", "masked_scatter_", "masked_fill_"}
MOST_SCATTERED_FLOATS = 64 << 10
# A guessed mask is counted as all true, whichever way it was turned.
COUNTS = {"sum", "cumsum", "count_nonzero", "nonzero", "index", "masked_select"}
# These need a look even when their first input is unknown.
NEVER_HURRIED = ASKING | SCATTERS | {"_local_scalar_dense", "equal", "resize_"}
INITIALISERS = {"reset_parameters", "init_weights", "_init_weights"}


def _real(op: Operation, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op.redispatch(keys, *args, **kwargs)


class Follower:
    def __init__(
        self, mirrors: Mirrors, made: Guesses, on_fault: Callable[[Exception], None]
    ) -> None:
        self._mirrors = mirrors
        self._reads = Reads(mirrors, made)
        self._on_fault = on_fault
        # Each operation that has been called, with the input that `_kernel` looks at first.
        self._seen: dict[str, tuple[Operation, int | None]] = {}

    def install(self) -> None:
        nullgpu.listen(self._reads.device_was_read, self._mirrors.forget_blanks)
        for name in [*private.operations_with_cuda_kernels("aten"), *ALSO_FOLLOWED]:
            base = name.removeprefix("aten::").partition(".")[0]
            returns = private.schema_of(name).returns
            is_view = any(out.alias_info and not out.alias_info.is_write for out in returns)
            if not (is_view or base in UNFOLLOWED or name in UNFOLLOWED_OVERLOADS):
                private.intercept(name, partial(self._kernel, name))

    def _meet(self, name: str) -> tuple[Operation, int | None]:
        op = Operation(name)
        read = [at for at in op.tensor_positions if op.names[at] not in op.overwritten]
        is_plain = op.name not in NEVER_HURRIED and op.written in ([], ["self"])
        self._seen[name] = op, read[0] if read and is_plain else None
        return self._seen[name]

    def _kernel(self, name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        op, first = self._seen.get(name) or self._meet(name)
        keys = keys.remove(BACKEND_SELECT)
        try:
            with without_overrides():
                on_device = keys.highestPriorityTypeId() == CUDA
                wrapped = op.wrap_numbers(args, on_device=on_device)
                if not on_device:
                    return _real(op, keys, wrapped, kwargs)
                # Nearly every operation is one on unknown floats, and gives another.
                mirrored = self._mirrors.by_storage
                is_copy_out = op.name == "copy_" and not args[0].is_cuda
                if first is not None and _is_unknown(wrapped[first], mirrored) and not is_copy_out:
                    result = _real(op, keys, wrapped, kwargs)
                    if not (type(result) is Tensor and _is_unknown(result, mirrored)):
                        self._note(op, args, kwargs, None, result)
                    return result
                return self._follow(op, partial(_real, op, keys, wrapped, kwargs), args, kwargs)
        except Exception as error:
            codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
            if _real.__code__ not in codes:
                self._on_fault(error)
            # Our frames would keep the operation's tensors for as long as the script keeps this.
            error.__traceback__ = None
            args, kwargs, wrapped = (), {}, ()
            raise

    def _follow(self, op: Operation, run: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        reads = self._reads
        match op.name:
            case "_local_scalar_dense":
                return reads.item(args[0])
            case "equal":
                return reads.equal(run, args)
            case "resize_":
                return self._resize(run, args[0])
            case "copy_" if not args[0].is_cuda:
                return reads.copy_to_host(run, *args[:2])
        named = dict(zip(op.names, args, strict=False), **kwargs)
        if op.name in ASKING:
            run = partial(reads.answering, reads.answers_for(op, named), run)
        # The operations inside this one may change the mirrors, so the inputs are taken first.
        inputs = self._inputs(op, named)
        reads.thread.depth += 1
        try:
            result = run()
        finally:
            reads.thread.depth -= 1
        self._note(op, args, kwargs, inputs, result)
        return result

    def _resize(self, run: Callable[[], Any], tensor: Tensor) -> Any:
        """What is added is never read. Ranks pad their pickles so, and then exchange them."""
        shape, count = tensor.shape, tensor.numel()
        value = self._mirrors.read(tensor) if count and tensor.is_contiguous() else None
        result = run()
        if value and count < tensor.numel() and is_small(tensor):
            kept = value.data.expand(shape).flatten()
            padded = torch.constant_pad_nd(kept, [0, tensor.numel() - count])
            self._mirrors.write(tensor, Value(padded.view(tensor.shape), value.trust))
        return result

    def _inputs(self, op: Operation, named: dict[str, Any]) -> host.Inputs | None:
        """The values of the tensors that it reads, if all are known."""
        if op.is_random and op.name in OVERWRITES and _is_initialising():
            return None
        inputs = {}
        for name, argument in named.items():
            for tensor in () if name in op.overwritten else tensors_in([argument]):
                if (value := self._input(op, name, tensor)) is None:
                    return None
                if name in op.written:
                    holes = None if value.holes is None else value.holes.clone()
                    value = Value(value.data.clone(), value.trust, holes)
                inputs[id(tensor)] = value
        return inputs

    def _input(self, op: Operation, name: str, tensor: Tensor) -> Value | None:
        if not tensor.is_cuda:
            is_data = tensor.is_cpu and not isinstance(tensor, torch.nn.Parameter)
            return Value(tensor.detach(), Trust.KNOWN) if is_data else None
        if op.name == "copy_":
            return self._mirrors.read_in_part(tensor)
        if op.name in SCATTERS and name == "self":
            value = self._mirrors.read_in_part(tensor)
            is_large = tensor.is_floating_point() and tensor.numel() > MOST_SCATTERED_FLOATS
            if value is not None or is_large or tensor.requires_grad:
                return value
            return Value(torch.zeros((), dtype=tensor.dtype), Trust.KNOWN, torch.tensor(True))
        value = self._mirrors.read(tensor)
        is_counted = op.name in COUNTS and (tensor.dtype is torch.bool or op.name == "nonzero")
        is_guessed = value is None or value.trust is Trust.GUESSED
        return guesses.EVERYTHING if is_counted and is_guessed else value

    def _note(
        self, op: Operation, args: Any, kwargs: Any, inputs: host.Inputs | None, result: Any
    ) -> None:
        """Note what the operation's outputs now hold."""
        named = dict(zip(op.names, args, strict=False), **kwargs)
        written = list(tensors_in([named.get(name) for name in op.written]))
        made = [out for out in results_in(result) if not any(out is own for own in written)]
        outputs = written + made
        values: list[Value | None] = [None] * len(outputs)
        if inputs is not None and outputs and not _is_gradient(outputs[0]):
            try:
                values = host.repeat(host.Call(op, args, kwargs, written, outputs), inputs)
            except (RuntimeError, IndexError, TypeError, ValueError):
                # The CPU has no such kernel, or a guess is out of its range.
                inputs = None
        if inputs is None:
            values = [guesses.of_output(op.name, named, out, len(outputs)) for out in outputs]
        for output, value in zip(outputs, values, strict=True):
            if output.is_cuda and output.layout is torch.strided:
                self._mirrors.write(output, value, blank=op.name in FILLS)
        if "info" in op.returns:
            self._mirrors.write(result[op.returns.index("info")], guesses.FACTORISED)


def _is_unknown(tensor: Any, mirrored: dict[int, Any]) -> bool:
    """Whether it is floats on the device, none of which are known."""
    return bool(
        tensor is not None
        and tensor.is_cuda
        and tensor.is_floating_point()
        and storage_id(tensor) not in mirrored
        and tensor.numel()
    )


def _is_initialising() -> bool:
    """Whether weights are being drawn. A shard of one, or its `.data`, looks like any tensor."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(None)]
    return any(
        code.co_filename.endswith("/torch/nn/init.py") or code.co_name in INITIALISERS
        for code in codes
    )


def _is_gradient(tensor: Tensor) -> bool:
    """Whether autograd's own code made it, and not a recomputation or a hook in Python.

    Autograd adds in place only to a storage that nothing else refers to, as a mirror would.
    """
    if not (tensor.is_floating_point() and in_backward()):
        return False
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame.f_code.co_filename == __file__ or frame.f_code.co_name == private.ENGINE
