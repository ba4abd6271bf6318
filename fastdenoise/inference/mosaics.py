"""Color filter mosaics: their detection, and their color sites."""

import itertools

import torch
from torch import Tensor

from fastdenoise.inference.tiling import spread_patches
from fastdenoise.models.bases import view_blocks
from fastdenoise.raw import BAYER_PATTERNS

BAYER_PERIOD = 2, 2

_BLOCK_SIDE = 16
_MIN_BLOCK_COUNT = 4
# White noise gives a ratio of 1, demosaiced images less, and photos through a Bayer filter over 100.
_MIN_POWER_RATIO = 10.0
_PATCH_COUNT, _PATCH_SIDE = 16, 128


def validate_mosaic_option(mosaic: str) -> None:
    choices = "auto", "none", *BAYER_PATTERNS
    if mosaic not in choices:
        raise ValueError(f"mosaic must be one of {', '.join(choices)}, got {mosaic!r}")


def is_mosaic(frame: Tensor) -> bool:
    """Whether a stored frame (C, H, W) is an undemosaiced 2×2 mosaic. Gain and offset do not affect the result.

    The diagonal difference of a cell, R + B - 2G, is nearly constant within a block of a mosaic. In any other
    image it has zero mean. The test compares the power of its block means with that expected from its variance.
    """
    channel_count, height, width = frame.shape
    if channel_count != 1 or min(height, width) < _BLOCK_SIDE:
        return False
    regions = spread_patches(height, width, _PATCH_COUNT, _PATCH_SIDE)
    patches = torch.stack([frame[0, *region] for region in regions]).cpu().double()
    blocks = view_blocks(patches, _BLOCK_SIDE).flatten(0, 2)
    differences = (blocks[:, ::2, ::2] + blocks[:, 1::2, 1::2] - blocks[:, ::2, 1::2] - blocks[:, 1::2, ::2]).flatten(1)
    differences = differences[differences.isfinite().all(dim=1)]
    if len(differences) < _MIN_BLOCK_COUNT:
        return False
    mean_power = differences.mean(dim=1).square().sum() * differences.shape[1]
    return bool(mean_power > _MIN_POWER_RATIO * differences.var(dim=1).sum())


def split_sites(frame: Tensor, period: tuple[int, int]) -> list[Tensor]:
    """Returns a view of `frame` (1, H, W) for each position in a cell of size `period`."""
    offsets = itertools.product(*(range(min(step, size)) for step, size in zip(period, frame.shape[1:], strict=True)))
    return [frame[:, row :: period[0], column :: period[1]] for row, column in offsets]


def pad_to_whole_cells(frame: Tensor) -> Tensor:
    """Pads odd sides of a Bayer mosaic (1, H, W) with the nearest row or column of the same colors."""
    for dim in 1, 2:
        if (size := frame.shape[dim]) % 2:
            frame = torch.cat([frame, frame.narrow(dim, max(size - 2, 0), 1)], dim)
    return frame
