"""The noise models in plain torch, with torch's own samplers.

`draw_outcome` does all that is random, and `apply_outcome` all that is differentiable. An outcome is

    gaussian, heteroscedastic   the standard normal numbers
    poisson_gaussian, sensor    the noisy values
    bernoulli, impulse          the new value of each pixel, or KEPT
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdenoise.noise.constants import MAX_LEVELS, MODELS, get_level_bounds, get_pixel_shape
from fastdenoise.noise.integers import convert_from_storage, convert_to_storage

KEPT = -1.0
# Above it torch.poisson overflows on a GPU, and a Poisson count is normal to within 1e-5.
_MAX_TORCH_RATE = 2.0**31


def _list_level_tensors(
    model: str, numbers: Sequence[float], x: Tensor, levels: Sequence[Tensor | None]
) -> list[Tensor]:
    used = zip(levels[: len(MODELS[model].levels)], numbers, strict=False)
    return [x.new_full((), number) if level is None else level.to(x.dtype) for level, number in used]


class _Sampler:
    def __init__(self, x: Tensor, draws: int, generator: torch.Generator | None) -> None:
        self.x, self.leading = x, (draws,) if draws > 1 else ()
        # Under torch.compile, `generator=None` rules out symbolic sizes.
        self.source: dict[str, Any] = {} if generator is None else {"generator": generator}

    def draw_normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn((*self.leading, *shape), dtype=self.x.dtype, device=self.x.device, **self.source)

    def draw_uniform(self, shape: Sequence[int]) -> Tensor:
        """In (0, 1]."""
        return 1 - torch.rand((*self.leading, *shape), dtype=self.x.dtype, device=self.x.device, **self.source)

    def add_shot_noise(self, shot: Tensor) -> Tensor:
        rate = self.x / shot
        has_noise = (rate > 0) & (rate < math.inf)
        bounded = torch.where(has_noise, rate, 0).clamp(max=_MAX_TORCH_RATE)
        shape = (*self.leading, *rate.shape)
        # Compiled, torch.poisson fails on any layout but the contiguous one.
        counts = torch.poisson(bounded.expand(shape).flatten(), **self.source).view(shape)
        normal = self.x + shot * rate.sqrt() * self.draw_normal(rate.shape)
        return torch.where(has_noise, torch.where(rate > _MAX_TORCH_RATE, normal, shot * counts), self.x)

    def draw_tukey_lambda(self, shape: Tensor) -> Tensor:
        tail = self.draw_uniform(self.x.shape) / 2
        sign = torch.where(self.draw_uniform(self.x.shape) > 0.5, 1, -1)
        powers = torch.expm1(shape * tail.log()) - torch.expm1(shape * torch.log1p(-tail))
        return sign * torch.where(shape == 0, tail.logit(), powers / shape)

    def draw_row_normal(self, planes_per_row: int) -> Tensor:
        shape = self.x.shape
        if planes_per_row == 1:
            return self.draw_normal((*shape[:-1], *(1,)[: len(shape)]))
        rows = self.draw_normal((*shape[:-3], shape[-3] // planes_per_row, shape[-2], 1))
        return rows.repeat_interleave(planes_per_row, dim=-3)


def draw_outcome(
    model: str,
    draws: int,
    planes_per_row: int,
    numbers: Sequence[float],
    generator: torch.Generator | None,
    x: Tensor,
    *optional_levels: Tensor | None,
) -> Tensor:
    x = convert_from_storage(x.detach())
    levels = [level.detach() for level in _list_level_tensors(model, numbers, x, optional_levels)]
    sampler = _Sampler(x, draws, generator)
    if model == "poisson_gaussian":
        return sampler.add_shot_noise(levels[0]) + levels[1].sqrt() * sampler.draw_normal(x.shape)
    if model == "sensor":
        shot, read_scale, tukey_lambda, row_sigma, quant_step = levels
        read = read_scale * sampler.draw_tukey_lambda(tukey_lambda) + row_sigma * sampler.draw_row_normal(
            planes_per_row
        )
        return sampler.add_shot_noise(shot) + (read + quant_step * (sampler.draw_uniform(x.shape) - 0.5))
    if MODELS[model].per_pixel:
        replaced = sampler.draw_uniform(get_pixel_shape(x.shape)) <= levels[0]
        return torch.where(replaced, sampler.draw_uniform(x.shape) if model == "impulse" else x.new_zeros(()), KEPT)
    return sampler.draw_normal(x.shape)


def _compute_deviation(x: Tensor, shot: Tensor, read_var: Tensor) -> Tensor:
    """With a gradient of zero, not infinity, where it is zero."""
    variance = shot * torch.where(x > 0, x, 0) + read_var
    return torch.where(variance > 0, torch.where(variance > 0, variance, 1).sqrt(), 0)


def _compute_noisy(model: str, outcome: Tensor, x: Tensor, levels: Sequence[Tensor]) -> Tensor:
    if model == "gaussian":
        return x + levels[0] * outcome
    if model == "heteroscedastic":
        return x + _compute_deviation(x, *levels) * outcome
    if MODELS[model].per_pixel:
        return torch.where(outcome == KEPT, x, outcome)
    smooth = x
    if model == "poisson_gaussian":
        deviation = _compute_deviation(x, *levels)
        smooth = x + deviation * torch.where(deviation > 0, (outcome - x) / deviation, 0).detach()
    return outcome + torch.where(x.isinf(), 0, smooth - smooth.detach())  # the outcome, with smooth's slopes


def apply_outcome(
    model: str, outcome: Tensor, numbers: Sequence[float], x: Tensor, *optional_levels: Tensor | None
) -> Tensor:
    dtype, x = x.dtype, convert_from_storage(x)
    levels = _list_level_tensors(model, numbers, x, optional_levels)
    noisy = _compute_noisy(model, outcome, x, levels)

    invalid, every_input = noisy.isnan(), x
    for name, level in zip(MODELS[model].levels, levels, strict=True):
        low, high = get_level_bounds(name)
        invalid = invalid | (level < low) | (level > min(high, torch.finfo(x.dtype).max)) | level.isnan()
        every_input = every_input + level
    # Makes the value NaN, and with it each input's gradient.
    noisy = noisy + torch.where(invalid, every_input, 0) * torch.where(invalid, math.nan, 0.0)

    low, high = numbers[MAX_LEVELS:]
    if low > -math.inf or high < math.inf:
        noisy = torch.where(noisy < low, low, torch.where(noisy > high, high, noisy))  # clamp drops a NaN's gradient
    # x comes first, so that the result takes its memory format.
    return convert_to_storage(torch.where(torch.zeros_like(x, dtype=torch.bool), 0, noisy), dtype)
