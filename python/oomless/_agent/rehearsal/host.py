"""Repeats an operation on the host, with the values that its inputs are known to have."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .mirrors import Trust, Value, is_small
from .operation import Operation, results_in, tensors_in

# Each input's value, by the id of its tensor.
Inputs = dict[int, Value]
# `mask[places] = value` is one of these, by the version of torch.
MARKS = {"_index_put_impl_", "index_fill_"}


def _convolve(data: Tensor, kernel: Tensor, *settings: Any) -> Tensor:
    padding, stride, dilation, groups = settings[:4]
    none = [0] * len(stride)
    return torch.convolution(data, kernel, None, stride, padding, dilation, False, none, groups)


def _convolve_depthwise(data: Tensor, kernel: Tensor, _size: Any, *settings: Any) -> Tensor:
    bias, stride, padding, dilation = settings
    return torch.conv2d(data, kernel, bias, stride, padding, dilation, data.shape[1])


# The CPU has these under other names. Masks are shortened and widened with them.
OTHER_NAMES: dict[str, Callable[..., Tensor]] = {
    "aten::cudnn_convolution": _convolve,
    "aten::_conv_depthwise2d": _convolve_depthwise,
}


class Call(NamedTuple):
    """An operation that has run on the device."""

    op: Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The arguments that it wrote to. `outputs` is these, and then the tensors that it made.
    written: list[Tensor]
    outputs: list[Tensor]


def repeat(call: Call, inputs: Inputs) -> list[Value | None]:
    """The value of each output."""
    if all(value.holes is None for value in inputs.values()):
        return _repeat(call, inputs)
    # A result is known wherever it is the same with zeros in the holes as with ones.
    low, high = (
        _repeat(call, {key: _filled(value, filler) for key, value in inputs.items()})
        for filler in (0, 1)
    )
    return [
        one and other and one._replace(holes=one.data != other.data)
        for one, other in zip(low, high, strict=True)
    ]


def _filled(value: Value, filler: int) -> Value:
    if value.holes is None:
        return value
    return Value(value.data.masked_fill(value.holes, filler), value.trust)


def _repeat(call: Call, inputs: Inputs) -> list[Value | None]:
    op, args, kwargs, written, outputs = call
    arguments = [*args, *kwargs.values()]
    tensors = list(tensors_in(arguments))
    is_one_value = op.keeps_one_value and not any(each.data.dim() for each in inputs.values())
    if not is_one_value and not all(map(is_small, [*tensors, *outputs])):
        return [None] * len(outputs)
    if op.name in ("any", "all") and is_one_value:
        only = inputs[id(args[0])]
        return [Value(only.data.bool(), only.trust)]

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
        if type(argument) is list:
            return [hosts.get(id(item), item) for item in argument]
        return None if isinstance(argument, torch.Generator) else hosts.get(id(argument), argument)

    run = partial(
        OTHER_NAMES.get(op.overload, op.call),
        *op.wrap_numbers(tuple(map(to_host, args)), on_device=False),
        **{name: to_host(argument) for name, argument in kwargs.items()},
    )
    result = _draw(run, arguments, outputs[0]) if op.is_random else run()
    results = [hosts[id(tensor)] for tensor in written]
    if len(outputs) > len(written):
        results += results_in(result)
    trust = min((value.trust for value in inputs.values()), default=Trust.KNOWN)
    if trust is Trust.GUESSED and op.name in MARKS and _only_places_are_guessed(args, inputs):
        trust = Trust.PLACED
    return [
        Value(data, trust) if is_one_value or data.shape == output.shape else None
        for data, output in zip(results, outputs, strict=True)
    ]


def _only_places_are_guessed(args: tuple[Any, ...], inputs: Inputs) -> bool:
    """As when a detector marks a sample of its proposals. Places that repeat would mark too few."""
    target, *others = tensors_in(args)
    guessed = [tensor for tensor in others if inputs[id(tensor)].trust is Trust.GUESSED]
    if inputs[id(target)].trust is Trust.GUESSED or guessed[0] is not others[0] or len(guessed) > 1:
        return False
    places = inputs[id(guessed[0])].data
    return places.dtype is torch.int64 and len(torch.unique(places)) == guessed[0].numel()


def _draw(run: Callable[[], Any], arguments: list[Any], output: Tensor) -> Any:
    """Random values that follow the device's generator, so that a recomputation repeats them."""
    default = torch.cuda.default_generators[output.device.index]
    generator = next((arg for arg in arguments if isinstance(arg, torch.Generator)), default)
    host = torch.default_generator
    state = host.get_state()
    host.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
    try:
        return run()
    finally:
        host.set_state(state)
