"""The noise functions as one would write them in PyTorch for speed, with the same gradients.

They draw contiguous numbers, for which torch's samplers are several times faster than for other layouts.
"""

from typing import Any

import torch
from torch import Tensor

from fastdenoise.noise.constants import Level, get_pixel_shape


def _draw_like(sampler: Any, x: Tensor, *shape: int) -> Tensor:
    numbers: Tensor = sampler(shape or x.shape, dtype=x.dtype, device=x.device)
    return numbers


def _add_scaled(x: Tensor, scale: Level, noise: Tensor) -> Tensor:
    return torch.addcmul(x, scale, noise) if isinstance(scale, Tensor) else torch.add(x, noise, alpha=scale)


def _add_shot_noise(x: Tensor, shot: Level) -> Tensor:
    # Compiled, torch.poisson fails on any layout but the contiguous one.
    return torch.poisson((x / shot).flatten()).view(x.shape) * shot


def compute_deviation(x: Tensor, shot: Level, read_var: Level) -> Tensor:
    return (shot * x.relu() + read_var).sqrt()


def gaussian_noise(x: Tensor, sigma: Level) -> Tensor:
    return _add_scaled(x, sigma, _draw_like(torch.randn, x))


def poisson_gaussian_noise(x: Tensor, shot: Level, read_var: Level, exact: bool = True) -> Tensor:
    if not exact:
        return gaussian_noise(x, compute_deviation(x, shot, read_var))
    noisy = gaussian_noise(_add_shot_noise(x, shot), read_var**0.5)
    if not x.requires_grad:
        return noisy
    spread = compute_deviation(x, shot, read_var)
    return torch.addcmul(x, spread, (noisy.detach() - x.detach()) / spread.detach())


def sensor_noise(
    x: Tensor,
    shot: Level,
    read_scale: Level,
    tukey_lambda: Level,
    row_sigma: Level,
    quant_step: Level,
    planes_per_row: int = 1,
) -> Tensor:
    u = _draw_like(torch.rand, x)
    noisy = _add_scaled(
        _add_shot_noise(x.detach(), shot), read_scale / tukey_lambda, u**tukey_lambda - (1 - u) ** tukey_lambda
    )
    rows = _draw_like(torch.randn, x, *x.shape[:-3], x.shape[-3] // planes_per_row, x.shape[-2], 1)
    noisy = _add_scaled(noisy, row_sigma, rows.repeat_interleave(planes_per_row, -3) if planes_per_row > 1 else rows)
    noisy = _add_scaled(noisy, quant_step, _draw_like(torch.rand, x) - 0.5)
    return x + (noisy - x.detach()) if x.requires_grad else noisy


def _draw_kept_pixels(x: Tensor, p: Level, spatial_dims: int) -> Tensor:
    return torch.rand(get_pixel_shape(x.shape, spatial_dims), device=x.device) >= p


def bernoulli_noise(x: Tensor, p: Level, return_mask: bool = False, spatial_dims: int = 2) -> Any:
    kept = _draw_kept_pixels(x, p, spatial_dims)
    return (x * kept, kept) if return_mask else x * kept


def impulse_noise(x: Tensor, p: Level, spatial_dims: int = 2) -> Tensor:
    return torch.where(_draw_kept_pixels(x, p, spatial_dims), x, _draw_like(torch.rand, x))


def integer_gaussian_noise(x: Tensor, sigma: float) -> Tensor:
    white = torch.iinfo(x.dtype).max
    noise = torch.empty(x.shape, device=x.device).normal_(0.5, sigma * white)  # the offset makes truncation round
    return noise.add_(x).clamp_(0, white).to(x.dtype)
