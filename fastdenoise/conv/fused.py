"""The private ops: their results and their autograd. Their callers pass float32 CPU tensors that are not empty."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdenoise._runtime.entry_points import compute_differentiable_gradients
from fastdenoise._runtime.layouts import create_dense_like, get_memory_order
from fastdenoise._runtime.op import Op
from fastdenoise._runtime.plan import Plan, PlanBuilder
from fastdenoise._torch_internals import has_direct_memory_access
from fastdenoise.conv import memory, native, reference
from fastdenoise.conv.constants import (
    CHANNELS_LAST,
    TAP_COUNTS,
    BackwardOperands,
    BackwardSettings,
    Gradients,
    Operands,
    Results,
    Settings,
)


def compute_output_shape(input: Any, weight: Any, kind: str) -> tuple[int, int, int, int]:
    (batch_size, _, height, width), channel_count = input.shape, weight.shape[0]
    if kind == "upsample":
        return batch_size, channel_count // 4, 2 * height, 2 * width
    if kind == "conv3x3_glu":
        return batch_size, channel_count // 2, height, width
    stride = 2 if kind == "downsample" else 1
    return batch_size, channel_count, height // stride, width // stride


def _create_output(operands: Operands[Tensor], settings: Settings) -> Results[Tensor]:
    shape = compute_output_shape(operands.input, operands.weight, settings.kind)
    output = torch.empty_permuted(shape, CHANNELS_LAST, dtype=torch.float32, device=operands.input.device)
    return Results(output, torch.empty_like(output) if settings.saves_sigmoid else None)


def _create_gradients(operands: BackwardOperands[Tensor], settings: BackwardSettings) -> Gradients[Tensor]:
    weight = operands.weight
    # DDP warns if the stride of an axis of size 1 differs from the weight's.
    grad_weight = (
        torch.empty_like(weight) if weight.is_contiguous() else create_dense_like(weight, get_memory_order(weight))
    )
    return Gradients(
        create_dense_like(operands.input, CHANNELS_LAST) if settings.needs_input else None,
        grad_weight if settings.needs_weight else None,
        weight.new_empty(weight.shape[0]) if settings.needs_bias else None,
    )


def _plan_backward(builder: PlanBuilder, operands: Any, gradients: Any, settings: BackwardSettings) -> None:
    grad_output, input, weight, *saved = operands
    tap_count = TAP_COUNTS[settings.kind]
    # Assigning to .data gets past autograd's version check.
    if not (
        len(input.shape) == 4
        and weight.shape[1:] == (input.shape[1], tap_count, tap_count)
        and grad_output.shape == compute_output_shape(input, weight, settings.kind)
        and input.dtype == weight.dtype == grad_output.dtype
        and all(x is None or (x.shape, x.dtype) == (grad_output.shape, grad_output.dtype) for x in saved)
    ):
        raise RuntimeError(f"{settings.kind}'s input or weight changed between forward and backward")
    native.plan_backward(builder, operands, gradients, settings)


_define_op = functools.partial(Op, create_allocator=memory.create_allocator)
forward = _define_op("convolve", (Operands, Settings, Results), _create_output, native.plan_forward)
backward = _define_op(
    "convolve_backward", (BackwardOperands, BackwardSettings, Gradients), _create_gradients, _plan_backward
)


class ConvolutionFunction(torch.autograd.Function):
    differentiable_count = 4

    @staticmethod
    def forward(ctx: Any, plan: Plan, input: Tensor, weight: Tensor, bias: Any, residual: Any, _: Any) -> Tensor:
        output, sigmoid = plan.run(input, weight, bias, residual)
        is_gated = plan.settings.relu or sigmoid is not None
        ctx.save_for_backward(input, weight, bias, output if is_gated else None, sigmoid)
        ctx.kind = plan.settings.kind
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, gate, sigmoid = ctx.saved_tensors
        _, *needed, needs_residual, _ = ctx.needs_input_grad
        needs_input, needs_weight, needs_bias = needed
        gradients: Sequence[Tensor | None]
        if not any(needed):
            gradients = None, None, None
        elif torch.is_grad_enabled() or not has_direct_memory_access(grad_output):
            formula = functools.partial(reference.convolve, residual=None, kind=ctx.kind, relu=False)
            # The saved output decides what passed the ReLU: the reference may round to the other side of zero.
            gated = reference.apply_gate(grad_output, gate if sigmoid is None else None)
            with torch.enable_grad():
                gradients = compute_differentiable_gradients(formula, (input, weight, bias), needed, gated)
        else:
            # One kernel computes both parameters' gradients. Autograd discards one that is not needed.
            settings = ctx.kind, needs_input, needs_weight or needs_bias, needs_bias, "cpu"
            gradients = backward((grad_output, input, weight, gate, sigmoid), settings)
        return None, *gradients, grad_output if needs_residual else None, None
