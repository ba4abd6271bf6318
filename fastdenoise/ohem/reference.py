"""The mining ops in plain torch: the oracle, and what runs under export and on other devices."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise._runtime.entry_points import is_known_true
from fastdenoise._torch_internals import requires_reference_backend
from fastdenoise.ohem.checks import raise_for_bad_label
from fastdenoise.ohem.constants import (
    Axis,
    LossSettings,
    MiningSettings,
    PatchSettings,
    PixelSettings,
    RegionSettings,
    Rule,
    Window,
)

MAX_PAIRWISE_COUNT = 96


def _compute_magnitude(difference: Tensor) -> Tensor:
    # The gradient of abs() is 0 at NaN, which would hide it from GradScaler.
    return difference * torch.where(difference.isnan(), difference, difference.sign()).detach()


def _compute_pointwise_loss(input: Tensor, target: Tensor, loss: str, parameter: float | Tensor) -> Tensor:
    difference = input - target
    if loss == "l1":
        return _compute_magnitude(difference)
    if loss == "l2":
        return difference.square()
    if loss == "charbonnier":
        return (difference.square() + parameter * parameter).sqrt()
    if loss == "huber":
        clamped = difference.clamp(-parameter, parameter)  # type: ignore[arg-type]
        return clamped * (difference - clamped / 2)
    if loss == "l0":
        return (parameter * (_compute_magnitude(difference) + 1e-8).log()).exp()
    return (difference / (input.detach() + parameter)).square()


def _sum_patches(values: Tensor, window: Window) -> Tensor:
    sums = values.sum(1)
    for size, patch, stride, patches in reversed(window.get_spatial_axes(values.shape)):
        padded = F.pad(sums, (0, (patches - 1) * stride + patch - size))
        sums = padded.unfold(-1, patch, stride).sum(-1).movedim(-1, 1)
    return sums.contiguous()


def compute_patch_losses(
    input: Tensor, target: Tensor, mask: Tensor | None, tensor_parameter: Tensor | None,
    settings: PatchSettings | MiningSettings,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The mean loss and the summed weights of each patch."""
    window = Window.from_settings(settings)
    parameter = settings.parameter if tensor_parameter is None else tensor_parameter
    dtype = get_accumulation_dtype(input.dtype)
    mask = torch.ones_like(input, dtype=torch.bool) if mask is None else mask.expand(input.shape)
    weights, valid = mask.to(dtype), mask.bool()
    input, target = (torch.where(valid, tensor.to(dtype), 0) for tensor in (input, target))
    values = _compute_pointwise_loss(input, target, settings.loss, parameter)
    if tensor_parameter is not None:  # validating its value would wait for the device
        values = values * torch.where(tensor_parameter >= 0, 1.0, math.nan)
    if mask.is_floating_point():
        weights = torch.where(weights < 0, math.nan, weights)
        values = values * weights
    counts = _sum_patches(weights, window)
    return _sum_patches(torch.where(valid, values, 0), window) / torch.where(counts == 0, 1, counts), counts


def _rank_candidates(scores: Tensor, valid: Tensor) -> Tensor:
    """Each candidate's rank in its row: valid before invalid, NaN first, then by score, then by index."""
    is_nan = scores.isnan()
    tier, scores = torch.where(valid, (~is_nan).long(), 2), torch.where(is_nan, 0, scores)
    if torch.compiler.is_compiling() and is_known_true(scores.shape[1] <= MAX_PAIRWISE_COUNT):
        # The compiler fuses these comparisons with their neighbors, where each sort would be a call.
        index = torch.arange(scores.shape[1], device=scores.device)
        (own, other), (own_tier, other_tier) = ((t[:, :, None], t[:, None]) for t in (scores, tier.int()))
        is_harder = (other > own) | ((other == own) & (index < index[:, None]))
        return ((other_tier < own_tier) | ((other_tier == own_tier) & is_harder)).sum(2, dtype=torch.int32)
    order = scores.argsort(dim=1, descending=True, stable=True)
    return order.gather(1, tier.gather(1, order).argsort(dim=1, stable=True)).argsort(dim=1)


