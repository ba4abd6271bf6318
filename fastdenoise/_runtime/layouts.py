"""Memory layouts, of tensors and of their specs. An order lists the axes from the outermost to the innermost."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdenoise._runtime.specs import TensorSpec


def is_channels_last(tensor: Tensor | TensorSpec) -> bool:
    """Also true for a crop of a channels-last tensor. False where both dense layouts are the same."""
    return tensor.stride(1) == 1 and tensor.shape[1] > 1 and any(size > 1 for size in tensor.shape[2:])


def is_transposed(images: Tensor | TensorSpec) -> bool:
    """Whether the columns of each plane are adjacent in memory, as after `torch.rot90`."""
    return not is_channels_last(images) and images.stride(2) == 1 and images.stride(3) > 1 and images.shape[2] > 1


def get_dense_order(rank: int, has_inner_channels: bool) -> tuple[int, ...]:
    """The order of the channels-last or the contiguous layout."""
    return (0, *range(2, rank), 1) if has_inner_channels else tuple(range(rank))


def get_memory_order(tensor: Tensor | TensorSpec) -> tuple[int, ...]:
    """The order of the contiguous or the channels-last layout, whichever is nearer to the tensor's."""
    return get_dense_order(len(tensor.shape), is_channels_last(tensor))


def compute_dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, size = [1] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], size = size, size * max(shape[axis], 1)
    return tuple(strides)


def is_dense(spec: TensorSpec, order: Sequence[int] | None = None) -> bool:
    axes = zip(spec.shape, spec.strides, compute_dense_strides(spec.shape, order), strict=True)
    return not spec.numel() or all(size == 1 or stride == expected for size, stride, expected in axes)


def merge_axes(spec: TensorSpec, order: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs that visit the axes in `order`."""
    merged: list[tuple[int, int]] = []
    for size, stride in ((spec.shape[axis], spec.stride(axis)) for axis in order if spec.shape[axis] > 1):
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged


def create_dense_like(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(tensor.shape, tuple(order), dtype=tensor.dtype, device=tensor.device)
