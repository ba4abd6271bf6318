"""Subtraction of the removed noise from stored values, with rounding that keeps the local mean."""

import torch
from torch import Tensor

from fastdenoise.inference.cell_statistics import get_exact_dtype
from fastdenoise.inference.cells import pad_to_multiple, sum_blocks
from fastdenoise.models.bases import view_blocks

ROUNDING_PERIOD = 16
_MIN_BIAS_SIGMAS = 4.0
_INPUT_PREFERENCE = 0.2
_MAX_COUNT_RATE = 2.0


def subtract_residual(
    stored: Tensor, residual: Tensor, unit: float, limits: tuple[float, float] | None, keeps_counts: bool
) -> Tensor:
    """Returns `stored` (C, H, W) minus `residual` times `unit`, in the dtype of `stored`. Missing values are unchanged.

    With `limits`, the result is rounded to integers between them. With `keeps_counts` too, a block of few counts keeps
    its sum, so that no photon is lost or created.
    """
    original = stored.to(get_exact_dtype(stored.dtype), memory_format=torch.contiguous_format)
    values = original.sub(residual.to(original.dtype), alpha=unit)
    if limits is not None:
        values = _round_keeping_mean(values, original, *limits, keeps_counts)
    if not stored.is_floating_point():
        return values.to(stored.dtype)
    largest = torch.finfo(stored.dtype).max
    return values.clamp_(-largest, largest).where(original.isfinite(), original).to(stored.dtype)


def _round_keeping_mean(values: Tensor, original: Tensor, low: float, high: float, keeps_counts: bool) -> Tensor:
    """Rounds to the nearest integer, except in 16×16 blocks whose rounding errors do not cancel out.

    There, the values with the largest errors are rounded the other way, until the block has the sum of `values`.
    """
    rounded = values.round().clamp_(low, high)
    errors = values.sub_(rounded).clamp_(-0.5, 0.5).nan_to_num_()
    deficits = sum_blocks(errors, ROUNDING_PERIOD)
    is_biased = deficits.square() > _MIN_BIAS_SIGMAS**2 * sum_blocks(errors.square(), ROUNDING_PERIOD)
    if keeps_counts and (is_sparse := sum_blocks(original.abs().sub_(_MAX_COUNT_RATE), ROUNDING_PERIOD) < 0).any():
        deficits = sum_blocks(original - rounded, ROUNDING_PERIOD).where(is_sparse, deficits)
        is_biased |= is_sparse
    is_biased &= deficits.abs() > 0.5
    if not is_biased.any():
        return rounded
    padded = pad_to_multiple(rounded, ROUNDING_PERIOD)
    blocks, deficits = view_blocks(padded, ROUNDING_PERIOD), deficits[is_biased][:, None]
    block_errors, inputs = (
        view_blocks(pad_to_multiple(images, ROUNDING_PERIOD), ROUNDING_PERIOD)[is_biased].flatten(1)
        for images in (errors, original)
    )
    results, direction = blocks[is_biased].flatten(1), deficits.sign()
    # Among similar errors, prefer a step toward the input: photons stay where they were, and form no pattern.
    priority = direction * (block_errors + _INPUT_PREFERENCE * (inputs - results).nan_to_num().clamp(-1, 1))
    is_movable = (block_errors != 0) & (results + direction >= low) & (results + direction <= high)
    order = priority.where(is_movable, -torch.inf).argsort(dim=1, descending=True, stable=True)
    is_first = torch.arange(order.shape[1], device=order.device) < deficits.abs().round()
    is_moved = torch.zeros_like(is_movable).scatter_(1, order, is_first) & is_movable
    blocks[is_biased] = (results + direction * is_moved).unflatten(1, blocks.shape[3:])
    return padded[:, : values.shape[1], : values.shape[2]]
