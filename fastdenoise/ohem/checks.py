"""Checks of the arguments that the mining functions and modules share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdenoise._checks import (
    FLOAT_DTYPES,
    check_broadcasts,
    check_device,
    check_float_tensor,
    check_is_number,
    check_no_gradient,
    check_number,
    check_tensor,
    validate_integer,
)
from fastdenoise.ohem.constants import LOSSES, Rule, Sides, Window

_DEFAULT_PARAMETERS = {"charbonnier": 1e-3, "huber": 1.0, "relative_l2": 0.01}
_INDEX_DTYPES = (torch.int64, torch.uint8, torch.int32, torch.int16, torch.int8)


def validate_sides(name: str, value: Sides, low: int, spatial_rank: int) -> tuple[int, int, int]:
    """Depth, height and width. The depth of a 2-D image's is `low`."""
    sides: Any = value if isinstance(value, (tuple, list)) else (value,) * spatial_rank
    if len(sides) != spatial_rank:
        raise ValueError(
            f"{name} must be one integer, or {spatial_rank} for {spatial_rank} spatial axes, got {value!r}"
        )
    depth, height, width = (low, *(validate_integer(name, side, low) for side in sides))[-3:]
    return depth, height, width


def validate_window(patch_size: Sides, stride: Sides | None, spatial_rank: int) -> Window:
    sides = validate_sides("patch_size", patch_size, 1, spatial_rank)
    steps = sides if stride is None else validate_sides("stride", stride, 1, spatial_rank)
    if any(step > side for step, side in zip(steps, sides, strict=True)):
        raise ValueError(f"stride must not exceed patch_size, {patch_size}, got {stride}")
    return Window(*sides, *steps)


def validate_loss(loss: str, parameter: float | Tensor | None) -> float | Tensor:
    """Returns the loss's parameter, with the default filled in."""
    if loss not in LOSSES:
        raise ValueError(f"loss must be one of {LOSSES}, got {loss!r}")
    if parameter is None:
        if loss == "l0":
            raise ValueError("loss 'l0' needs its exponent as loss_parameter, got None")
        return _DEFAULT_PARAMETERS.get(loss, 0.0)
    if loss in ("l1", "l2"):
        raise ValueError(f"loss {loss!r} takes no loss_parameter, got {parameter!r}")
    if isinstance(parameter, Tensor):
        if parameter.dim() != 0:
            raise ValueError(f"loss_parameter must be a scalar, got shape {tuple(parameter.shape)}")
    else:
        # Outside these bounds its square is not a normal float32.
        check_number("loss_parameter", parameter, 0.0 if loss == "l0" else 1e-18, 1e18)
    return parameter


def validate_rule(ratio: float, min_kept: int, loss_threshold: float | None) -> Rule:
    """The ratio comes back a few ulps low, so that ceil(0.07 * 100) is 7."""
    check_is_number("ratio", ratio)
    if not 0 < ratio <= 1:
        raise ValueError(f"ratio must be in (0, 1], got {ratio!r}")
    min_kept = validate_integer("min_kept", min_kept, 0)
    if loss_threshold is not None:
        check_number("loss_threshold", loss_threshold)
    return Rule(ratio * (1 - 2**-50), min_kept, math.inf if loss_threshold is None else loss_threshold)


def check_iou(nms_iou: float | None) -> None:
    if nms_iou is not None:
        check_number("nms_iou", nms_iou, 0.0, 1.0)


def check_constant(name: str, value: Tensor, input: Tensor) -> None:
    """Requires a floating-point tensor that needs no gradient."""
    check_float_tensor(name, value)
    check_device(name, value, input.device)
    check_no_gradient(name, value)


def check_images(input: Tensor, target: Tensor, mask: Tensor | None) -> None:
    check_float_tensor("input", input)
    check_float_tensor("target", target)
    shape, device = input.shape, input.device
    if len(shape) not in (4, 5):
        raise ValueError(f"input must have shape (N, C, H, W) or (N, C, D, H, W), got {tuple(shape)}")
    if target.shape != shape:
        raise ValueError(f"target must have the input's shape, {tuple(shape)}, got {tuple(target.shape)}")
    check_device("target", target, device)
    if mask is not None:
        check_mask(mask, input, FLOAT_DTYPES)


def check_mask(mask: Tensor, input: Tensor, weight_dtypes: Sequence[torch.dtype] = ()) -> None:
    check_tensor("mask", mask)
    if mask.dtype not in (torch.bool, *weight_dtypes):
        alternative = ", or floating-point weights" if weight_dtypes else ""
        raise TypeError(f"mask must be bool, with True for valid{alternative}, got {mask.dtype}")
    check_device("mask", mask, input.device)
    check_broadcasts("mask", mask, input.shape)
    check_no_gradient("mask", mask)


def check_indices(name: str, value: Tensor, input: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must hold integer indices, got {value.dtype}")
    check_device(name, value, input.device)


def check_logits_and_labels(input: Tensor, target: Tensor) -> None:
    check_float_tensor("input", input)
    check_indices("target", target, input)
    shape = tuple(input.shape)
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(f"input must have shape (N, C, ...) with at least one class, got {shape}")
    squeezed, unsqueezed = (shape[0], *shape[2:]), (shape[0], 1, *shape[2:])
    if tuple(target.shape) != (unsqueezed if target.dim() == len(shape) else squeezed):
        raise ValueError(f"target must have shape {squeezed} or {unsqueezed}, got {tuple(target.shape)}")


def validate_ignore_index(ignore_index: int) -> int:
    return validate_integer("ignore_index", ignore_index, -(2**62))


def raise_for_bad_label(labels: Tensor, classes: int, ignore_index: int) -> None:
    bad = labels[((labels < 0) | (labels >= classes)) & (labels != ignore_index)]
    if bad.numel():
        raise ValueError(
            f"target must hold classes in [0, {classes}) or ignore_index, {ignore_index}, got {int(bad[0])}"
        )
