"""The public patch losses and cross-entropy. Pickled models refer to the functions by this module's name."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdenoise._checks import check_broadcasts, create_graph_input, get_accumulation_dtype
from fastdenoise._runtime.entry_points import (
    Bound,
    bind_converted,
    create_entry_point,
    overridable,
)
from fastdenoise.ohem import checks, fused, reference
from fastdenoise.ohem.constants import MiningSettings, PatchSettings, Sides
from fastdenoise.ohem.cross_entropy import call_cross_entropy


class Selection(NamedTuple):
    """What a mining loss kept. `kept` and `scores` hold one value for each candidate, and carry no graph."""

    loss: Tensor
    kept: Tensor
    scores: Tensor


def split_parameter(parameter: float | Tensor | None) -> tuple[Tensor | None, float | None]:
    """A tensor is an operand, and a number an option."""
    return (parameter, None) if isinstance(parameter, Tensor) else (None, parameter)


@overridable
def patch_loss(
    input: Tensor,
    target: Tensor,
    patch_size: Sides = 16,
    *,
    stride: Sides | None = None,
    loss: str = "l1",
    loss_parameter: float | Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The mean loss over the valid values of each patch, all channels together.

    Patches start at multiples of the stride until the image is covered; those at the edge are cut short.

    Args:
        input: the prediction, (N, C, H, W), or (N, C, D, H, W) for volumes and videos.
        target: the same shape. Its dtype and layout may differ.
        patch_size: one side, or one for each spatial axis.
        stride: likewise, and at most the patch size, which is the default.
        loss: "l1", "l2", "charbonnier", "huber", "l0" or "relative_l2".
        loss_parameter: the epsilon of "charbonnier" (1e-3) or "relative_l2" (0.01), the delta of "huber"
            (1), or the exponent of "l0" (required). A number, or a scalar tensor, which gives NaN if negative.
        mask: broadcasts to the input. Bool, True where valid; or floating-point weights, which make each mean a
            weighted one. A weight of 0 is as False, and a negative one gives NaN.

    Returns:
        (N, rows, cols) or (N, layers, rows, cols), in float32, or float64 for float64 input.
        A patch with nothing valid gives 0.

    Raises:
        TypeError: if a tensor has an unsupported dtype, or an option the wrong type.
        ValueError: if a shape, device or number is invalid, or a tensor that gets no gradient requires one.
    """
    tensor_parameter, number = split_parameter(loss_parameter)
    return _call_patch_loss((input, target, mask, tensor_parameter), (patch_size, stride, loss, number))


@overridable
def patch_ohem_loss(
    input: Tensor,
    target: Tensor,
    patch_size: Sides = 16,
    ratio: float = 0.25,
    *,
    loss: str = "l1",
    loss_parameter: float | Tensor | None = None,
    stride: Sides | None = None,
    min_kept: int = 1,
    loss_threshold: float | None = None,
    nms_iou: float | None = None,
    per_image: bool = False,
    mask: Tensor | None = None,
    score_offset: Tensor | None = None,
    return_selection: bool = False,
) -> Any:
    """The mean loss of the hardest patches. The other arguments are those of `patch_loss`.

    Of V candidates it keeps k = min(V, max(ceil(ratio * V), min_kept, #{loss > loss_threshold})), by
    descending score, with ties going to the lower index. A NaN score is always kept. With nothing valid
    the loss is 0, with zero gradients.

    Args:
        ratio: the fraction of the candidates to keep, in (0, 1].
        min_kept: keep at least this many.
        loss_threshold: keep at least as many as have a loss above this.
        nms_iou: a patch is no candidate if its IoU with a harder candidate is above this.
        per_image: choose k in each image, not over the batch. The mean is over all kept patches.
        score_offset: subtracted from the losses for ranking only; broadcasts to the grid of patches.
        return_selection: return `Selection(loss, kept, scores)`.

    Returns:
        A scalar in float32, or float64 for float64 input; or a `Selection`.

    Raises:
        TypeError: if a tensor has an unsupported dtype, or an option the wrong type.
        ValueError: if a shape, device or number is invalid, or a tensor that gets no gradient requires one.
    """
    tensor_parameter, number = split_parameter(loss_parameter)
    result = _call_patch_ohem_loss(
        (input, target, mask, tensor_parameter, score_offset),
        (patch_size, stride, loss, number, ratio, min_kept, loss_threshold, nms_iou, per_image, return_selection),
    )
    return Selection(*result) if return_selection else result


@overridable
def ohem_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ratio: float = 0.2,
    min_kept: int = 1,
    loss_threshold: float | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    per_image: bool = False,
    return_selection: bool = False,
) -> Any:
    """The mean cross-entropy of the hardest pixels.

    Of V pixels that are not ignored it keeps k = min(V, max(ceil(ratio * V), min_kept,
    #{loss > loss_threshold})), with ties going to the lower index. A NaN loss is always kept. With every
    pixel ignored the loss is 0, with zero gradients.

    Args:
        input: logits, (N, C, ...).
        target: class indices, (N, ...) or (N, 1, ...). One outside [0, C) is an error on a CPU. On a GPU, and
            where torch.compile traces the formula, it gives a NaN loss.
        ratio: the fraction of the pixels to keep, in (0, 1].
        min_kept: keep at least this many.
        loss_threshold: keep every pixel whose loss is above this.
        weight: (C,), multiplies each pixel's loss before ranking. The mean still divides by k.
        ignore_index: the label of pixels that have no effect.
        label_smoothing: in [0, 1], as in `torch.nn.functional.cross_entropy`. Pixels rank by the smoothed loss.
        per_image: choose k in each image, not over the batch. The mean is over all kept pixels.
        return_selection: return `Selection(loss, kept, scores)`. The scores are the pixels' losses, (N, ...), with 0
            where ignored.

    Returns:
        A scalar in float32, or float64 for float64 input; or a `Selection`.

    Raises:
        TypeError: if a tensor has an unsupported dtype, or an option the wrong type.
        ValueError: if a shape, device or number is invalid, or a tensor that gets no gradient requires one.
    """
    options = ratio, min_kept, loss_threshold, ignore_index, label_smoothing, per_image, return_selection
    result = call_cross_entropy((input, target, weight), options)
    return Selection(*result) if return_selection else result


