"""Bayer mosaics: packing into four planes, sampling from RGB images, and interpolating back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise._checks import check_tensor

BAYER_PATTERNS = ("RGGB", "GRBG", "GBRG", "BGGR")
"""The colors of a 2×2 cell in row-major order. A pattern's index is the index of its red pixel."""
PLANE_COLORS = [0, 1, 1, 2]
"""The RGB channel of each packed plane."""


def _get_plane_order(pattern: str) -> list[int]:
    """Maps a packed plane to its index in the cell. The permutation is its own inverse."""
    if pattern not in BAYER_PATTERNS:
        raise ValueError(f"pattern must be one of {', '.join(BAYER_PATTERNS)}, got {pattern!r}")
    return [plane ^ BAYER_PATTERNS.index(pattern) for plane in range(4)]


def check_channel_count(name: str, images: Tensor, channel_count: int) -> None:
    check_tensor(name, images)
    if images.dim() < 3 or images.shape[-3] != channel_count:
        raise ValueError(f"{name} must have shape (..., {channel_count}, H, W), got {tuple(images.shape)}")


def check_even_sides(name: str, images: Tensor) -> None:
    height, width = images.shape[-2:]
    if height % 2 or width % 2:
        raise ValueError(f"{name} must have an even height and width, got height={height}, width={width}")


def pack_bayer(mosaic: Tensor, pattern: str = "RGGB") -> Tensor:
    """Splits a mosaic (..., 1, H, W) of any dtype into planes (..., 4, H/2, W/2).

    For every `pattern` the planes are red, the green of red's rows, the green of blue's rows, and blue.

    Args:
        mosaic: (..., 1, H, W), with even H and W.
        pattern: "RGGB", "GRBG", "GBRG" or "BGGR".

    Raises:
        ValueError: if the shape or `pattern` is invalid.
    """
    order = _get_plane_order(pattern)
    check_channel_count("mosaic", mosaic, 1)
    check_even_sides("mosaic", mosaic)
    return torch.cat([mosaic[..., index // 2 :: 2, index % 2 :: 2] for index in order], dim=-3)


def unpack_bayer(packed: Tensor, pattern: str = "RGGB") -> Tensor:
    """The inverse of `pack_bayer`: planes (..., 4, H, W) to a mosaic (..., 1, 2H, 2W).

    Args:
        packed: (..., 4, H, W), of any dtype.
        pattern: that of the result, as in `pack_bayer`.

    Raises:
        ValueError: if the shape or `pattern` is invalid.
    """
    order = _get_plane_order(pattern)
    check_channel_count("packed", packed, 4)
    *leading, _, height, width = packed.shape
    mosaic = packed.new_empty((*leading, 1, 2 * height, 2 * width))
    for plane, index in enumerate(order):
        mosaic[..., index // 2 :: 2, index % 2 :: 2] = packed[..., plane : plane + 1, :, :]
    return mosaic


def sample_bayer(images: Tensor, pattern: str) -> Tensor:
    """The packed planes that a sensor records of RGB images (..., 3, H, W) with even sides."""
    planes = zip(PLANE_COLORS, _get_plane_order(pattern), strict=True)
    return torch.stack([images[..., color, index // 2 :: 2, index % 2 :: 2] for color, index in planes], dim=-3)


def _interpolate_plane(mosaic: Tensor, plane: int, index: int) -> Tensor:
    """RGB at the pixels of one plane, which has `index` in the cell. `mosaic` has 2 pixels of padding."""
    height, width = (size - 4 for size in mosaic.shape[-2:])

    def shift(row: int, column: int) -> Tensor:
        top, left = 2 + index // 2 + row, 2 + index % 2 + column
        return mosaic[..., top : top + height - 1 : 2, left : left + width - 1 : 2]

    center = shift(0, 0)
    horizontal, vertical = shift(0, -1) + shift(0, 1), shift(-1, 0) + shift(1, 0)
    far_horizontal, far_vertical = shift(0, -2) + shift(0, 2), shift(-2, 0) + shift(2, 0)
    diagonal = shift(-1, -1) + shift(-1, 1) + shift(1, -1) + shift(1, 1)
    # The first color is that of the plane's own rows: red for planes 0 and 1, blue for 2 and 3.
    if PLANE_COLORS[plane] == 1:
        first = (5 * center + 4 * horizontal - far_horizontal - diagonal + far_vertical / 2) / 8
        last = (5 * center + 4 * vertical - far_vertical - diagonal + far_horizontal / 2) / 8
        colors = [first, center, last]
    else:
        green = (4 * center + 2 * (horizontal + vertical) - far_horizontal - far_vertical) / 8
        colors = [center, green, (6 * center + 2 * diagonal - 1.5 * (far_horizontal + far_vertical)) / 8]
    return torch.cat(colors if plane < 2 else colors[::-1], dim=-3)


def demosaic_bayer(packed: Tensor, pattern: str) -> Tensor:
    """Planes (..., 4, H, W) to RGB (..., 3, 2H, 2W), by gradient-corrected interpolation (Malvar et al. 2004)."""
    *leading, _, height, width = packed.shape
    order, images = _get_plane_order(pattern), packed.new_empty((*leading, 3, 2 * height, 2 * width))
    if packed.numel():
        padded = F.pad(packed.reshape(-1, 4, height, width), (1, 1, 1, 1), "replicate")
        mosaic = unpack_bayer(padded.reshape(*leading, 4, height + 2, width + 2), pattern)
        for plane, index in enumerate(order):
            images[..., index // 2 :: 2, index % 2 :: 2] = _interpolate_plane(mosaic, plane, index)
    return images
