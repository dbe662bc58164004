"""What one overload of an operation reads and writes."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import private

FILLS = {"fill_", "zero_"}
OVERWRITES = FILLS | {"copy_", "random_", "uniform_", "normal_", "bernoulli_", "exponential_"}
# Besides the pointwise ones, these give one value out for one value in.
KEEPS_ONE_VALUE = FILLS | {"copy_", "any", "all"}
_WIDEST = {int: torch.int64, float: torch.float64, bool: torch.bool, complex: torch.complex128}


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) is list:
            yield from tensors_in(value)


def results_in(result: Any) -> list[Tensor]:
    return list(tensors_in(result if type(result) is tuple else [result]))


@functools.cache
def _one(dtype: torch.dtype) -> Tensor:
    return torch.ones((), dtype=dtype, device="cpu")


class Operation:
    def __init__(self, overload: str) -> None:
        self.overload = overload
        self.name = overload.partition("::")[2].partition(".")[0]
        self.call, self.redispatch = private.operation(overload)
        schema = private.schema_of(overload)
        self.names = [argument.name for argument in schema.arguments]
        self.returns = [result.name for result in schema.returns]
        written = [arg for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
        self.written = [argument.name for argument in written]
        if "batch_norm" in self.name:
            self.written += [name for name in self.names if name.startswith("running_")]
        # GradScaler finds no overflow, and so takes every step.
        if self.name == "_amp_foreach_non_finite_check_and_unscale_":
            self.written.remove("found_inf")
        # What these held before does not matter.
        self.overwritten = {arg.name for arg in written if arg.is_out or self.name in OVERWRITES}
        self.tensor_positions = [
            position
            for position, argument in enumerate(schema.arguments)
            if str(argument.type) == "Tensor" and not argument.kwarg_only
        ]
        self.is_random = torch.Tag.nondeterministic_seeded in self.call.tags
        is_pointwise = torch.Tag.pointwise in self.call.tags and not self.is_random
        self.keeps_one_value = is_pointwise or self.name in KEEPS_ONE_VALUE

    def wrap_numbers(self, args: tuple[Any, ...], *, on_device: bool) -> tuple[Any, ...]:
        """Torch hands us a number where it had wrapped one as a tensor, and takes only a tensor.

        Ours must promote the other operand just as the number would.
        """
        for position in self.tensor_positions:
            if (widest := _WIDEST.get(type(number := args[position]))) is not None:
                other = next(tensors_in(args), _one(widest))
                dtype = torch.result_type(other, number)
                if on_device:
                    wrapped = _one(dtype)
                else:
                    wrapped = torch.tensor(number, dtype=widest, device="cpu")
                    if not other.dim() or dtype != other.dtype:
                        wrapped = wrapped.to(dtype)
                args = (*args[:position], wrapped, *args[position + 1 :])
        return args
