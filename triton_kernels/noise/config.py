"""Selects the grid and the fixed kernel arguments for an iteration plan in quads (fastdenoise/noise/layout.py)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastdenoise.noise.layout import IterationPlan

from ..common import get_index_type, get_warp_size, limit_registers
from .indexing import COLUMN, GRAD, OUTPUT, SITE, encode_divisor, encode_integer
from .tiles import BROADCAST, NUMBER, STRIDED, TILE_ALIGNMENT, VECTOR

# (quads, warps) of a program; flat blocks grow with warps of over 32 threads. They need two warps or more:
# within one, tl.gather is a chain of shuffles.
FLAT_BLOCKS = ((512, 4), (256, 2), (128, 2))
QUAD_BLOCK = (256, 4)
# Quads for each thread of a Poisson model's single warp. At most 4: the pending bits must be exact in float32.
POISSON_LANE_QUADS = 2
POISSON_MAX_REGISTERS = 255
# With more interleaved channels, a warp's accesses to quad tiles cover whole sectors too.
MAX_FLAT_CHANNELS = 16
# Used fractions of a flat tile. The largest block that reaches the target is selected, and none below the minimum.
TARGET_UTILIZATION, MIN_UTILIZATION = 0.85, 0.5

_POISSON_MODELS = ("poisson_gaussian", "sensor")
_INTERPRETER_MAX_BLOCK = 1 << 16  # its time is proportional to the number of programs
_OPERANDS = range(COLUMN.value + 1)


class LaunchConfig(NamedTuple):
    program_count: int
    arguments: dict[str, Any]
    """The kernel's parameters from `quad_count` on, and Triton's launch options."""


class _Tiling(NamedTuple):
    program_count: int
    sizes: tuple[int, ...]
    strides: list[tuple[int, ...]]
    """For each operand: a stride for each of `sizes`, the step along the row, and the step between channels."""
    is_vector: list[bool]
    """For each operand, whether each vector of the first draw is consecutive and starts at a multiple of WIDTH."""
    arguments: dict[str, Any]


def _are_multiples(values: Sequence[int], factor: int) -> bool:
    return all(value % factor == 0 for value in values)


def _select_quad_block(plan: IterationPlan, quad_count: int) -> dict[str, int]:
    is_double = plan.input_dtypes[0] == torch.float64
    if triton.knobs.runtime.interpret:
        block = min(triton.next_power_of_2(max(quad_count // 2, 4)), _INTERPRETER_MAX_BLOCK)
        return {"BLOCK": block, "LANE_QUADS": POISSON_LANE_QUADS}
    if plan.model not in _POISSON_MODELS:
        return {"BLOCK": QUAD_BLOCK[0], "num_warps": QUAD_BLOCK[1]}
    # One warp leaves its loops without a barrier.
    lane_quads = 1 if is_double else POISSON_LANE_QUADS
    options = {"num_warps": 1, **limit_registers(POISSON_MAX_REGISTERS)}
    return {"BLOCK": get_warp_size() * lane_quads, "LANE_QUADS": lane_quads, **options}


def _create_quad_tiling(plan: IterationPlan) -> _Tiling:
    sizes = tuple(axis.size for axis in plan.axes)
    strides = [(*(axis.strides[i] for axis in plan.axes), plan.row.strides[i], 0) for i in _OPERANDS]
    has_whole_quads = plan.rows_start_on_quads and plan.row.size % 4 == 0
    is_vector = [has_whole_quads and step == 1 and _are_multiples(outer, 4) for *outer, step, _ in strides]
    arguments = {"WIDTH": 4, "WHOLE_QUADS": has_whole_quads, **_select_quad_block(plan, math.prod(sizes))}
    return _Tiling(triton.cdiv(math.prod(sizes), arguments["BLOCK"]), sizes, strides, is_vector, arguments)


def _create_flat_tiling(plan: IterationPlan) -> _Tiling | None:
    """Returns None if the output has no long segments."""
    row_axis = next(index for index, axis in enumerate(plan.axes) if axis.strides[COLUMN.value])
    inner_axes, outer_axes = plan.axes[:row_axis], plan.axes[row_axis + 1 :]
    channel_count, channel_steps = inner_axes[0] if inner_axes else (1, (0,) * len(_OPERANDS))
    if len(inner_axes) > 1 or channel_count > MAX_FLAT_CHANNELS:
        return None
    strides = [(0, *(axis.strides[i] for axis in outer_axes), plan.row.strides[i], channel_steps[i]) for i in _OPERANDS]
    output_strides = strides[OUTPUT.value]
    if output_strides[-2:] != (channel_count, len(inner_axes)):
        return None

    def is_congruent_to_output(operand: int, modulus: int) -> bool:
        differences = [own - output for own, output in zip(strides[operand], output_strides, strict=True)]
        return not any(differences[-2:]) and _are_multiples(differences, modulus)

    # Tiles start at aligned output offsets, so they are aligned in each operand that is congruent to the output.
    width = 4 if plan.input_dtypes[0] in (torch.float32, torch.float64) else 8
    is_vector = [is_congruent_to_output(operand, width) for operand in _OPERANDS]
    needs_gather = not is_congruent_to_output(SITE.value, 4)
    alignment, segment_length = TILE_ALIGNMENT.value, plan.row.size * channel_count
    padding = 0 if _are_multiples(output_strides[:-2], alignment) else alignment - 1
    if triton.knobs.runtime.interpret:
        blocks = [(_INTERPRETER_MAX_BLOCK >> shift, 1) for shift in range(10)]
    else:
        blocks = [(block * get_warp_size() // 32, warp_count) for block, warp_count in FLAT_BLOCKS]
    for block, warp_count in blocks:  # noqa: B007
        # Gathering spares one quad of each channel, for the sites before the tile and a column that it ends within.
        length = 4 * (block // channel_count - needs_gather) * channel_count // alignment * alignment
        tile_count = triton.cdiv(segment_length + padding, length)
        if (utilization := segment_length / (tile_count * length)) >= TARGET_UTILIZATION:
            break
    if utilization < MIN_UTILIZATION:
        return None
    sizes = (tile_count, *(axis.size for axis in outer_axes))
    arguments = {"BLOCK": block, "WIDTH": width, "CHANNELS": channel_count, "LENGTH": length, "GATHER": needs_gather}
    return _Tiling(math.prod(sizes), sizes, strides, is_vector, {**arguments, "num_warps": warp_count})


def _select_access_kind(plan: IterationPlan, tiling: _Tiling, operand: int, draw_stride: int) -> int:
    if operand != OUTPUT.value:
        if plan.input_dtypes[operand] is None:
            return NUMBER.value
        if not any(tiling.strides[operand][-2:]):
            return BROADCAST.value
    is_vector = tiling.is_vector[operand] and draw_stride % tiling.arguments["WIDTH"] == 0
    return VECTOR.value if is_vector else STRIDED.value


def select_launch_config(plan: IterationPlan) -> LaunchConfig:
    # The Poisson models are bound by arithmetic, and their random numbers depend on x.
    tiling = (plan.model not in _POISSON_MODELS and _create_flat_tiling(plan)) or _create_quad_tiling(plan)
    has_output_draws = plan.draws > 1 and not plan.backward
    draw_strides = {GRAD.value: plan.grad_draw_stride, OUTPUT.value: plan.elements if has_output_draws else 0}
    quad_count = math.prod(axis.size for axis in plan.axes)
    max_offset = max(
        sum(axis.size * axis.strides[i] for axis in plan.axes) + plan.draws * draw_strides.get(i, 0) for i in _OPERANDS
    )
    distinct_strides = list(dict.fromkeys(tiling.strides))
    arguments = {
        "quad_count": quad_count,
        "row_length": plan.row.size,
        "draws": tuple(map(encode_integer, (plan.draws - 1, *draw_strides.values()))),
        "divisors": tuple(map(encode_divisor, tiling.sizes[:-1])),
        "distinct_strides": tuple(tuple(map(encode_integer, strides)) for strides in distinct_strides),
        "STRIDE_INDICES": tuple(map(distinct_strides.index, tiling.strides)),
        "KINDS": tuple(_select_access_kind(plan, tiling, i, draw_strides.get(i, 0)) for i in range(OUTPUT.value + 1)),
        "MODEL": plan.model,
        "REAL": tl.float64 if plan.input_dtypes[0] == torch.float64 else tl.float32,
        "INDEX": get_index_type(max(max_offset, quad_count)),
        **{"CHANNELS": 0, "LENGTH": 0, "GATHER": False, "WHOLE_QUADS": False, "LANE_QUADS": 1},
    }
    return LaunchConfig(tiling.program_count, arguments | tiling.arguments)
