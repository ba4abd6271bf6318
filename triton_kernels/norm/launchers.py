"""Plans the kernels. Operands are dense. `add_exchange` adds the collective between pooling and applying."""

from collections.abc import Callable
from typing import Any

import torch

from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.norm.constants import BackwardOperands, Coefficients, Gradients, Operands, Problem, Results

from ..common import add_kernel, get_index_type
from . import launch_config
from .backward_kernels import input_gradient_kernel, merge_sums_kernel, sum_chunks_kernel, total_gradients_kernel
from .forward_kernels import measure_chunks_kernel, merge_moments_kernel, normalize_kernel, pool_statistics_kernel


def _describe_problem(problem: Problem) -> dict[str, Any]:
    # Masked planes of the last block count, and a buffer of statistics holds up to four values for each plane.
    plane_count = problem.batch_size * problem.channel_count + launch_config.MAX_BLOCK_PLANES
    return problem._asdict() | {
        "MIXTURE": problem.mixture,
        "USES_BATCH": problem.uses_batch_statistics,
        "ACTIVATION": problem.activation,
        "GROUPS": problem.group_count,
        "CORRECTION": problem.correction,
        "POINTS": problem.plane_size == 1,
        "INDEX": get_index_type(plane_count * max(problem.plane_size, 8)),
    }


def _plan_reduction(
    builder: PlanBuilder, problem: Problem, arguments: dict[str, Any], reducing_kernel: Any, merging_kernel: Any
) -> dict[str, Any]:
    """Returns the pooling kernel's `partials`, `chunk_count` and `chunk_size`."""

    def add_partials(chunk_count: int) -> TensorSpec:
        return builder.add_temporary((2, problem.batch_size, chunk_count, problem.channel_count), dtype)

    dtype: torch.dtype = arguments["statistics"].dtype
    one_chunk = {"chunk_count": 1, "chunk_size": problem.plane_size}
    if problem.plane_size == 1:
        return one_chunk | {"partials": arguments["input"]}
    reducing = launch_config.select_reducing_config(problem)
    chunks = {name: reducing.arguments[name] for name in one_chunk}
    chunks["partials"] = add_partials(chunks["chunk_count"])
    add_kernel(builder, reducing_kernel, reducing.program_count, arguments | reducing.arguments | chunks)
    if not (merging := launch_config.select_merging_config(problem, chunks["chunk_count"])):
        return chunks
    merged = add_partials(1)
    add_kernel(
        builder, merging_kernel, merging.program_count, arguments | merging.arguments | chunks | {"merged": merged}
    )
    return one_chunk | {"partials": merged}


def plan_forward(
    builder: PlanBuilder, problem: Problem, coefficients: Coefficients,
    operands: Operands[TensorSpec], results: Results[TensorSpec], add_exchange: Callable[[], None] | None,
) -> None:  # fmt: skip
    arguments = _describe_problem(problem) | coefficients._asdict() | operands._asdict() | results._asdict()
    chunks = _plan_reduction(builder, problem, arguments, measure_chunks_kernel, merge_moments_kernel)
    pooling = launch_config.select_pooling_config(problem, chunks["chunk_count"])
    add_kernel(builder, pool_statistics_kernel, pooling.program_count + 1, arguments | pooling.arguments | chunks)
    if add_exchange:
        add_exchange()
    applying = launch_config.select_applying_config(problem)
    add_kernel(builder, normalize_kernel, applying.program_count, arguments | applying.arguments)


def plan_backward(
    builder: PlanBuilder, problem: Problem, operands: BackwardOperands[TensorSpec], totals: TensorSpec,
    gradients: Gradients[TensorSpec], add_exchange: Callable[[], None] | None,
) -> None:  # fmt: skip
    arguments = _describe_problem(problem) | operands._asdict() | gradients._asdict()
    weight_grads = builder.add_temporary((problem.batch_size * problem.group_count, 4), totals.dtype)
    arguments |= {"totals": totals, "weight_grads": weight_grads}
    chunks = _plan_reduction(builder, problem, arguments, sum_chunks_kernel, merge_sums_kernel)
    pooling = launch_config.select_pooling_config(problem, chunks["chunk_count"])
    add_kernel(builder, total_gradients_kernel, pooling.program_count, arguments | pooling.arguments | chunks)
    if add_exchange:
        add_exchange()
    applying = launch_config.select_applying_config(problem)
    if gradients.grad_residual:
        arguments |= {"grad_output": gradients.grad_residual, "ACTIVATION": None}
    add_kernel(builder, input_gradient_kernel, 1 + applying.program_count, arguments | applying.arguments)
