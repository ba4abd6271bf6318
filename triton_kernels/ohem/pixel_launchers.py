"""Chooses the tiles and grids of the cross-entropy kernels."""

import math
from typing import Any

import triton

from fastdenoise._runtime.layouts import get_memory_order
from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.ohem.constants import PixelProblem

from ..common import (
    VECTOR_BYTES,
    add_kernel,
    get_index_type,
    get_warp_size,
    round_down_to_power_of_2,
)
from .pixels import (
    interleaved_gradients_kernel,
    interleaved_losses_kernel,
    planar_gradients_kernel,
    planar_losses_kernel,
)

THREAD_COUNT = 128
MIN_PLANAR_PIXELS = 4  # for each thread
INTERLEAVED_STEPS = 4  # vectors that a thread has in flight


def _describe_problem(builder: PlanBuilder, problem: PixelProblem) -> dict[str, Any]:
    problem = problem._replace(logits=builder.make_dense(problem.logits, get_memory_order(problem.logits)))
    size, max_vector_size = problem.logits.numel(), VECTOR_BYTES // problem.dtype.itemsize
    # The tile of the last program counts.
    index_type = get_index_type(size + THREAD_COUNT * problem.class_count)
    arguments = problem._asdict() | {"CLASSES": problem.class_count, "INDEX": index_type}
    arguments["SMOOTHS"] = problem.label_smoothing > 0
    arguments["num_warps"] = THREAD_COUNT // get_warp_size()
    if problem.pixel_count > 1:
        vector_size = math.gcd(problem.pixel_count, max_vector_size)
        return arguments | {"VECTOR": vector_size, "PIXELS": THREAD_COUNT * max(vector_size, MIN_PLANAR_PIXELS)}
    vector_size = min(max_vector_size, round_down_to_power_of_2(problem.class_count))
    return arguments | {"pixel_count": problem.image_count, "VECTOR": vector_size, "HAS_TAIL": size % vector_size != 0}


def _count_planar_programs(problem: PixelProblem, arguments: dict[str, Any]) -> int:
    return problem.image_count * triton.cdiv(problem.pixel_count, arguments["PIXELS"])


def plan_pixel_losses(builder: PlanBuilder, problem: PixelProblem, ignore_index: int, losses: TensorSpec) -> None:
    arguments = _describe_problem(builder, problem)
    arguments |= {"ignore_index": ignore_index, "losses": losses}
    if problem.pixel_count > 1:
        return add_kernel(builder, planar_losses_kernel, _count_planar_programs(problem, arguments), arguments)
    vector_size = arguments["VECTOR"]
    max_lead = vector_size - math.gcd(problem.class_count, vector_size)
    vector_count = triton.cdiv(max_lead + problem.class_count, vector_size)
    lane_count = min(round_down_to_power_of_2(max(vector_count // INTERLEAVED_STEPS, 1)), THREAD_COUNT)
    step_count, tile_pixels = triton.cdiv(vector_count, lane_count), THREAD_COUNT // lane_count
    arguments |= {"PIXELS": tile_pixels, "LANES": lane_count, "STEPS": step_count}
    arguments["UNROLL"] = step_count if step_count <= 2 * INTERLEAVED_STEPS else INTERLEAVED_STEPS
    return add_kernel(builder, interleaved_losses_kernel, triton.cdiv(problem.image_count, tile_pixels), arguments)


def plan_pixel_gradients(
    builder: PlanBuilder, problem: PixelProblem,
    grad_output: TensorSpec, kept: TensorSpec, kept_count: TensorSpec, grad_logits: TensorSpec,
) -> None:  # fmt: skip
    arguments = _describe_problem(builder, problem)
    arguments |= {"grad_output": grad_output, "kept": kept, "kept_count": kept_count, "grad_logits": grad_logits}
    if problem.pixel_count > 1:
        return add_kernel(builder, planar_gradients_kernel, _count_planar_programs(problem, arguments), arguments)
    arguments["VECTOR_COUNT"] = 2 * THREAD_COUNT
    program_count = triton.cdiv(problem.logits.numel(), arguments["VECTOR_COUNT"] * arguments["VECTOR"])
    return add_kernel(builder, interleaved_gradients_kernel, program_count, arguments)
