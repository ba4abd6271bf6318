"""Orthonormal bases that the networks and the noise models share."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU = torch.device("cpu")


@functools.cache
@torch.inference_mode(False)
def get_opponent_basis(channels: int, device: torch.device = _CPU) -> Tensor:
    """The first row is the mean. For RGB the others are red against blue, and green against magenta."""
    if channels != 3:
        return get_cosine_basis(channels, device)
    rows = [[1.0, 1, 1], [1, 0, -1], [-1, 2, -1]]
    return F.normalize(torch.tensor(rows, dtype=torch.float32, device=device), dim=1)


@functools.cache
@torch.inference_mode(False)
def get_cosine_basis(size: int, device: torch.device) -> Tensor:
    """The DCT-II; its rows rise in frequency."""
    index = torch.arange(size, dtype=torch.float32, device=device)
    return F.normalize(torch.cos(math.pi / size * index[:, None] * (index + 0.5)), dim=1)


def mix_channels(matrix: Tensor, images: Tensor) -> Tensor:
    """Multiplies each pixel of (N, C, H, W) by a matrix, (C', C) or one for each image."""
    return (matrix.to(images.dtype) @ images.flatten(2)).unflatten(2, images.shape[2:])


def view_blocks(images: Tensor, size: int) -> Tensor:
    """(..., H, W) as (..., rows, cols, size, size), without the rows and columns left over."""
    return images.unfold(-2, size, size).unfold(-2, size, size)


def apply_block_dct(blocks: Tensor, inverse: bool = False) -> Tensor:
    """The 2-d DCT of (..., size, size)."""
    basis = get_cosine_basis(blocks.shape[-1], blocks.device).to(blocks.dtype)
    basis = basis if inverse else basis.T
    return ((blocks @ basis).mT @ basis).mT
