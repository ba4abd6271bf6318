"""Reduces tensors of any rank and strides to the few axes that a kernel iterates over.

Beside the tensors, three counters have strides as if they were tensors:

    site     numbers the positions that get their own random words: logical elements, or pixels
    line     the sensor row, or the channel of a pixel
    column   the position within a row, which only the GPU kernels need

A row is the innermost axis. Along it the site counts up by one and the line stays the same.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastdenoise.noise.constants import MAX_LEVELS, MODELS, get_pixel_shape

# As Operand in csrc/noise/job.h. x and the levels come first.
GRAD, OUTPUT, SITE, LINE, COLUMN = range(1 + MAX_LEVELS, 6 + MAX_LEVELS)
MAX_RANK = 8
MAX_INPUT_RANK = MAX_RANK - 2  # splitting the channels and adding a row can each add an axis

Ints = tuple[int, ...]
Form = tuple[Ints, Ints, torch.dtype]
"""A tensor's shape, strides and dtype."""


class Axis(NamedTuple):
    size: int
    strides: Ints
    """One for each operand."""


class IterationPlan(NamedTuple):
    """All that a kernel needs apart from addresses and numbers."""

    model: str
    draws: int
    elements: int
    grad_draw_stride: int
    axes: tuple[Axis, ...]
    row: Axis
    input_dtypes: tuple[torch.dtype | None, ...]
    output_dtypes: tuple[torch.dtype | None, ...]

    @property
    def levels(self) -> int:
        return len(MODELS[self.model].levels)

    @property
    def backward(self) -> bool:
        return self.input_dtypes[GRAD] is not None

    @property
    def rows_start_on_quads(self) -> bool:
        return all(axis.strides[SITE] % 4 == 0 for axis in self.axes if axis.strides[COLUMN] == 0)


def _broadcast_strides(shape: Ints, strides: Ints, rank: int) -> Ints:
    kept = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return ((0,) * rank + kept)[-rank:]


def _compute_counting_strides(shape: Ints) -> Ints:
    return tuple(0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def _merge_axes(axes: Sequence[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        elif axis.size > 1:
            merged.append(axis)
    return merged


def create_iteration_plan(
    model: str,
    draws: int,
    planes_per_row: int,
    inputs: Sequence[Form | None],
    output_strides: Ints,
    output_dtypes: tuple[torch.dtype | None, ...],
) -> IterationPlan:
    """`inputs` are x, the levels and the gradient. A draw axis, if there is one, leads the strides."""
    assert inputs[0] is not None
    shape = (1,) * (3 - len(inputs[0][0])) + tuple(inputs[0][0])
    rank = len(shape)
    x_rank = len(inputs[0][0])
    grad = inputs[GRAD]
    grad_draw_stride = grad[1][0] if grad is not None and draws > 1 else 0

    def drop_draw_axis(values: Ints) -> Ints:
        return tuple(values[max(0, len(values) - x_rank) :])

    tensors = [((), ()) if tensor is None else tensor[:2] for tensor in inputs]
    tensors.append((inputs[0][0], output_strides))
    strides = [_broadcast_strides(drop_draw_axis(sizes), drop_draw_axis(steps), rank) for sizes, steps in tensors]
    per_pixel = MODELS[model].per_pixel
    strides.append(_compute_counting_strides(get_pixel_shape(shape) if per_pixel else shape))
    if model == "sensor":
        strides.append(_compute_counting_strides((*shape[:-3], shape[-3] // planes_per_row, shape[-2], 1)))
    else:
        strides.append((0,) * (rank - 3) + (int(per_pixel), 0, 0))
    axes = [Axis(size, (*operands, 0)) for size, *operands in zip(shape, *strides, strict=True)]

    channels = axes[-3]
    groups = tuple(stride * (1 if i == LINE else planes_per_row) for i, stride in enumerate(channels.strides))
    if planes_per_row > 1:
        planes = (*channels.strides[:LINE], 0, 0)
        axes[-3:-2] = Axis(channels.size // planes_per_row, groups), Axis(planes_per_row, planes)

    axes = _merge_axes([axis for axis in axes if axis.size > 1])
    if not axes or axes[-1].strides[SITE:COLUMN] != (1, 0):
        axes.append(Axis(1, (*(axes[-1].strides[:SITE] if axes else (0,) * SITE), 1, 0, 0)))
    row = axes[-1] = Axis(axes[-1].size, (*axes[-1].strides[:COLUMN], 1))
    input_dtypes = tuple(None if tensor is None else tensor[2] for tensor in inputs)
    return IterationPlan(
        model, draws, math.prod(shape), grad_draw_stride, tuple(axes), row, input_dtypes, output_dtypes
    )


def group_into_quads(iteration: IterationPlan) -> IterationPlan:
    """For a GPU: rows count quads of four sites, and axes are sorted so that neighbors write together."""
    slack = 0 if iteration.rows_start_on_quads else 3
    quads = Axis((iteration.row.size + slack + 3) // 4, tuple(4 * stride for stride in iteration.row.strides))
    axes = sorted(iteration.axes, key=lambda axis: axis.strides[OUTPUT])
    return iteration._replace(axes=tuple(quads if axis is iteration.row else axis for axis in axes))
