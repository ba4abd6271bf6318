"""The private ops: their results, their plans and their autograd."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise._runtime.entry_points import compute_differentiable_gradients
from fastdenoise._runtime.op import Op
from fastdenoise._runtime.plan import Plan, PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.backends import get_launcher_module
from fastdenoise.noise import reference
from fastdenoise.noise.constants import (
    MAX_LEVELS,
    MODELS,
    NO_CLIP,
    BackwardOperands,
    BackwardSettings,
    Gradients,
    Operands,
    Results,
    Settings,
    get_pixel_shape,
)
from fastdenoise.noise.layout import create_iteration_plan

_MIN_TRANSPOSED_SIZE = 32


def _create_output(operands: Operands[Tensor], settings: Settings) -> Results[Tensor]:
    x = operands.x
    if settings.draws == 1:
        return Results(torch.empty_like(x))
    strides = x.numel(), *torch.empty_like(x, device="meta").stride()
    return Results(x.new_empty_strided((settings.draws, *x.shape), strides))


def _create_mask(operands: Operands[Tensor], settings: Settings) -> Results[Tensor]:
    leading = (settings.draws,) if settings.draws > 1 else ()
    return Results(operands.x.new_empty((*leading, *get_pixel_shape(operands.x.shape)), dtype=torch.bool))


def _create_gradients(operands: BackwardOperands[Tensor], settings: BackwardSettings) -> Gradients[Tensor]:
    def create_gradient(tensor: Any, is_needed: bool) -> Tensor | None:
        if not is_needed:
            return None
        # One that has yet to be summed is not rounded to half precision.
        return torch.empty_like(x, dtype=tensor.dtype if tensor.shape == x.shape else get_accumulation_dtype(x.dtype))

    x = operands.x
    return Gradients(
        create_gradient(x, settings.needs_x),
        create_gradient(operands.level0, settings.needs_level0),
        create_gradient(operands.level1, settings.needs_level1),
    )


def _is_transposed(spec: TensorSpec) -> bool:
    return len(spec.shape) > 1 and spec.stride(-2) == 1 and min(spec.shape[-2:]) >= _MIN_TRANSPOSED_SIZE


def _plan_transposed_sampling(
    builder: PlanBuilder, operands: Any, grad_output: Any, outputs: Sequence[Any], settings: Any
) -> None:
    """The kernels follow the logical order, in which each element would be a cache line of its own."""
    specs = (*operands, grad_output)
    *dense, grad_output = (
        builder.make_dense(s) if isinstance(s, TensorSpec) and _is_transposed(s) else s for s in specs
    )
    temporaries = [spec and builder.add_temporary(spec.shape, spec.dtype) for spec in outputs]
    _plan_sampling(builder, Operands(*dense), grad_output, temporaries, settings)
    for output, temporary in zip(outputs, temporaries, strict=True):
        if output:
            builder.add_copy(output, temporary)


def _plan_sampling(
    builder: PlanBuilder,
    operands: Operands[TensorSpec],
    grad_output: TensorSpec | None,
    outputs: Sequence[TensorSpec | None],
    settings: Settings | BackwardSettings,
) -> None:
    if not operands.x.numel():
        return
    if settings.backend == "cpu" and _is_transposed(next(filter(None, outputs))):
        return _plan_transposed_sampling(builder, operands, grad_output, outputs, settings)
    inputs = operands.x, *operands.get_levels(), grad_output
    forms = [(spec.shape, spec.strides, spec.dtype) if spec else None for spec in inputs]
    strides, dtypes = next(filter(None, outputs)).strides, tuple(spec.dtype if spec else None for spec in outputs)
    iteration = create_iteration_plan(settings.model, settings.draws, settings.planes_per_row, forms, strides, dtypes)
    get_launcher_module("noise", settings.backend).plan_sampling(builder, iteration, operands, inputs, outputs)


def _plan_forward(
    builder: PlanBuilder, operands: Operands[TensorSpec], results: Results[TensorSpec], settings: Settings
) -> None:
    _plan_sampling(builder, operands, None, (results.output, None, None), settings)


def _plan_backward(
    builder: PlanBuilder,
    operands: BackwardOperands[TensorSpec],
    gradients: Gradients[TensorSpec],
    settings: BackwardSettings,
) -> None:
    grad_output, *forward_operands = operands
    x, grad_shape = operands.x, operands.grad_output.shape[settings.draws > 1 :]
    # Assigning to .data gets past autograd's version check.
    if grad_shape != x.shape or operands.grad_output.dtype != x.dtype:
        raise RuntimeError("the noise's input changed between forward and backward")
    _plan_sampling(builder, Operands._make(forward_operands), grad_output, gradients, settings)


def _plan_mask(
    builder: PlanBuilder, operands: Operands[TensorSpec], results: Results[TensorSpec], settings: Settings
) -> None:
    """Runs Bernoulli noise on one white channel. Impulse noise replaces the same pixels."""
    dtype, shape = get_accumulation_dtype(operands.x.dtype), get_pixel_shape(operands.x.shape)
    one, noisy = builder.add_temporary((), dtype), builder.add_temporary(results.output.shape, dtype)
    builder.add_torch_step(Tensor.fill_, one, 1)
    white = dataclasses.replace(one, shape=shape, strides=(0,) * len(shape))
    _plan_forward(builder, operands._replace(x=white), Results(noisy), settings._replace(model="bernoulli"))
    builder.add_torch_step(Tensor.copy_, results.output, noisy)


forward = Op("noise", (Operands, Settings, Results), _create_output, _plan_forward)
backward = Op("noise_backward", (BackwardOperands, BackwardSettings, Gradients), _create_gradients, _plan_backward)
kept_pixels = Op("kept_pixels", (Operands, Settings, Results), _create_mask, _plan_mask)


def _replay_outcome(operands: Operands[Tensor], settings: Settings) -> Tensor:
    """What `reference.draw_outcome` would give if it had the fused backend's random numbers."""
    x, dtype = operands.x.detach(), get_accumulation_dtype(operands.x.dtype)
    levels = [None if level is None else level.detach() for level in operands.get_levels()]
    numbers = [*operands.numbers[:MAX_LEVELS], *NO_CLIP]
    op = kept_pixels if MODELS[settings.model].per_pixel else forward
    if settings.model in ("gaussian", "heteroscedastic"):  # the standard normal numbers
        x, levels = x.new_zeros((), dtype=dtype).expand(x.shape), [None] * MAX_LEVELS
        numbers, settings = [1.0, *numbers[1:]], settings._replace(model="gaussian")
    (outcome,) = op((x.to(dtype), *levels, operands.key_tensor, operands.key, numbers), settings)
    # The colors of replaced pixels have no gradient.
    return reference.KEPT * outcome.to(dtype) if op is kept_pixels else outcome


