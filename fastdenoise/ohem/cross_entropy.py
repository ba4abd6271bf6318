"""Cross-entropy of the hardest pixels: the binder, the private ops and their autograd."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdenoise._checks import check_number, get_accumulation_dtype
from fastdenoise._runtime.entry_points import (
    Bound,
    bind_converted,
    compute_differentiable_gradients,
    create_entry_point,
)
from fastdenoise._runtime.layouts import create_dense_like, get_memory_order, is_channels_last
from fastdenoise._runtime.op import Op
from fastdenoise._runtime.plan import Plan, PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.backends import get_launcher_module
from fastdenoise.ohem import checks, reference
from fastdenoise.ohem import constants as types
from fastdenoise.ohem.fused import (
    check_unchanged,
    create_mining_functions,
    create_selection,
    plan_selection,
    select_mining_backend,
)


def _convert_pixel_operands(input: Tensor, target: Tensor, weight: Any) -> tuple[Any, ...]:
    labels = (target.squeeze(1) if target.dim() == input.dim() else target).long()
    return input, labels, None if weight is None else weight.to(get_accumulation_dtype(input.dtype))


def _bind_cross_entropy(
    input: Tensor, target: Tensor, weight: Any,
    ratio: float, min_kept: int, loss_threshold: float | None, ignore_index: int,
    label_smoothing: float, per_image: bool, return_selection: bool, requested: str | None,
) -> Bound:  # fmt: skip
    def bind(operands: Sequence[Any]) -> Bound:
        if settings.backend == "reference":
            mine = functools.partial(reference.mine_pixels, settings=settings)
            return mine if return_selection else lambda *operands: mine(*operands)[0]
        if return_selection:
            return mine_pixels.bind(operands, settings, PixelSelectionFunction, "loss", "kept", "scores")
        return mine_pixels.bind(operands, settings, PixelMiningFunction, "loss")

    checks.check_logits_and_labels(input, target)
    rule = checks.validate_rule(ratio, min_kept, loss_threshold)
    ignore_index = checks.validate_ignore_index(ignore_index)
    check_number("label_smoothing", label_smoothing, 0.0, 1.0)
    if weight is not None:
        checks.check_constant("weight", weight, input)
        if weight.shape != input.shape[1:2]:
            raise ValueError(f"weight must have shape ({input.shape[1]},), got {tuple(weight.shape)}")
    operands = input, target, weight
    backend = select_mining_backend("ohem_cross_entropy", operands, requested, target.numel())
    settings = types.PixelSettings(ignore_index, float(label_smoothing), backend, *rule, bool(per_image))
    return bind_converted(_convert_pixel_operands, operands, bind)


call_cross_entropy = create_entry_point(_bind_cross_entropy)


def _create_mined_pixels(operands: types.PixelOperands[Tensor], _: Any) -> types.MinedPixels[Tensor]:
    peaks = operands.labels.new_empty(operands.labels.shape, dtype=get_accumulation_dtype(operands.logits.dtype))
    return types.MinedPixels(*create_selection(peaks), torch.empty_like(peaks), peaks, torch.empty_like(peaks))


def _create_pixel_gradients(operands: types.PixelBackwardOperands[Tensor], _: Any) -> types.PixelGradients[Tensor]:
    return types.PixelGradients(create_dense_like(operands.logits, get_memory_order(operands.logits)))


def _describe_pixel_problem(
    builder: PlanBuilder, operands: Any, peaks: TensorSpec, sums: TensorSpec, label_smoothing: float
) -> types.PixelProblem:
    logits: TensorSpec = operands.logits
    image_count, class_count, *plane_shape = logits.shape
    pixel_count = math.prod(plane_shape)
    if is_channels_last(logits):
        image_count, pixel_count = image_count * pixel_count, 1
    weight, weight_sum = builder.make_dense(operands.weight), None
    if weight is not None and label_smoothing:
        weight_sum = builder.add_temporary((), weight.dtype)
        builder.add_torch_step(lambda values, total: torch.sum(values, 0, out=total), weight, weight_sum)
    return types.PixelProblem(
        logits.dtype, logits, builder.make_dense(operands.labels), weight, weight_sum, label_smoothing,
        image_count, class_count, pixel_count, builder.make_dense(peaks), builder.make_dense(sums),
    )  # fmt: skip


def _plan_pixel_mining(
    builder: PlanBuilder,
    operands: types.PixelOperands[TensorSpec],
    results: types.MinedPixels[TensorSpec],
    settings: types.PixelSettings,
) -> None:
    problem = _describe_pixel_problem(builder, operands, results.peaks, results.sums, settings.label_smoothing)
    launchers = get_launcher_module("ohem", settings.backend)
    launchers.plan_pixel_losses(builder, problem, settings.ignore_index, results.scores)
    plan_selection(builder, (results.scores, results.scores, results.sums), results, settings)


def _plan_pixel_gradients(
    builder: PlanBuilder,
    operands: types.PixelBackwardOperands[TensorSpec],
    gradients: types.PixelGradients[TensorSpec],
    settings: types.PixelSettings,
) -> None:
    logits, labels, weight, kept, kept_count, peaks, sums, grad_output = operands
    check_unchanged(
        (logits.shape[0], *logits.shape[2:]) == labels.shape == peaks.shape
        and labels.dtype == torch.int64
        and peaks.dtype == get_accumulation_dtype(logits.dtype)
        and (weight is None or (weight.numel(), weight.dtype) == (logits.shape[1], peaks.dtype))
    )
    problem = _describe_pixel_problem(builder, operands, peaks, sums, settings.label_smoothing)
    get_launcher_module("ohem", settings.backend).plan_pixel_gradients(
        builder, problem, grad_output, builder.make_dense(kept), kept_count, gradients.grad_logits
    )


mine_pixels = Op(
    "mine_pixels",
    (types.PixelOperands, types.PixelSettings, types.MinedPixels),
    _create_mined_pixels,
    _plan_pixel_mining,
)
pixel_gradients = Op(
    "pixel_gradients",
    (types.PixelBackwardOperands, types.PixelSettings, types.PixelGradients),
    _create_pixel_gradients,
    _plan_pixel_gradients,
)


def _mine_and_save(ctx: Any, plan: Plan, logits: Tensor, others: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor]:
    labels, weight = others
    loss, kept, kept_count, scores, peaks, sums = plan.run(logits, labels, weight)
    ctx.save_for_backward(logits, labels, weight, kept, kept_count, peaks, sums)
    ctx.settings = plan.settings
    return loss, kept, scores


def _compute_gradients(ctx: Any, grad_output: Tensor) -> Any:
    if not torch.is_grad_enabled():
        return pixel_gradients((*ctx.saved_tensors, grad_output), ctx.settings)
    saved: types.PixelBackwardOperands[Tensor] = types.PixelBackwardOperands._make((*ctx.saved_tensors, grad_output))

    def compute_loss(logits: Tensor) -> Tensor:
        losses = reference.compute_pixel_losses(logits, saved.labels, saved.weight, ctx.settings)
        return reference.average_kept(losses, saved.kept)

    return compute_differentiable_gradients(compute_loss, [saved.logits], [True], grad_output)


PixelMiningFunction, PixelSelectionFunction = create_mining_functions("Pixel", 1, _mine_and_save, _compute_gradients)
