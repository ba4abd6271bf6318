"""The patch geometry, and the types of the mining ops."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastdenoise._runtime.specs import TensorSpec

LOSSES = ("l1", "l2", "charbonnier", "huber", "l0", "relative_l2")
Sides = int | Sequence[int]


class Rule(NamedTuple):
    """Of V candidates, k = min(V, max(ceil(ratio · V), min_kept, #{loss > threshold})) are kept."""

    ratio: float
    min_kept: int
    threshold: float

    @staticmethod
    def from_settings(settings: Any) -> "Rule":
        return Rule(settings.ratio, settings.min_kept, settings.threshold)


class Axis(NamedTuple):
    """The patches along one side of an image."""

    size: int
    patch_size: int
    stride: int
    patch_count: int

    def compute_suppression_radius(self, iou: float) -> int:
        """How many strides apart two patches can be and still overlap by more than `iou`."""
        by_iou = int(self.patch_size * (1 - iou) / self.stride + 1e-6)
        return min((self.patch_size - 1) // self.stride, by_iou, self.patch_count - 1)


class CropAxis(NamedTuple):
    """The crops along one side, in the target's pixels. `scale` is the target's size over the source's."""

    patches: Axis
    margin: int
    scale: int
    crop_size: int


def _create_axis(size: int, patch_size: int, stride: int) -> Axis:
    if isinstance(size, int) and patch_size >= size:
        return Axis(size, max(size, 1), max(size, 1), 1)
    excess = size - patch_size if isinstance(size, int) else torch.sym_max(size - patch_size, 0)
    return Axis(size, patch_size, stride, (excess + stride - 1) // stride + 1)


class Window(NamedTuple):
    """A 2-D image counts as a volume of one slice."""

    patch_depth: int
    patch_height: int
    patch_width: int
    depth_stride: int
    vertical_stride: int
    horizontal_stride: int

    @staticmethod
    def from_settings(settings: Any) -> "Window":
        return Window._make(getattr(settings, field) for field in Window._fields)

    def get_axes(self, shape: Sequence[int]) -> tuple[Axis, Axis, Axis]:
        """Depth, vertical and horizontal, for the shape (N, C, H, W) or (N, C, D, H, W)."""
        depth, height, width = (1, *shape[2:])[-3:]
        return (
            _create_axis(depth, self.patch_depth, self.depth_stride),
            _create_axis(height, self.patch_height, self.vertical_stride),
            _create_axis(width, self.patch_width, self.horizontal_stride),
        )

    def get_spatial_axes(self, shape: Sequence[int]) -> tuple[Axis, ...]:
        """One for each spatial axis of `shape`."""
        return self.get_axes(shape)[2 - len(shape) :]

    def compute_grid_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape[0], *(axis.patch_count for axis in self.get_spatial_axes(shape))


class PatchOperands[T](NamedTuple):
    input: T
    target: T
    mask: T | None
    tensor_parameter: T | None


class PatchSettings(NamedTuple):
    patch_depth: int
    patch_height: int
    patch_width: int
    depth_stride: int
    vertical_stride: int
    horizontal_stride: int
    loss: str
    parameter: float
    backend: str


class PatchLosses[T](NamedTuple):
    losses: T
    counts: T
    """The summed weights of each patch's values. Without a floating-point mask, the number of valid ones."""


class MiningOperands[T](NamedTuple):
    input: T
    target: T
    mask: T | None
    tensor_parameter: T | None
    score_offset: T | None


class MiningSettings(NamedTuple):
    """Starts with the fields of `PatchSettings`."""

    patch_depth: int
    patch_height: int
    patch_width: int
    depth_stride: int
    vertical_stride: int
    horizontal_stride: int
    loss: str
    parameter: float
    backend: str
    ratio: float
    min_kept: int
    threshold: float
    nms_iou: float | None
    per_image: bool


class MinedPatches[T](NamedTuple):
    loss: T
    kept: T
    kept_count: T
    scores: T
    counts: T


class PatchBackwardOperands[T](NamedTuple):
    input: T
    target: T
    mask: T | None
    tensor_parameter: T | None
    counts: T
    kept: T | None
    kept_count: T | None
    grad_output: T
    """One value for each patch; or, with `kept`, one value that the kept patches share equally."""


class PatchBackwardSettings(NamedTuple):
    """Starts with the fields of `PatchSettings`."""

    patch_depth: int
    patch_height: int
    patch_width: int
    depth_stride: int
    vertical_stride: int
    horizontal_stride: int
    loss: str
    parameter: float
    backend: str
    needs_input: bool
    needs_target: bool


class PatchGradients[T](NamedTuple):
    grad_input: T | None
    grad_target: T | None


class LossOperands[T](NamedTuple):
    losses: T
    scores: T | None
    mask: T | None


class LossSettings(NamedTuple):
    backend: str
    ratio: float
    min_kept: int
    threshold: float
    per_image: bool


class MinedLosses[T](NamedTuple):
    loss: T
    kept: T
    kept_count: T


class LossBackwardOperands[T](NamedTuple):
    kept: T
    kept_count: T
    grad_output: T


class LossBackwardSettings(NamedTuple):
    backend: str
    is_channels_last: bool


class LossGradients[T](NamedTuple):
    grad_losses: T


class RegionOperands[T](NamedTuple):
    losses: T
    boxes: T
    image_indices: T


class RegionSettings(NamedTuple):
    backend: str
    max_kept: int
    iou: float
    """A value of the boxes' dtype; infinity turns suppression off."""


class SelectedRegions[T](NamedTuple):
    kept: T


class PixelOperands[T](NamedTuple):
    logits: T
    labels: T
    weight: T | None


class PixelSettings(NamedTuple):
    ignore_index: int
    label_smoothing: float
    backend: str
    ratio: float
    min_kept: int
    threshold: float
    per_image: bool


class MinedPixels[T](NamedTuple):
    loss: T
    kept: T
    kept_count: T
    scores: T
    peaks: T
    """Each pixel's largest logit."""
    sums: T
    """Each pixel's sum of exp(logit - peak), or 0 if it is ignored."""


class PixelBackwardOperands[T](NamedTuple):
    logits: T
    labels: T
    weight: T | None
    kept: T
    kept_count: T
    peaks: T
    sums: T
    grad_output: T


class PixelGradients[T](NamedTuple):
    grad_logits: T


class CropOperands[T](NamedTuple):
    source: T
    target: T
    mask: T | None
    kept: T


class CropSettings(NamedTuple):
    patch_depth: int
    patch_height: int
    patch_width: int
    depth_stride: int
    vertical_stride: int
    horizontal_stride: int
    depth_margin: int
    vertical_margin: int
    horizontal_margin: int
    depth_scale: int
    vertical_scale: int
    horizontal_scale: int
    crop_count: int
    backend: str

    def get_axes(self, target_shape: Sequence[int]) -> list[CropAxis]:
        """Depth, vertical and horizontal. A crop covers its patch and margins with whole pixels of the source."""
        margins = self.depth_margin, self.vertical_margin, self.horizontal_margin
        scales = self.depth_scale, self.vertical_scale, self.horizontal_scale
        axes = []
        for axis, margin, scale in zip(Window.from_settings(self).get_axes(target_shape), margins, scales, strict=True):
            step = math.gcd(int(axis.stride), scale) if scale > 1 else 1
            max_lead = scale - step + -margin % step  # how far rounding can move a crop's origin
            size = (max_lead + axis.patch_size + 2 * margin + scale - 1) // scale * scale
            axes.append(CropAxis(axis, margin, scale, min(size, axis.size)))
        return axes


class CropResults[T](NamedTuple):
    source: T
    target: T
    mask: T
    origins: T


# What the launchers take.


class PatchProblem(NamedTuple):
    """The images have one shape, (N, C, D, H, W), and any strides."""

    input: TensorSpec
    target: TensorSpec
    mask: TensorSpec | None
    is_channels_last: bool
    depth: Axis
    vertical: Axis
    horizontal: Axis
    loss: str
    parameter: float
    tensor_parameter: TensorSpec | None


class PatchGrids(NamedTuple):
    """(N, layers, rows, columns), any strides. `scores` are losses - score_offset; `validity` copies the counts."""

    losses: TensorSpec
    counts: TensorSpec
    score_offset: TensorSpec | None = None
    scores: TensorSpec | None = None
    validity: TensorSpec | None = None


class Upstream(NamedTuple):
    """The first three are (N, layers, rows, columns) with any strides."""

    grad_output: TensorSpec
    counts: TensorSpec
    kept: TensorSpec | None
    kept_count: TensorSpec | None


class PixelProblem(NamedTuple):
    """Logits of any strides, as (images, classes, pixels). Channels-last ones count as one pixel for each image."""

    dtype: torch.dtype
    logits: TensorSpec
    labels: TensorSpec
    weight: TensorSpec | None
    weight_sum: TensorSpec | None
    label_smoothing: float
    image_count: int
    class_count: int
    pixel_count: int
    peaks: TensorSpec
    sums: TensorSpec


class RegionProblem(NamedTuple):
    """Contiguous tensors. The Triton backend gets `order`, the regions by image and by loss, and `kept` cleared."""

    losses: TensorSpec
    boxes: TensorSpec
    image_indices: TensorSpec
    order: TensorSpec | None
    kept: TensorSpec
    region_count: int
    max_kept: int
    iou: float


class SelectionProblem(NamedTuple):
    """Contiguous groups of candidates. One whose validity is 0 is left out."""

    losses: TensorSpec
    scores: TensorSpec
    validity: TensorSpec | None
    group_count: int
    group_size: int
    ratio: float
    min_kept: int
    threshold: float
    mean_loss: TensorSpec
    kept: TensorSpec
    kept_count: TensorSpec
