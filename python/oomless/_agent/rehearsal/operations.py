"""Repeats each small operation on the host, so that the values that decide shapes are right.

The real kernel always runs too, with the same arguments, so the allocator sees what it would.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from . import guesses, nullgpu, private
from .guesses import Guesses
from .mirrors import Mirrors, Trust, Value, is_small
from .private import BACKEND_SELECT, CUDA, without_overrides

# These change no values.
UNFOLLOWED = {"set_", "record_stream", "is_set_to", "is_pinned"}
# `2 ** tensor` calls this with a number wrapped on the device, which Python cannot be handed.
UNFOLLOWED_OVERLOADS = {"aten::pow.Tensor_Tensor_out"}
# These have no CUDA kernel of their own, but must be followed.
ALSO_FOLLOWED = ["aten::copy_"]
FILLS = {"fill_", "zero_"}
OVERWRITES = FILLS | {"copy_", "random_", "uniform_", "normal_", "bernoulli_", "exponential_"}
# These set some elements of a tensor, whose others may be unknown or were never set.
SCATTERS = {
    "scatter_",
    "_index_put_impl_",
    "index_copy_",
    "masked_scatter_",
    "masked_fill_",
    "put_",
}
MOST_SCATTERED_FLOATS = 64 << 10
# A guessed mask is counted as all true, whichever way it was turned.
COUNTS = {"sum", "cumsum", "count_nonzero", "nonzero", "index", "masked_select"}
UNIQUES = {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}
# One value in gives one value out.
KEEPS_ONE_VALUE = FILLS | {"copy_", "any", "all"}


def _convolve(
    data: Tensor, kernel: Tensor, padding: Any, stride: Any, dilation: Any, groups: int, *_: Any
) -> Tensor:
    return torch.convolution(
        data, kernel, None, stride, padding, dilation, False, [0] * len(stride), groups
    )


def _convolve_depthwise(data: Tensor, kernel: Tensor, _size: Any, *rest: Any) -> Tensor:
    return torch.conv2d(data, kernel, *rest, data.shape[1])


# The CPU has these under other names. Masks are shortened and widened with them.
ON_HOST: dict[str, Callable[..., Tensor]] = {
    "aten::cudnn_convolution": _convolve,
    "aten::_conv_depthwise2d": _convolve_depthwise,
}


class _Thread(threading.local):
    # What the reads from the device inside the current operation should find, in order.
    answers: list[int] | None = None
    # How many followed operations it is inside.
    depth = 0


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) is list:
            yield from tensors_in(value)


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    if type(value) is list:
        return [_map(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


class Operation:
    """The facts about one overload. They are looked up when it is first called."""

    def __init__(self, name: str) -> None:
        self.name = name.partition("::")[2].partition(".")[0]
        self.call, self.redispatch = private.operation(name)
        schema = private.schema_of(name)
        self.names = [argument.name for argument in schema.arguments]
        written = [arg for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
        self.written = [argument.name for argument in written]
        self.overwritten = {arg.name for arg in written if arg.is_out or self.name in OVERWRITES}
        self.tensor_positions = [
            position
            for position, argument in enumerate(schema.arguments)
            if str(argument.type) == "Tensor" and not argument.kwarg_only
        ]
        self.returns = [result.name for result in schema.returns]
        self.on_host = ON_HOST.get(name, self.call)
        self.is_random = torch.Tag.nondeterministic_seeded in self.call.tags
        is_pointwise = torch.Tag.pointwise in self.call.tags and not self.is_random
        self.keeps_one_value = is_pointwise or self.name in KEEPS_ONE_VALUE
        if "batch_norm" in self.name:
            self.written += [name for name in self.names if name.startswith("running_")]
        if self.name == "_amp_foreach_non_finite_check_and_unscale_":
            self.written.remove("found_inf")

    def wrap_numbers(self, args: tuple[Any, ...], for_host: bool) -> tuple[Any, ...]:
        """Torch hands us a number where it had wrapped one as a tensor."""
        for position in self.tensor_positions:
            if type(number := args[position]) in (int, float, bool, complex):
                other = next(tensors_in(args), number)
                dtype = torch.result_type(other, number)
                if for_host and dtype.itemsize < 4 and type(number) is not bool:
                    dtype = torch.float32 if dtype.is_floating_point else torch.int64
                wrapped = torch.tensor(number if for_host else 1, dtype=dtype, device="cpu")
                args = (*args[:position], wrapped, *args[position + 1 :])
        return args


class Follower:
    def __init__(
        self, mirrors: Mirrors, made: Guesses, on_fault: Callable[[Exception], None]
    ) -> None:
        self.on_fault = on_fault
        self._mirrors = mirrors
        self._guesses = made
        self._thread = _Thread()

    def install(self) -> None:
        nullgpu.listen(self._device_was_read, self._mirrors.forget_blanks)
        for name in [*private.operations_with_cuda_kernels("aten"), *ALSO_FOLLOWED]:
            base = name[len("aten::") :].partition(".")[0]
            returns = private.schema_of(name).returns
            is_view = any(out.alias_info and not out.alias_info.is_write for out in returns)
            is_view |= base.startswith("as_strided")
            if not (is_view or base in UNFOLLOWED or name in UNFOLLOWED_OVERLOADS):
                private.intercept(name, _Kernel(name, self))

    def _device_was_read(self) -> int | None:
        if answers := self._thread.answers:
            return answers.pop(0) if len(answers) > 1 else answers[0]
        self._guesses.note("raw")
        return None

    def handler_for(self, name: str) -> Callable[..., Any]:
        if name in UNIQUES:
            return self._unique
        return {
            "_local_scalar_dense": self._item,
            "copy_": self._copy,
            "equal": self._equal,
            "resize_": self._resize,
            "nonzero": self._nonzero,
            "repeat_interleave": self._repeat,
            "multinomial": self._multinomial,
        }.get(name, self._compute)

    def _item(self, _op: Operation, _run: Any, args: tuple[Any, ...], _kwargs: Any) -> Any:
        (tensor,) = args
        value = self._mirrors.read(tensor)
        if self._thread.answers and (value is None or value.trust is not Trust.KNOWN):
            return self._device_was_read()
        # Inside an operation it is an index being checked, and zero is in range.
        fallback = torch.zeros((), dtype=tensor.dtype) if self._thread.depth else None
        return self._shown(tensor, value, fallback).reshape(-1)[0].item()

    def _shown(self, tensor: Tensor, value: Value | None, fallback: Tensor | None = None) -> Tensor:
        """What the script sees of a device tensor."""
        if value is not None and value.trust is Trust.KNOWN:
            return value.data
        data = value.data if value else guesses.stand_in(tensor) if fallback is None else fallback
        if value is not None and value.trust is Trust.FINITE:
            self._guesses.note("finite")
        else:
            self._guesses.note("read", data.item() if data.numel() == 1 else "")
        return data

    def _answering(self, answers: list[int], run: Callable[[], Any]) -> Any:
        thread = self._thread
        outer, thread.answers = thread.answers, answers
        try:
            return run()
        finally:
            thread.answers = outer

    def _copy(self, op: Operation, run: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        target, origin = args[:2]
        if target.is_cuda:
            return self._compute(op, run, args, kwargs)
        value = self._mirrors.read(origin)
        result = self._answering([0], run)
        if target.numel():
            target.detach().copy_(self._shown(origin, value))
        return result

    def _equal(self, _op: Operation, run: Any, args: tuple[Any, ...], _kwargs: Any) -> bool:
        # It looks at the values only if the shapes are the same.
        if not self._answering([1], run):
            return False
        one, other = (self._shown(tensor, self._mirrors.read(tensor)) for tensor in args)
        return bool((one == other).all())

    def _resize(self, _op: Operation, run: Any, args: tuple[Any, ...], _kwargs: Any) -> Any:
        """What is added is never read. Ranks pad their pickles so, and then exchange them."""
        tensor, count = args[0], args[0].numel()
        value = self._mirrors.read(tensor) if count and tensor.is_contiguous() else None
        shape = tensor.shape
        result = run()
        if value and count < tensor.numel() and is_small(tensor):
            padded = torch.constant_pad_nd(
                value.data.expand(shape).flatten(), [0, tensor.numel() - count]
            )
            self._mirrors.write(tensor, Value(padded.view(tensor.shape), value.trust))
        return result

    def _nonzero(self, op: Operation, run: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        mask, value = args[0], self._mirrors.read(args[0])
        if value is None or value.trust is Trust.GUESSED:
            count = mask.numel()
            self._guesses.note("selection", count)
        else:
            count = int(value.data.count_nonzero()) * (1 if value.data.dim() else mask.numel())
            if value.trust is Trust.FINITE:
                self._guesses.note("finite")
        return self._compute(op, partial(self._answering, [count], run), args, kwargs)

    def _unique(self, op: Operation, run: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        tensor, value = args[0], self._mirrors.read(args[0])
        dimension = dict(zip(op.names, args, strict=False)).get("dim")
        if value is not None and value.trust is Trust.KNOWN and is_small(tensor):
            found = op.call(value.data.expand(tensor.shape), *args[1:], **kwargs)[0]
            count = found.shape[dimension or 0]
        else:
            count = tensor.numel() if dimension is None else tensor.shape[dimension]
            self._guesses.note("distinct", count)
        return self._compute(op, partial(self._answering, [count], run), args, kwargs)

    def _repeat(self, op: Operation, run: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if kwargs.get("output_size") is None and self._mirrors.read(args[0]) is None:
            self._guesses.note("unbounded")
            run = partial(self._answering, [args[0].numel()], run)
        return self._compute(op, run, args, kwargs)

    def _multinomial(self, op: Operation, run: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        # Older torch asks whether the probabilities are valid, and then whether any row is zero.
        return self._compute(op, partial(self._answering, [1, 0], run), args, kwargs)

    def _compute(self, op: Operation, run: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        named = dict(zip(op.names, args, strict=False), **kwargs)
        # The operations inside this one may change the mirrors, so the inputs are taken first.
        inputs = self._inputs(op, named)
        thread = self._thread
        thread.depth += 1
        try:
            result = run()
        finally:
            thread.depth -= 1
        returned = list(tensors_in(result if type(result) is tuple else [result]))
        written = list(tensors_in([named.get(name) for name in op.written]))
        outputs = written + [out for out in returned if not any(out is own for own in written)]
        values: list[Value | None] = [None] * len(outputs)
        if inputs is not None and outputs and not _is_gradient(outputs[0]):
            try:
                compute = partial(self._on_host, op, args, kwargs, written=written, outputs=outputs)
                values = _around_holes(compute, inputs)
            except (RuntimeError, IndexError, TypeError, ValueError):
                # The CPU has no such kernel, or a guess is out of its range.
                inputs = None
        if inputs is None:
            values = [self._guess(op, args, named, out, len(outputs)) for out in outputs]
        for output, value in zip(outputs, values, strict=True):
            if output.is_cuda and output.layout is torch.strided:
                self._mirrors.write(output, value, blank=op.name in FILLS)
        if "info" in op.returns:
            # A factorisation's status.
            self._mirrors.write(result[op.returns.index("info")], guesses.SUCCESS)
        return result

    def _inputs(self, op: Operation, named: dict[str, Any]) -> dict[int, Value] | None:
        """The values of the tensors that it reads, by their ids, if all are known."""
        inputs = {}
        for name, argument in named.items():
            if name in op.overwritten:
                continue
            for tensor in tensors_in([argument]):
                if op.name in SCATTERS and name == "self":
                    value = self._scatter_target(tensor)
                elif tensor.is_cuda and op.name == "copy_":
                    value = self._mirrors.read_in_part(tensor)
                elif tensor.is_cuda:
                    value = self._mirrors.read(tensor)
                elif tensor.is_cpu and not isinstance(tensor, torch.nn.Parameter):
                    value = Value(tensor.detach(), Trust.KNOWN)
                else:
                    value = None
                is_mask = tensor.dtype is torch.bool or op.name == "nonzero"
                if op.name in COUNTS and is_mask and (value is None or not value.trust):
                    value = guesses.EVERYTHING
                if value is None:
                    return None
                if name in op.written:
                    holes = None if value.holes is None else value.holes.clone()
                    value = Value(value.data.clone(), value.trust, holes)
                inputs[id(tensor)] = value
        return inputs

    def _scatter_target(self, tensor: Tensor) -> Value | None:
        value = self._mirrors.read_in_part(tensor)
        is_large = tensor.is_floating_point() and tensor.numel() > MOST_SCATTERED_FLOATS
        if value is not None or is_large or tensor.requires_grad:
            return value
        return Value(torch.zeros((), dtype=tensor.dtype), Trust.KNOWN, torch.tensor(True))

    def _on_host(
        self,
        op: Operation,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: dict[int, Value],
        written: list[Tensor],
        outputs: list[Tensor],
    ) -> list[Value | None]:
        is_one_value = op.keeps_one_value and not any(each.data.dim() for each in inputs.values())
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if op.name in ("any", "all"):
            is_one_value &= len(args) == 1 and args[0].numel() > 0
        if not is_one_value and not all(map(is_small, [*tensors, *outputs])):
            return [None] * len(outputs)
        hosts: dict[int, Tensor] = {}
        for tensor in tensors:
            shape = () if is_one_value else tensor.shape
            if (value := inputs.get(id(tensor))) is None:
                hosts[id(tensor)] = torch.empty(shape, dtype=tensor.dtype)
            elif value.data.shape != shape and any(tensor is own for own in written):
                hosts[id(tensor)] = value.data.expand(shape).clone()
            else:
                hosts[id(tensor)] = value.data.expand(shape)

        def to_host(argument: Any) -> Any:
            is_generator = isinstance(argument, torch.Generator)
            return None if is_generator else _map(lambda tensor: hosts[id(tensor)], argument)

        call = partial(
            op.on_host,
            *op.wrap_numbers(tuple(map(to_host, args)), for_host=True),
            **{name: to_host(argument) for name, argument in kwargs.items()},
        )
        result = _draw(call, [*args, *kwargs.values()], outputs[0]) if op.is_random else call()
        results = [hosts[id(tensor)] for tensor in written]
        if len(outputs) > len(written):
            results += tensors_in(result if type(result) is tuple else [result])
        trust = min((value.trust for value in inputs.values()), default=Trust.KNOWN)
        return [
            Value(data, trust) if is_one_value or data.shape == output.shape else None
            for data, output in zip(results, outputs, strict=True)
        ]

    def _guess(
        self, op: Operation, args: tuple[Any, ...], named: dict[str, Any], out: Tensor, outputs: int
    ) -> Value | None:
        if out.dtype is torch.bool and outputs == 1:
            return guesses.condition(op.name, args, out)
        is_indices = out.dtype is torch.int64 and (outputs == 1 or out is not named.get("values"))
        if is_indices and op.name in guesses.GUESSED_OUTPUTS and _has_floats(args):
            return guesses.indices(op.name, named.get("dim") or (0 if "dim" in named else -1), out)
        return None


def _around_holes(compute: Callable[..., list[Value | None]], inputs: dict[int, Value]) -> Any:
    """A result is known wherever it is the same with zeros in the holes as with ones."""
    if all(value.holes is None for value in inputs.values()):
        return compute(inputs)

    def filled(value: Value, filler: int) -> Value:
        if value.holes is None:
            return value
        return Value(value.data.masked_fill(value.holes, filler), value.trust)

    low, high = (
        compute({key: filled(value, filler) for key, value in inputs.items()}) for filler in (0, 1)
    )
    return [
        one and other and one._replace(holes=one.data != other.data)
        for one, other in zip(low, high, strict=True)
    ]


def _has_floats(args: tuple[Any, ...]) -> bool:
    return any(tensor.is_floating_point() for tensor in tensors_in(args))


def _is_gradient(tensor: Tensor) -> bool:
    """Whether autograd's own code made it, and not a recomputation or a hook in Python.

    Autograd adds in place only to a storage that nothing else refers to, as a mirror would.
    """
    if not (tensor.is_floating_point() and private.in_backward()):
        return False
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame.f_code.co_filename == __file__ or frame.f_code.co_name == "_engine_run_backward"


def _draw(call: Callable[[], Any], arguments: list[Any], output: Tensor) -> Any:
    """Random values that follow the device's generator, so that a recomputation repeats them."""
    default = torch.cuda.default_generators[output.device.index]
    generator = next((arg for arg in arguments if isinstance(arg, torch.Generator)), default)
    host = torch.default_generator
    state = host.get_state()
    host.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
    try:
        return call()
    finally:
        host.set_state(state)


class _Kernel:
    def __init__(self, name: str, follower: Follower) -> None:
        self._name = name
        self._follower = follower

    @cached_property
    def _known(self) -> tuple[Operation, Callable[..., Any]]:
        op = Operation(self._name)
        return op, self._follower.handler_for(op.name)

    def __call__(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        op, handle = self._known
        keys = keys.remove(BACKEND_SELECT)
        try:
            with without_overrides():
                if keys.highestPriorityTypeId() != CUDA:
                    return _real(op, keys, op.wrap_numbers(args, for_host=True), kwargs)
                run = partial(_real, op, keys, op.wrap_numbers(args, for_host=False), kwargs)
                return handle(op, run, args, kwargs)
        except Exception as error:
            frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
            if _real.__code__ not in frames:
                self._follower.on_fault(error)
            # Our frames would keep the operation's tensors for as long as the script keeps this.
            error.__traceback__ = None
            raise


def _real(op: Operation, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op.redispatch(keys, *args, **kwargs)