def _list_overlaps(axis: Axis, radius: int, device: torch.device) -> tuple[Tensor, ...]:
    """For each patch and each step within radius: the neighbor, both lengths and the shared length."""
    own = torch.arange(axis.patch_count, device=device)[:, None]
    other = (own + torch.arange(-radius, radius + 1, device=device)).clamp(0, axis.patch_count - 1)

    def measure_overlap(a: Tensor, b: Tensor) -> Tensor:
        end = (torch.minimum(a, b) * axis.stride + axis.patch_size).clamp(max=axis.size)
        return end - torch.maximum(a, b) * axis.stride

    return other, measure_overlap(own, own).expand_as(other), measure_overlap(other, other), measure_overlap(own, other)


def iterate_while(
    condition: Callable[..., Tensor], step: Callable[..., Any], state: Any, max_step_count: Any, operand: Tensor
) -> Any:
    """Where the values of `operand` cannot be read, it takes `max_step_count` steps; spare ones must change nothing."""
    if torch.compiler.is_compiling():
        return torch.while_loop(condition, step, state)
    can_stop_early = not (requires_reference_backend([operand]) or operand.is_meta)
    for _ in range(max_step_count):
        state = step(*state)
        if can_stop_early and not condition(*state):
            break
    return state


def suppress_overlaps(scores: Tensor, valid: Tensor, shape: Sequence[int], window: Window, iou: float) -> Tensor:
    """Which valid patches survive greedy non-maximum suppression."""
    axes = window.get_spatial_axes(shape)
    # Each table broadcasts to (patches of each axis..., steps of each axis...).
    neighbors = torch.zeros((), dtype=torch.int64, device=scores.device)
    lengths = []
    for index, axis in enumerate(axes):
        table_axes = tuple(slice(None) if i % len(axes) == index else None for i in range(2 * len(axes)))
        other, *of_axis = (
            t[table_axes] for t in _list_overlaps(axis, axis.compute_suppression_radius(iou), scores.device)
        )
        neighbors = neighbors * axis.patch_count + other
        lengths.append(of_axis)
    products = (functools.reduce(operator.mul, factors) for factors in zip(*lengths, strict=True))
    neighbors, area, other_area, shared = (t.flatten(len(axes)).flatten(0, -2) for t in (neighbors, *products))
    wide = torch.float32 if scores.is_mps else torch.float64
    close = shared.to(wide) / (area + other_area - shared).to(wide) > iou

    candidates, flat_scores = valid.flatten(1), scores.flatten(1)
    ranks = _rank_candidates(flat_scores, candidates)
    suppressors = close & (ranks[:, neighbors] < ranks[:, :, None]) & ~flat_scores.isnan()[:, :, None]

    # Each round decides at least the hardest undecided patch, so the fixed point is the greedy result.
    def step(_: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        return alive.clone(), candidates & ~(suppressors & alive[:, neighbors]).any(2)

    def has_changed(before: Tensor, alive: Tensor) -> Tensor:
        return (before != alive).any()

    _, alive = iterate_while(has_changed, step, (~candidates, candidates.clone()), candidates.shape[1], scores)
    return alive.view_as(valid)


def compute_region_order(losses: Tensor, image_indices: Tensor) -> Tensor:
    """The regions by image, and in each image the hardest first."""
    # A GPU's radix sort would put a NaN with the sign bit last.
    order = torch.where(losses.isnan(), math.nan, losses).argsort(descending=True, stable=True)
    return order[image_indices[order].argsort(stable=True)]


def select_regions(losses: Tensor, boxes: Tensor, image_indices: Tensor, settings: RegionSettings) -> Tensor:
    """Each round keeps the hardest remaining region of every image, and removes those that overlap it."""
    order, count = compute_region_order(losses, image_indices), losses.shape[0]
    boxes = torch.where(boxes.isfinite().all(1, keepdim=True), boxes, 0)[order]
    begins, ends = boxes[:, :2].contiguous(), boxes[:, 2:].contiguous()
    areas, images = (ends - begins).prod(1), image_indices[order]
    positions, image_starts = torch.arange(count, device=boxes.device), torch.searchsorted(images, images)

    def step(remaining: Tensor, kept: Tensor, round_count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ordinals = remaining.cumsum(0)
        hardest = torch.searchsorted(ordinals, (ordinals - remaining.long())[image_starts] + 1).clamp(max=count - 1)
        shared = (torch.minimum(ends, ends[hardest]) - torch.maximum(begins, begins[hardest])).clamp(min=0).prod(1)
        overlaps = shared / (areas + areas[hardest] - shared) > settings.iou
        is_hardest = remaining & (positions == hardest)
        return remaining & ~overlaps & ~is_hardest, kept | is_hardest, round_count + 1

    def is_unfinished(remaining: Tensor, _: Tensor, round_count: Tensor) -> Tensor:
        return remaining.any() & (round_count < settings.max_kept)

    state = positions >= 0, positions < 0, positions.new_zeros(())
    _, kept, _ = iterate_while(is_unfinished, step, state, torch.sym_min(settings.max_kept, count), losses)
    return torch.zeros_like(kept).scatter(0, order, kept)


def select_hardest(losses: Tensor, scores: Tensor, valid: Tensor, per_image: bool, rule: Rule) -> Tensor:
    """The mask of the kept candidates."""
    ratio, min_kept, threshold = rule
    forced = valid & ((losses > threshold) | scores.isnan())
    scores, valid, forced = (
        t[..., None].flatten(1) if per_image else t.flatten()[None] for t in (scores, valid, forced)
    )
    count = valid.sum(1, keepdim=True)
    by_ratio = (count.cpu() if count.is_mps else count).double().mul(ratio).ceil().long().to(count.device)
    k = torch.maximum(by_ratio, forced.sum(1, keepdim=True)).clamp(min=min_kept).minimum(count)
    return (_rank_candidates(scores, valid) < k).view(losses.shape)


def average_kept(losses: Tensor, kept: Tensor) -> Tensor:
    return torch.where(kept, losses, 0).sum() / kept.sum().clamp(min=1)


def mine_losses(
    losses: Tensor, scores: Tensor | None, mask: Tensor | None, settings: LossSettings | PixelSettings
) -> tuple[Tensor, Tensor]:
    """The mean loss and the kept candidates."""
    valid = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask.expand(losses.shape)
    scores = losses.detach() if scores is None else scores
    kept = select_hardest(losses.detach(), scores, valid, settings.per_image, Rule.from_settings(settings))
    return average_kept(losses, kept), kept


def mine_patches(
    input: Tensor, target: Tensor, mask: Tensor | None, tensor_parameter: Tensor | None, offset: Tensor | None,
    settings: MiningSettings,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The mean loss, the kept patches and the scores."""
    losses, counts = compute_patch_losses(input, target, mask, tensor_parameter, settings)
    scores = losses.detach() if offset is None else losses.detach() - offset
    valid = counts != 0
    if settings.nms_iou is not None:
        valid = suppress_overlaps(scores, valid, input.shape, Window.from_settings(settings), settings.nms_iou)
    kept = select_hardest(losses.detach(), scores, valid, settings.per_image, Rule.from_settings(settings))
    return average_kept(losses, kept), kept, scores


def compute_pixel_losses(logits: Tensor, labels: Tensor, weight: Tensor | None, settings: PixelSettings) -> Tensor:
    """The weighted cross-entropy of each pixel. Ignored pixels hold a finite value with no gradient."""
    classes, ignore_index, smoothing = logits.shape[1], settings.ignore_index, settings.label_smoothing
    if labels.is_cpu and not (torch.compiler.is_compiling() or requires_reference_backend([logits])):
        raise_for_bad_label(labels, classes, ignore_index)
    valid = labels != ignore_index
    index = labels.clamp(0, classes - 1)
    log_softmax = torch.where(valid.unsqueeze(1), logits.to(get_accumulation_dtype(logits.dtype)), 0).log_softmax(1)
    losses = -log_softmax.gather(1, index.unsqueeze(1)).squeeze(1)
    if weight is not None:
        losses = losses * weight[index]
    if smoothing:
        weighted = log_softmax if weight is None else log_softmax * weight.view(-1, *[1] * (logits.dim() - 2))
        losses = (1 - smoothing) * losses - smoothing * weighted.mean(1)
    return losses * torch.where(valid & (index != labels), math.nan, 1.0).to(losses.dtype)


def mine_pixels(
    logits: Tensor, labels: Tensor, weight: Tensor | None, settings: PixelSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean loss, the kept pixels and the scores."""
    losses, valid = compute_pixel_losses(logits, labels, weight, settings), labels != settings.ignore_index
    return *mine_losses(losses, None, valid, settings), torch.where(valid, losses.detach(), 0)
