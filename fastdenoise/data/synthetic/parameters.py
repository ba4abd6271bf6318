"""Random parameters for each image of a batch, and the frequency-domain filters that take them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import fastdenoise.functional as FD


@dataclass(frozen=True)
class ParameterSampler:
    """Samples (batch_size, channel_count, 1, 1) tensors, which broadcast over a batch of images."""

    batch_size: int
    device: torch.device

    @classmethod
    def for_batch(cls, images: Tensor) -> "ParameterSampler":
        return cls(len(images), images.device)

    def uniform(self, low: float = 0.0, high: float = 1.0, channel_count: int = 1) -> Tensor:
        return torch.empty(self.batch_size, channel_count, 1, 1, device=self.device).uniform_(low, high)

    def log_uniform(self, low: float, high: float, channel_count: int = 1) -> Tensor:
        return self.uniform(math.log(low), math.log(high), channel_count).exp_()

    def normal(self, sigma: float = 1.0, channel_count: int = 1) -> Tensor:
        return torch.empty(self.batch_size, channel_count, 1, 1, device=self.device).normal_(0, sigma)

    def bernoulli(self, probability: float) -> Tensor:
        return self.uniform() < probability

    def white_noise(self, channel_count: int, size: int) -> Tensor:
        return FD.gaussian_noise(torch.zeros(self.batch_size, channel_count, size, size, device=self.device), 1.0)

    def fractal_noise(self, channel_count: int, size: int, low: float, high: float, stretch: float = 1.0) -> Tensor:
        """Fields of unit variance whose amplitude falls as frequency to a power in [low, high]."""
        down, across = get_frequencies(size, self.device)
        angle, stretches = self.uniform(0, math.pi, channel_count), self.log_uniform(1, stretch + 1e-3, channel_count)
        along, normal = rotate_coordinates(across, down, angle)
        radius = (along * stretches).hypot(normal).clamp_min(1 / size)
        fields = apply_response(
            self.white_noise(channel_count, size), radius ** -self.uniform(low, high, channel_count)
        )
        return normalize_power(fields - fields.mean((2, 3), keepdim=True), (2, 3))


def rotate_coordinates(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos(), angle.sin()
    return cos * x + sin * y, cos * y - sin * x


def get_frequencies(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cycles per pixel, down and across, in the layout of `rfft2`."""
    return torch.fft.fftfreq(size, device=device)[:, None], torch.fft.rfftfreq(size, device=device)


def compute_gaussian_response(sigma: Tensor | float, images: Tensor) -> Tensor:
    down, across = get_frequencies(images.shape[-1], images.device)
    return (sigma**2 * (-2 * math.pi**2 * (down.square() + across.square()))).exp()


def apply_response(images: Tensor, response: Tensor) -> Tensor:
    return torch.fft.irfft2(torch.fft.rfft2(images) * response, images.shape[-2:])


def apply_gaussian_blur(images: Tensor, sigma: Tensor | float) -> Tensor:
    return apply_response(images, compute_gaussian_response(sigma, images))


def normalize_power(images: Tensor, dims: tuple[int, ...] = (1, 2, 3)) -> Tensor:
    return images * (images.square().mean(dims, keepdim=True) + 1e-20).rsqrt()
