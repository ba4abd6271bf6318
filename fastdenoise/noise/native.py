"""Plans the C++ and the CUDA C++ kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from fastdenoise import _native
from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.noise.constants import MAX_LEVELS
from fastdenoise.noise.layout import COLUMN, MAX_RANK, Axis, IterationPlan, group_into_quads

MAX_KERNEL_OFFSET = 2**31


def plan_sampling(
    builder: PlanBuilder, iteration: IterationPlan, operands: Any,
    inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec | None],
) -> None:  # fmt: skip
    iteration = iteration if builder.backend == "cpu" else group_into_quads(iteration)
    axes = [*iteration.axes, *[Axis(1, (0,) * (COLUMN + 1))] * (MAX_RANK - len(iteration.axes))]
    *numbers, low, high = map(operands.numbers.select_item, range(MAX_LEVELS + 2))
    job = {
        "model": iteration.model,
        "backward": iteration.backward,
        "draws": iteration.draws,
        "elements": iteration.elements,
        "grad_draw_stride": iteration.grad_draw_stride,
        "rank": len(iteration.axes),
        "row_length": iteration.row.size,
        "sizes": [axis.size for axis in axes],
        "strides": [axis.strides for axis in axes],
        "steps": iteration.row.strides,
        "input_dtypes": [dtype or torch.float32 for dtype in iteration.input_dtypes],
        "output_dtypes": [dtype or torch.float32 for dtype in iteration.output_dtypes],
        "key_pointer": operands.key_tensor,
        "key": operands.key,
        "inputs": inputs,
        "outputs": outputs,
        "numbers": numbers,
        "low": low,
        "high": high,
    }
    if builder.backend == "cpu":
        builder.add_cpu_kernel("noise", "sample", job=job)
    else:
        sample = _native.load_cuda_kernels("noise").sample_on_device
        builder.add_step(
            sample(job=job, device=builder.device.index or 0, stream=builder.resource, max_offset=MAX_KERNEL_OFFSET)
        )
