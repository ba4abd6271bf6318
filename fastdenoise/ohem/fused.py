"""The private ops on patches, and the selection that all mining ops share. Their callers pass no empty tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise._runtime.entry_points import compute_differentiable_gradients, is_known_true, select_backend
from fastdenoise._runtime.layouts import create_dense_like, get_memory_order, is_channels_last, is_transposed
from fastdenoise._runtime.op import Op
from fastdenoise._runtime.plan import Plan, PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.backends import get_launcher_module
from fastdenoise.ohem import constants as types
from fastdenoise.ohem import native, reference
from fastdenoise.ohem.constants import Rule, Window

_PATCH_SETTING_COUNT = len(types.PatchSettings._fields)
_MAX_TRACED_SIZE = 1 << 14
_TRANSPOSED_ORDER = 0, 1, 3, 2


def _is_transposed_image(input: Tensor | TensorSpec) -> bool:
    return len(input.shape) == 4 and is_transposed(input)


def select_mining_backend(op: str, operands: Sequence[Any], requested: str | None, ranked_count: float) -> str:
    """`ranked_count` is the number of candidates that the formula would have to rank."""
    is_traceable = torch.compiler.is_compiling() and is_known_true(ranked_count <= reference.MAX_PAIRWISE_COUNT)
    backend = select_backend(op, operands, requested, _MAX_TRACED_SIZE if is_traceable else -1)
    return "reference" if operands[0].numel() == 0 else backend


def create_selection(losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean loss, the mask of the kept candidates, and their number."""
    return losses.new_empty(()), losses.new_empty(losses.shape, dtype=torch.bool), losses.new_empty(())


def plan_selection(builder: PlanBuilder, candidates: Sequence[Any], results: Any, settings: Any) -> None:
    """`candidates` are the contiguous losses, scores and validity. `results` has `loss`, `kept` and `kept_count`."""
    losses, scores, validity = candidates
    group_count = results.kept.shape[0] if settings.per_image else 1
    problem = types.SelectionProblem(
        losses, scores, validity, group_count, losses.numel() // group_count,
        *Rule.from_settings(settings), results.loss, results.kept, results.kept_count,
    )  # fmt: skip
    get_launcher_module("ohem", settings.backend).plan_selection(builder, problem)


def check_unchanged(is_unchanged: bool) -> None:
    """Assigning to .data gets past autograd's version check, and the kernels trust the sizes that they get."""
    if not is_unchanged:
        raise RuntimeError("the loss's inputs changed between forward and backward")