def _differentiate_reference(
    operands: Operands[Tensor], settings: Settings, needed: Sequence[bool], grad: Tensor
) -> Any:
    outcome, (level0, level1, *constant_levels) = _replay_outcome(operands, settings), operands.get_levels()

    def apply_outcome(*inputs: Tensor) -> Tensor:
        return reference.apply_outcome(settings.model, outcome, operands.numbers, *inputs, *constant_levels)

    return compute_differentiable_gradients(apply_outcome, (operands.x, level0, level1), needed, grad)


def _sum_like(gradient: Any, level: Any) -> Tensor | None:
    if gradient is None or gradient.shape == level.shape:
        return gradient
    return gradient.sum_to_size(level.shape).to(level.dtype)


class NoiseFunction(torch.autograd.Function):
    differentiable_count = 3

    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, level0: Any, level1: Any, others: tuple[Any, ...]) -> Tensor:
        (output,) = plan.run(x, level0, level1, *others)
        level2, level3, level4, key_tensor, key, numbers = others
        ctx.save_for_backward(x, level0, level1, level2, level3, level4)
        # The key is a tensor on some calls only, which a checkpoint's recomputation must not see.
        ctx.call = plan.settings, (key_tensor, key, numbers)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (settings, unsaved), saved = ctx.call, ctx.saved_tensors
        _, *needed, _ = ctx.needs_input_grad
        if torch.is_grad_enabled():
            return None, *_differentiate_reference(Operands(*saved, *unsaved), settings, needed, grad_output), None
        grad_x, grad_level0, grad_level1 = backward((grad_output, *saved, *unsaved), (*settings, *needed))
        if grad_level0 is not None or grad_level1 is not None:
            _, level0, level1, *_ = saved
            grad_level0, grad_level1 = _sum_like(grad_level0, level0), _sum_like(grad_level1, level1)
        return None, grad_x, grad_level0, grad_level1, None
