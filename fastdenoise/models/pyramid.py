"""The Laplacian pyramid that `EquivariantUNet` reads. It works in place where it can, since allocation is slow."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Band(NamedTuple):
    """One level of the pyramid, at the resolution of its 2×2 cells."""

    detail: Tensor
    """(N, C, 4, h, w): each pixel minus `background`."""
    background: Tensor
    """(N, C, h, w): the smoothed mean of the cells."""
    power: Tensor
    """(N, C, h, w): the mean square of `detail`."""


def compute_binomial_sums(padded: Tensor) -> Tensor:
    """Returns the 3×3 sums of (..., H + 2, W + 2), with binomial weights that total 16."""
    rows = torch.add(padded[..., :-2, :], padded[..., 1:-1, :], alpha=2).add_(padded[..., 2:, :])
    return torch.add(rows[..., :-2], rows[..., 1:-1], alpha=2).add_(rows[..., 2:])


def apply_binomial_filter(images: Tensor) -> Tensor:
    """Of 3×3 pixels, with the border replicated."""
    return compute_binomial_sums(F.pad(images, (1, 1, 1, 1), "replicate")).div_(16)


def average_cells(images: Tensor) -> Tensor:
    """Returns the mean of each 2×2 cell. It is faster than `avg_pool2d` on contiguous images."""
    rows = images[:, :, ::2] + images[:, :, 1::2]
    return (rows[..., ::2] + rows[..., 1::2]).div_(4)


def copy_cells(images: Tensor) -> Tensor:
    """Returns (N, C, H, W) as a contiguous (N, C, 4, H / 2, W / 2)."""
    cells = images.unflatten(2, (-1, 2)).unflatten(4, (-1, 2)).permute(0, 1, 3, 5, 2, 4)
    return cells.clone(memory_format=torch.contiguous_format).flatten(2, 3)


def build_pyramid(cells: Tensor, level_count: int) -> list[Band]:
    """Overwrites `cells`, which `copy_cells` returned."""
    mean = cells.mean(2)
    background = apply_binomial_filter(mean)
    first, *others = cells.sub_(background[:, :, None]).unbind(2)
    power = first.square()
    for plane in others:
        power.addcmul_(plane, plane)
    coarser = build_pyramid(copy_cells(mean), level_count - 1) if level_count > 1 else []
    return [Band(cells, background, power.div_(4)), *coarser]