def _validate_patch_loss(
    input: Tensor, target: Tensor, mask: Any, tensor_parameter: Any, loss: str, number: float | None
) -> float:
    """Returns the loss's parameter, or 0 if that is a tensor."""
    checks.check_images(input, target, mask)
    parameter = checks.validate_loss(loss, number if tensor_parameter is None else tensor_parameter)
    if not isinstance(parameter, Tensor):
        return parameter
    checks.check_constant("loss_parameter", parameter, input)
    return 0.0


def _convert_patch_operands(input: Tensor, target: Tensor, mask: Any, *constants: Any) -> tuple[Any, ...]:
    if (input.dtype is torch.float64) != (target.dtype is torch.float64):
        input, target = input.double(), target.double()
    dtype = get_accumulation_dtype(input.dtype)
    if mask is not None and mask.is_floating_point() and get_accumulation_dtype(mask.dtype) is not dtype:
        mask = mask.to(dtype)
    return input, target, mask, *(None if constant is None else constant.to(dtype) for constant in constants)


def _bind_patch_op(
    bind: Callable[..., Bound], operands: Sequence[Any], settings: PatchSettings | MiningSettings
) -> Bound:
    """Converts the operands. A parameter that changes between compiled calls becomes a tensor."""
    if not isinstance(number := settings.parameter, torch.SymFloat):
        return bind_converted(_convert_patch_operands, operands, functools.partial(bind, settings=settings))

    def convert(input: Tensor, target: Tensor, mask: Any, _: None, *offset: Any) -> tuple[Any, ...]:
        return _convert_patch_operands(input, target, mask, create_graph_input(number, input), *offset)

    return bind_converted(convert, operands, functools.partial(bind, settings=settings._replace(parameter=0.0)))


def _bind_patch_loss(
    input: Tensor, target: Tensor, mask: Any, tensor_parameter: Any,
    patch_size: Sides, stride: Sides | None, loss: str, number: float | None, requested: str | None,
) -> Bound:  # fmt: skip
    def bind(operands: Sequence[Any], settings: PatchSettings) -> Bound:
        if settings.backend != "reference":
            return fused.patch_losses.bind(operands, settings, fused.PatchLossFunction, "losses")
        compute_losses = functools.partial(reference.compute_patch_losses, settings=settings)
        return lambda *operands: compute_losses(*operands)[0]

    operands = input, target, mask, tensor_parameter
    parameter = _validate_patch_loss(*operands, loss, number)
    window = checks.validate_window(patch_size, stride, input.dim() - 2)
    backend = fused.select_mining_backend("patch_loss", operands, requested, 0)
    return _bind_patch_op(bind, operands, PatchSettings(*window, loss, parameter, backend))


def bind_patch_ohem_loss(
    input: Tensor, target: Tensor, mask: Any, tensor_parameter: Any, score_offset: Any,
    patch_size: Sides, stride: Sides | None, loss: str, number: float | None,
    ratio: float, min_kept: int, loss_threshold: float | None, nms_iou: float | None, per_image: bool,
    return_selection: bool, requested: str | None,
) -> Bound:  # fmt: skip
    def bind(operands: Sequence[Any], settings: MiningSettings) -> Bound:
        if settings.backend == "reference":
            mine = functools.partial(reference.mine_patches, settings=settings)
            return mine if return_selection else lambda *operands: mine(*operands)[0]
        if return_selection:
            return fused.mine_patches.bind(operands, settings, fused.PatchSelectionFunction, *Selection._fields)
        return fused.mine_patches.bind(operands, settings, fused.PatchMiningFunction, "loss")

    parameter = _validate_patch_loss(input, target, mask, tensor_parameter, loss, number)
    window = checks.validate_window(patch_size, stride, input.dim() - 2)
    rule = checks.validate_rule(ratio, min_kept, loss_threshold)
    checks.check_iou(nms_iou)
    if score_offset is not None:
        checks.check_constant("score_offset", score_offset, input)
        check_broadcasts("score_offset", score_offset, window.compute_grid_shape(input.shape))
    operands = input, target, mask, tensor_parameter, score_offset
    # The formula of suppression is a loop, which no compiler fuses.
    patch_count = math.prod(window.compute_grid_shape(input.shape)) if nms_iou is None else math.inf
    backend = fused.select_mining_backend("patch_ohem_loss", operands, requested, patch_count)
    return _bind_patch_op(
        bind, operands, MiningSettings(*window, loss, parameter, backend, *rule, nms_iou, bool(per_image))
    )


_call_patch_loss = create_entry_point(_bind_patch_loss)
_call_patch_ohem_loss = create_entry_point(bind_patch_ohem_loss)
