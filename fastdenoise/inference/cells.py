"""Maps with one value for each 8×8 cell of an image. The grid starts at the image's corner, whatever the tiles."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.inference.tiling import Region

CELL_SIDE = 8
_CPU_STRIP_SIZE, _ACCELERATOR_STRIP_SIZE = 2**18, 2**24  # values


def count_cells(length: int) -> int:
    return -(-length // CELL_SIDE)


def get_cell_region(region: Region) -> Region:
    """Returns the cells that `region` overlaps."""
    rows, columns = (slice(span.start // CELL_SIDE, count_cells(span.stop)) for span in region)
    return rows, columns


def list_strips(images: Tensor, multiple: int, device: torch.device) -> list[slice]:
    """Returns ranges of rows of (..., H, W), a `multiple` high, whose temporaries stay in a CPU's cache."""
    size, height = _CPU_STRIP_SIZE if device.type == "cpu" else _ACCELERATOR_STRIP_SIZE, images.shape[-2]
    step = max(size * height // (images.numel() * multiple), 1) * multiple
    return [slice(top, top + step) for top in range(0, height, step)]


def pad_to_multiple(images: Tensor, side: int) -> Tensor:
    """Pads the bottom and right of (..., H, W) with zeros."""
    padding = 0, -images.shape[-1] % side, 0, -images.shape[-2] % side
    return F.pad(images, padding) if any(padding) else images


def sum_blocks(images: Tensor, side: int = CELL_SIDE) -> Tensor:
    """Returns the sum of each block of (..., H, W), including partial ones."""
    return pad_to_multiple(images, side).unflatten(-2, (-1, side)).sum(-2).unflatten(-1, (-1, side)).sum(-1)


def pad_map(values: Tensor, radius: int = 1) -> Tensor:
    return F.pad(values, (radius,) * 4, "replicate")


def sum_neighbors(values: Tensor, radius: int) -> Tensor:
    """Returns the box sum of a map (C, h, w), with zeros beyond its border."""
    side = 2 * radius + 1
    return F.pad(values, (radius,) * 4).unfold(1, side, 1).sum(-1).unfold(2, side, 1).sum(-1)


def compute_local_minimum(values: Tensor, radius: int) -> Tensor:
    side = 2 * radius + 1
    return pad_map(values, radius).unfold(1, side, 1).amin(-1).unfold(2, side, 1).amin(-1)


def compute_local_median(values: Tensor) -> Tensor:
    """Returns the 3×3 median of a map (C, h, w), from the sorted triples of its columns."""
    padded = pad_map(values)
    low, middle, high = _sort_triples(padded, 1)
    medians = _sort_triples(low, 2)[2], _sort_triples(middle, 2)[1], _sort_triples(high, 2)[0]
    return medians[0].clamp(medians[1].minimum(medians[2]), medians[1].maximum(medians[2]))


def _sort_triples(values: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    first, second, third = (values.narrow(dim, start, values.shape[dim] - 2) for start in range(3))
    low, high = first.minimum(second), first.maximum(second)
    return low.minimum(third), third.clamp(low, high), high.maximum(third)


def upsample_map(padded: Tensor, height: int, width: int) -> Tensor:
    """Interpolates a map (..., h + 2, w + 2), which has a margin of one cell, to (..., height, width) pixels."""
    positions = (torch.arange(CELL_SIDE, dtype=padded.dtype, device=padded.device) + 0.5) / CELL_SIDE - 0.5
    weights = torch.stack([(-positions).clamp(min=0), 1 - positions.abs(), positions.clamp(min=0)])
    rows = (padded.unfold(-1, 3, 1) @ weights).flatten(-2)
    return (weights.T @ rows.unfold(-2, 3, 1).mT).flatten(-3, -2)[..., :height, :width]


def crop_padded_map(padded: Tensor, region: Region) -> Tensor:
    """Returns the cells of `region` with their margin, from a map that has a margin of one cell."""
    rows, columns = get_cell_region(region)
    return padded[..., rows.start : rows.stop + 2, columns.start : columns.stop + 2]