def create_mining_functions(
    name: str,
    differentiable_count: int,
    mine_and_save: Callable[..., Sequence[Tensor]],
    compute_gradients: Callable[[Any, Tensor], Sequence[Tensor | None]],
) -> tuple[Any, Any]:
    """Returns the `autograd.Function` for the loss alone, and that for the loss and the selection.

    `mine_and_save` takes the arguments of `forward`, and returns the loss followed by the selection's tensors.
    """

    def return_loss(ctx: Any, *arguments: Any) -> Tensor:
        return mine_and_save(ctx, *arguments)[0]

    def return_selection(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        loss, *selection = mine_and_save(ctx, *arguments)
        ctx.mark_non_differentiable(*selection)
        return loss, *selection

    def backward(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *compute_gradients(ctx, grad_output), None

    def create_function(suffix: str, forward: Callable[..., Any]) -> Any:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(name + suffix, (torch.autograd.Function,), {"differentiable_count": differentiable_count} | methods)

    return create_function("MiningFunction", return_loss), create_function("SelectionFunction", return_selection)


# Losses


def _create_patch_losses(operands: Any, settings: Any) -> types.PatchLosses[Tensor]:
    input: Tensor = operands.input
    shape, dtype = Window.from_settings(settings).compute_grid_shape(input.shape), get_accumulation_dtype(input.dtype)
    return types.PatchLosses(input.new_empty(shape, dtype=dtype), input.new_empty(shape, dtype=dtype))


def _create_mined_patches(operands: Any, settings: Any) -> types.MinedPatches[Tensor]:
    scores, counts = _create_patch_losses(operands, settings)
    return types.MinedPatches(*create_selection(scores), scores, counts)


def _create_patch_gradients(
    operands: types.PatchBackwardOperands[Tensor], settings: types.PatchBackwardSettings
) -> types.PatchGradients[Tensor]:
    order = _TRANSPOSED_ORDER if _is_transposed_image(operands.input) else get_memory_order(operands.input)
    return types.PatchGradients(
        create_dense_like(operands.input, order) if settings.needs_input else None,
        create_dense_like(operands.target, order) if settings.needs_target else None,
    )


def _orient(spec: Any, input: TensorSpec) -> Any:
    """An image, or a grid of patches, with three spatial axes. For a transposed `input`, rows become columns."""
    if spec is None or len(spec.shape) < 2:
        return spec
    if _is_transposed_image(input):
        *leading, rows, columns = range(len(spec.shape))
        spec = spec.permute((*leading, columns, rows))
    return spec if len(input.shape) == 5 else native.insert_depth_axis(spec)


def _describe_patch_problem(operands: Any, settings: Any) -> types.PatchProblem:
    input: TensorSpec = operands.input
    depth, vertical, horizontal = Window.from_settings(settings).get_axes(input.shape)
    if _is_transposed_image(input):
        vertical, horizontal = horizontal, vertical
    return types.PatchProblem(
        _orient(input, input),
        _orient(operands.target, input),
        _orient(operands.mask and operands.mask.expand(input.shape), input),
        is_channels_last(input),
        depth,
        vertical,
        horizontal,
        loss=settings.loss,
        parameter=float(settings.parameter),
        tensor_parameter=operands.tensor_parameter,
    )


def _plan_patch_losses(builder: PlanBuilder, operands: Any, results: Any, settings: Any) -> None:
    grids = types.PatchGrids(*(_orient(grid, operands.input) for grid in results))
    launchers = get_launcher_module("ohem", settings.backend)
    launchers.plan_patch_losses(builder, _describe_patch_problem(operands, settings), grids)


def _plan_patch_mining(
    builder: PlanBuilder,
    operands: types.MiningOperands[TensorSpec],
    results: types.MinedPatches[TensorSpec],
    settings: types.MiningSettings,
) -> None:
    launchers, scores = get_launcher_module("ohem", settings.backend), results.scores
    axes, iou = Window.from_settings(settings).get_axes(operands.input.shape), settings.nms_iou
    radii = [0 if iou is None else axis.compute_suppression_radius(iou) for axis in axes]
    grids = types.PatchGrids(scores, results.counts)
    if operands.score_offset is not None:
        losses = builder.add_temporary(scores.shape, scores.dtype)
        grids = types.PatchGrids(losses, results.counts, operands.score_offset.expand(scores.shape), scores)
    if any(radii):
        grids = grids._replace(validity=builder.add_temporary(scores.shape, scores.dtype))
    _plan_patch_losses(builder, operands, grids, settings)
    if any(radii):
        launchers.plan_suppression(builder, scores, grids.validity, axes, radii, float(iou or 0))
    plan_selection(builder, (grids.losses, scores, grids.validity or results.counts), results, settings)


def _plan_patch_gradients(
    builder: PlanBuilder,
    operands: types.PatchBackwardOperands[TensorSpec],
    gradients: types.PatchGradients[TensorSpec],
    settings: types.PatchBackwardSettings,
) -> None:
    input, target, counts = operands.input, operands.target, operands.counts
    check_unchanged(
        len(input.shape) in (4, 5)
        and target.shape == input.shape
        and counts.shape == Window.from_settings(settings).compute_grid_shape(input.shape)
        and counts.dtype == get_accumulation_dtype(input.dtype) == get_accumulation_dtype(target.dtype)
    )
    grids = operands.grad_output.expand(counts.shape), counts, operands.kept, operands.kept_count
    upstream = types.Upstream(*(_orient(grid, input) for grid in grids))
    launchers = get_launcher_module("ohem", settings.backend)
    launchers.plan_patch_gradients(builder, _describe_patch_problem(operands, settings), upstream, gradients)


patch_losses = Op(
    "patch_losses",
    (types.PatchOperands, types.PatchSettings, types.PatchLosses),
    _create_patch_losses,
    _plan_patch_losses,
)
mine_patches = Op(
    "mine_patches",
    (types.MiningOperands, types.MiningSettings, types.MinedPatches),
    _create_mined_patches,
    _plan_patch_mining,
)
patch_gradients = Op(
    "patch_gradients",
    (types.PatchBackwardOperands, types.PatchBackwardSettings, types.PatchGradients),
    _create_patch_gradients,
    _plan_patch_gradients,
)


def _compute_patch_gradients(ctx: Any, grad_output: Tensor) -> Any:
    _, needs_input, needs_target, _ = ctx.needs_input_grad
    if not torch.is_grad_enabled():
        settings = *ctx.settings[:_PATCH_SETTING_COUNT], needs_input, needs_target
        return patch_gradients((*ctx.saved_tensors, grad_output), settings)
    saved: types.PatchBackwardOperands[Tensor] = types.PatchBackwardOperands._make((*ctx.saved_tensors, grad_output))

    def compute_loss(input: Tensor, target: Tensor) -> Tensor:
        losses, _ = reference.compute_patch_losses(input, target, saved.mask, saved.tensor_parameter, ctx.settings)
        return losses if saved.kept is None else reference.average_kept(losses, saved.kept)

    inputs, needed = (saved.input, saved.target), (needs_input, needs_target)
    return compute_differentiable_gradients(compute_loss, inputs, needed, grad_output)


class PatchLossFunction(torch.autograd.Function):
    differentiable_count = 2

    @staticmethod
    def forward(ctx: Any, plan: Plan, input: Tensor, target: Tensor, others: tuple[Any, ...]) -> Tensor:
        mask, parameter = others
        losses, counts = plan.run(input, target, mask, parameter)
        ctx.save_for_backward(input, target, mask, parameter, counts, None, None)
        ctx.settings = plan.settings
        return losses

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_compute_patch_gradients(ctx, grad_output), None


def _mine_and_save(
    ctx: Any, plan: Plan, input: Tensor, target: Tensor, others: tuple[Any, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    mask, parameter, score_offset = others
    loss, kept, kept_count, scores, counts = plan.run(input, target, mask, parameter, score_offset)
    ctx.save_for_backward(input, target, mask, parameter, counts, kept, kept_count)
    ctx.settings = plan.settings
    return loss, kept, scores


PatchMiningFunction, PatchSelectionFunction = create_mining_functions(
    "Patch", 2, _mine_and_save, _compute_patch_gradients
)


# Crops, on the CPU only


def _create_crops(operands: types.CropOperands[Tensor], settings: types.CropSettings) -> types.CropResults[Tensor]:
    source, target, count = operands.source, operands.target, settings.crop_count
    axes = settings.get_axes(target.shape)[2 - target.dim() :]
    size, source_size = [axis.crop_size for axis in axes], [axis.crop_size // axis.scale for axis in axes]
    source_crops, target_crops = (
        torch.empty_permuted((count, t.shape[1], *sides), get_memory_order(t), dtype=t.dtype, device=t.device)
        for t, sides in ((source, source_size), (target, size))
    )
    if operands.mask is None:
        mask = source.new_empty((count, 1, *size), dtype=torch.bool)
    else:
        mask = operands.mask.new_empty((count, target.shape[1], *size))
    origins = source.new_empty((count, 1 + len(axes)), dtype=torch.int64)
    return types.CropResults(source_crops, target_crops, mask, origins)


extract_crops = Op(
    "extract_crops", (types.CropOperands, types.CropSettings, types.CropResults), _create_crops, native.plan_crops
)
