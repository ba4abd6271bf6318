"""Neighbor2Neighbor's subsampling (Huang et al. 2021): two noisy images from one."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_neighbor_indices(images: Tensor) -> tuple[Tensor, Tensor]:
    """For each 2×2 cell, two random pixels that share a side, as indices 0 to 3."""
    batch_size, _, height, width = images.shape
    draws = torch.randint(8, (batch_size, 1, 1, height // 2, width // 2), device=images.device)
    first = draws & 3
    return first, first ^ (1 + (draws >> 2))


def subsample(images: Tensor, indices: Tensor) -> Tensor:
    cells = F.pixel_unshuffle(images, 2).unflatten(1, (-1, 4))
    return cells.take_along_dim(indices, dim=2).squeeze(2)
