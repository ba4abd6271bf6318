"""Noise2Noise's synthetic corruptions, each with the loss whose optimum is the clean image."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastdenoise.functional as FD
from fastdenoise.data.synthetic.text import TextOverlay
from fastdenoise.devices import get_module_on_device
from fastdenoise.noise import BernoulliNoise, ImpulseNoise, PoissonGaussianNoise, SensorNoise
from fastdenoise.noise.modules import CAMERA_SHOT_RANGE, LevelRange, draw_level

type Draws = tuple[Tensor, Tensor | None]
"""Independent corruptions (draw_count, N, C, H, W), and their validity masks if some pixels are missing."""


class _Kind(NamedTuple):
    loss: str
    default_level: tuple[float, float]
    level_bounds: tuple[float, float]
    is_additive: bool  # so it can leave [0, 1], and a saved file clips it


KINDS = {
    "gaussian": _Kind("l2", (0, 50), (0, 255), True),
    "poisson": _Kind("l2", (1, 50), (0.01, 1e6), True),
    "poisson-gaussian": _Kind("l2", CAMERA_SHOT_RANGE, (1e-6, 1), True),
    "sensor": _Kind("l2", CAMERA_SHOT_RANGE, (1e-6, 1), True),
    "bernoulli": _Kind("l2", (0, 0.95), (0, 0.99), False),
    "impulse": _Kind("l0", (0, 0.95), (0, 0.99), False),
    "text": _Kind("l1", (0, 0.5), (0, 0.5), False),
}


class Corruption:
    """One of `KINDS`, at a level or a range of levels from which each image draws its own.

    The level is sigma out of 255 for gaussian; the photon count at white for poisson; the shot noise for
    poisson-gaussian and sensor; and the fraction of pixels for the rest. `size` is the longest side of the images.
    """

    def __init__(self, kind: str, level: LevelRange | None = None, size: int = 256) -> None:
        if kind not in KINDS:
            raise ValueError(f"noise must be one of {', '.join(KINDS)}, or a callable, got {kind!r}")
        self.kind = kind
        self.loss, default_level, (min_level, max_level), self.is_additive = KINDS[kind]
        level = default_level if level is None else level
        low, high = level if isinstance(level, (tuple, list)) else (level, level)
        if not min_level <= low <= high <= max_level or math.isclose(high, 0):
            raise ValueError(f"level of {kind} noise must be between {min_level:g} and {max_level:g}, got {level!r}")
        self.level: LevelRange = float(low) if low == high else (float(low), float(high))
        self._overlay = TextOverlay(size, high) if kind == "text" else None

    def __call__(self, clean: Tensor, draw_count: int = 1) -> Draws:
        mask = None
        match self.kind:
            case "gaussian":
                noisy = FD.gaussian_noise(clean, draw_level(clean, self.level) / 255, draws=draw_count)
            case "poisson":
                noisy = FD.poisson_gaussian_noise(clean, 1 / draw_level(clean, self.level), 0.0, draws=draw_count)
            case "poisson-gaussian":
                noisy = PoissonGaussianNoise(self.level, draws=draw_count)(clean)
            case "sensor":
                noisy = SensorNoise(self.level, draws=draw_count)(clean)
            case "bernoulli":
                p = draw_level(clean, self.level)
                noisy, mask = FD.bernoulli_noise(clean, p, return_mask=True, draws=draw_count)
                mask = mask.view(draw_count, *mask.shape[-4:])
            case "impulse":
                noisy = FD.impulse_noise(clean, draw_level(clean, self.level), draws=draw_count)
            case _:
                assert self._overlay
                coverage = draw_level(clean, self.level)
                noisy = torch.stack([self._overlay(clean, coverage) for _ in range(draw_count)])
        return noisy.view(draw_count, *clean.shape), mask


class CustomCorruption:
    """A callable from clean images (N, C, H, W) to noisy ones or to (noisy, validity mask), run for each draw."""

    level = None
    is_additive = False

    def __init__(self, function: Callable[[Tensor], Any], device: torch.device) -> None:
        self.kind = getattr(function, "__qualname__", type(function).__qualname__)
        self.loss = "l0" if isinstance(function, ImpulseNoise) else "l2"
        self._source_function = self._target_function = get_module_on_device(function, device)
        if isinstance(function, nn.Module) and type(function).__module__ == SensorNoise.__module__:
            self._configure_noise_module(function)

    def _configure_noise_module(self, module: Any) -> None:
        source = copy.copy(module)
        source.draws = 1
        if isinstance(source, BernoulliNoise):
            source.return_mask = True
        target = copy.copy(source)
        if hasattr(target, "clip"):
            target.clip = None  # a clipped target would be biased
        self._source_function, self._target_function = source, target
        self.kind = "bernoulli" if isinstance(source, BernoulliNoise) else repr(source)
        self.level = getattr(source, "p", None)

    @torch.no_grad()
    def __call__(self, clean: Tensor, draw_count: int = 1) -> Draws:
        images, masks = [], []
        for index in range(draw_count):
            # A copy, since the callable may work in place.
            result = (self._target_function if index else self._source_function)(clean.clone())
            noisy, mask = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
            if not isinstance(noisy, Tensor) or noisy.shape != clean.shape:
                actual = f"shape {tuple(noisy.shape)}" if isinstance(noisy, Tensor) else type(noisy).__name__
                raise ValueError(f"noise must return a tensor of its input's shape, {tuple(clean.shape)}, got {actual}")
            images.append(noisy.to(clean.dtype))
            masks += [] if mask is None else [mask.bool()]
        return torch.stack(images), torch.stack(masks) if masks else None


def create_corruption(
    noise: str | Callable[[Tensor], Any], level: LevelRange | None, size: int, device: torch.device
) -> Corruption | CustomCorruption:
    if not callable(noise):
        return Corruption(noise, level, size)
    if level is not None:
        raise ValueError(f"level applies only to a named noise, got level={level!r} and a {type(noise).__name__}")
    return CustomCorruption(noise, device)
