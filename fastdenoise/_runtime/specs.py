"""What planning sees in place of a call's operands and results, so that a plan cannot hold on to a tensor.

A plan's steps get one tuple of values: the operands, the results, the workspace and the execution resource. A spec
names one of those by its index, the slot. csrc/common/patches.h reads the same attributes.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

Values = tuple[Any, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class ScalarSpec:
    """A number that may change from call to call. With `item`, an element of the list in the slot."""

    slot: int
    item: int = -1

    def select_item(self, item: int) -> "ScalarSpec":
        return ScalarSpec(self.slot, item)

    def resolve(self, values: Values) -> Any:
        return values[self.slot] if self.item < 0 else values[self.slot][self.item]


@dataclasses.dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor's form, and its address as a byte offset from the tensor in a slot."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    byte_offset: int = 0

    @overload
    def stride(self) -> tuple[int, ...]: ...
    @overload
    def stride(self, axis: int) -> int: ...
    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def numel(self) -> int:
        return math.prod(self.shape)

    def get_extent(self) -> int:
        """The offset of the last element, plus one."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def permute(self, order: Sequence[int]) -> "TensorSpec":
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def expand(self, shape: Sequence[int]) -> "TensorSpec":
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return dataclasses.replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(strides)) + (*strides,))

    def resolve(self, values: Values) -> Tensor:
        """The tensor itself, or a view of it that autograd does not track."""
        base: Tensor = values[self.slot]
        if not self.byte_offset and (base.dtype, base.shape, base.stride()) == (self.dtype, self.shape, self.strides):
            return base
        base = base.detach().view(self.dtype)
        offset = base.storage_offset() + self.byte_offset // self.dtype.itemsize
        return base.as_strided(self.shape, self.strides, offset)


def create_spec(slot: int, value: Any) -> Any:
    if isinstance(value, Tensor):
        return TensorSpec(slot, tuple(value.shape), value.stride(), value.dtype)
    return None if value is None else ScalarSpec(slot)


def resolve_argument(argument: Any, values: Values) -> Any:
    """The value of a spec in one call. Any other argument is a constant."""
    return argument.resolve(values) if isinstance(argument, (TensorSpec, ScalarSpec)) else argument
