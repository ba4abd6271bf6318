"""The gradient of the mean of the kept losses."""

import triton
import triton.language as tl

from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.ohem.constants import LossBackwardOperands

from ..common import add_kernel, jit_for_any_size

BLOCK = tl.constexpr(2048)


@jit_for_any_size
def loss_gradients_kernel(
    kept_ptr: tl.tensor, kept_count_ptr: tl.tensor, grad_output_ptr: tl.tensor, grad_losses_ptr: tl.tensor,
    size: tl.tensor,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * BLOCK
    index, scale = first + tl.arange(0, BLOCK), tl.load(grad_output_ptr) / tl.maximum(tl.load(kept_count_ptr), 1)
    if first + BLOCK <= size:  # without a mask, the accesses are vectors
        tl.store(grad_losses_ptr + index, tl.where(tl.load(kept_ptr + index), scale, 0.0))
    else:
        tl.store(
            grad_losses_ptr + index, tl.where(tl.load(kept_ptr + index, index < size, 0), scale, 0.0), index < size
        )


def plan_loss_gradients(
    builder: PlanBuilder, operands: LossBackwardOperands[TensorSpec], grad_losses: TensorSpec
) -> None:
    arguments = operands._asdict() | {"grad_losses": grad_losses, "size": grad_losses.numel()}
    add_kernel(builder, loss_gradients_kernel, triton.cdiv(grad_losses.numel(), BLOCK.value), arguments)
