"""The sample of an image from which a network computes its whole-image statistics."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastdenoise.inference.cells import CELL_SIDE
from fastdenoise.inference.noise_estimation import ChannelNoise
from fastdenoise.inference.normalization import Levels, Normalization, normalize
from fastdenoise.inference.tiling import spread_patches
from fastdenoise.inference.value_range import estimate_value_range
from fastdenoise.models.bases import view_blocks

_PATCH_COUNT, _PATCH_SIDE = 16, 256
_MAX_PIXELS = _PATCH_COUNT * _PATCH_SIDE**2
_VALID_BLOCK_SIDES = 64, 32, 16
_BLOCK_SIDE = 2 * CELL_SIDE
_FLAT_QUANTILE, _MAX_FLAT_SIGMAS = 0.2, 2.5
_VARIANCE_PER_FLOOR = 1.25


def extract_sample(frame: Tensor, levels: tuple[float, float] | None = None) -> Tensor:
    """Returns the argument of `Denoiser.for_image` for a stored frame (C, H, W): (N, C, h, w), with white at 1.

    `levels` is (black, white); the default is `estimate_value_range(frame)`.
    """
    _, height, width = frame.shape
    if height * width <= _MAX_PIXELS:
        patches = frame[None]
    else:
        regions = spread_patches(height, width, _PATCH_COUNT, _PATCH_SIDE)
        patches = torch.stack([frame[:, *region] for region in regions])
    if patches.is_floating_point() and not patches.isfinite().all():
        blocks = _select_valid_blocks(frame)
        patches = patches if blocks is None else blocks
    return normalize(patches, *(levels or estimate_value_range(frame)))


def _select_valid_blocks(frame: Tensor) -> Tensor | None:
    """Returns square blocks without missing values, or None if such blocks hold under half of the valid pixels.

    A region of missing values looks noise-free once it is filled, which would lower the noise estimate.
    """
    is_valid = frame.isfinite().all(dim=0)
    for side in (side for side in _VALID_BLOCK_SIDES if side <= min(is_valid.shape)):
        indices = view_blocks(is_valid, side).all(-1).all(-1).nonzero()
        pixel_count = len(indices) * side**2
        if 2 * pixel_count > is_valid.count_nonzero():
            rows, columns = indices[:: math.ceil(pixel_count / _MAX_PIXELS)].unbind(1)
            return view_blocks(frame, side)[:, rows, columns].transpose(0, 1)
    return None


def extract_usable_blocks(frame: Tensor, is_usable: Tensor, normalization: Normalization, max_count: int) -> Tensor:
    """Returns normalized blocks (N, C, 16, 16) of a stored frame, spread over those whose cells are all usable.

    If there is no such block, they are spread over the frame.
    """
    blocks = view_blocks(frame, _BLOCK_SIDE)
    is_selected = view_blocks(is_usable.all(dim=0), 2).all(-1).all(-1)[: blocks.shape[1], : blocks.shape[2]]
    indices = (is_selected | ~is_selected.any()).nonzero()
    indices = indices[:: math.ceil(len(indices) / max_count)]
    corners = (indices * _BLOCK_SIDE).tolist()
    regions = [(slice(top, top + _BLOCK_SIDE), slice(left, left + _BLOCK_SIDE)) for top, left in corners]
    # Indexing is not implemented for unsigned types of over 8 bits.
    return normalization.apply(torch.stack([frame[:, *region] for region in regions]), regions)[0]


def add_noise_blocks(blocks: Tensor, noise: Sequence[ChannelNoise], levels: Levels) -> Tensor:
    """Where strokes fill the image, no block shows the noise alone. Then blocks of the estimated noise are appended.

    `blocks` (N, C, 16, 16) are normalized by `levels`, at which the noise has a standard deviation of about 1.
    """
    if any(channel.is_dense for channel in noise) or blocks.std((2, 3)).quantile(_FLAT_QUANTILE) < _MAX_FLAT_SIGMAS:
        return blocks
    (black, white), backgrounds = levels, blocks.flatten(2).median(dim=2).values.cpu()
    variances = [
        np.interp(black + (white - black) * values.double().numpy(), channel.brightnesses, channel.variances)
        for values, channel in zip(backgrounds.T, noise, strict=True)
    ]
    sigmas = (_VARIANCE_PER_FLOOR * torch.from_numpy(np.stack(variances, axis=1))).sqrt() / (white - black)
    draws = torch.randn(blocks.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return torch.cat([blocks, (backgrounds[..., None, None] + sigmas[..., None, None] * draws).to(blocks)])
