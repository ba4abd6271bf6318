"""Clean images, (N, 3, size, size), of what people draw, print and weave."""

import math

import torch
from torch import Tensor

from fastdenoise.data.synthetic.parameters import ParameterSampler, rotate_coordinates
from fastdenoise.data.synthetic.scenes import (
    PALETTE_SIZE,
    generate_dead_leaves,
    render_ridges,
    sample_colors,
    scatter_shapes,
)
from fastdenoise.data.synthetic.text import Alphabet


def _render_pages(sampler: ParameterSampler, size: int, is_dense: bool) -> Tensor:
    alphabet = Alphabet()
    pages = torch.stack([alphabet.render_page(size, is_dense) for _ in range(sampler.batch_size)])
    return pages[:, None].to(sampler.device)


def generate_graphics(sampler: ParameterSampler, size: int) -> Tensor:
    """Screenshots, documents and line drawings: exactly flat colors with hard edges."""
    palette = sample_colors(sampler, PALETTE_SIZE, sampler.uniform(0, 2))[..., None, None]
    paper = torch.where(sampler.bernoulli(0.6), sampler.uniform(0.9, 1.2).clamp_max(1), palette[:, :, 0])
    ink = torch.where(sampler.bernoulli(0.7), (paper.mean(1, keepdim=True) < 0.5).float(), palette[:, :, 1])
    warps = sampler.fractal_noise(2, size, 2.2, 3) * sampler.log_uniform(2, 40) * sampler.bernoulli(0.5)
    hardness = torch.where(sampler.bernoulli(0.55), 1e3, 1.0)
    image = paper.expand(-1, 3, size, size)
    for layer in range(2, PALETTE_SIZE):
        shapes = scatter_shapes(sampler, size, sampler.log_uniform(4, 400), warps, sampler.uniform(-0.5, 1.2), 25)
        image = torch.lerp(
            image, palette[:, :, layer], (shapes.depth * hardness + 0.5).clamp(0, 1) * sampler.bernoulli(0.4)
        )
        outline = ((sampler.uniform(0.3, 1.2) - shapes.depth.abs()) * hardness + 0.5).clamp(0, 1)
        image = torch.lerp(image, ink, outline * sampler.bernoulli(0.6))
    axis, hatched = torch.arange(size, device=sampler.device), sampler.bernoulli(0.5)
    for layer in range(3):
        across = (
            rotate_coordinates(axis, axis[:, None], sampler.uniform(0, math.pi))[0]
            + warps[:, layer % 2, None] * sampler.uniform()
        )
        lines = render_ridges((across / sampler.log_uniform(1.2, 12)).sin(), sampler.uniform(0.5, 0.9))
        image = torch.lerp(image, ink, ((lines - 0.5) * hardness + 0.5).clamp(0, 1) * hatched * sampler.bernoulli(0.7))
    pages = _render_pages(sampler, size, is_dense=False)
    return torch.lerp(image, ink, ((pages - 0.5) * hardness + 0.5).clamp(0, 1) * sampler.bernoulli(0.7))


def generate_documents(sampler: ParameterSampler, size: int) -> Tensor:
    """Pages full of text, on evenly or unevenly lit paper."""
    paper, ink = sample_colors(sampler, 2, sampler.uniform(-1, 1).clamp_min(0))[..., None, None].unbind(2)
    is_printed = sampler.bernoulli(0.7)
    paper, ink = torch.where(is_printed, 0.75 + 0.25 * paper, paper), torch.where(is_printed, 0.3 * ink, ink)
    lighting = 1 + sampler.uniform(-0.1, 0.1).clamp_min(0) * sampler.fractal_noise(1, size, 2.5, 3)
    pages = _render_pages(sampler, size, is_dense=True)
    pages = torch.where(sampler.bernoulli(0.35), pages.round(), pages)  # bitmap fonts have no antialiasing
    return (torch.lerp(paper, ink, pages) * lighting).clamp(0, 1)


def generate_patterns(sampler: ParameterSampler, size: int) -> Tensor:
    """Gratings, lattices and halftones of any contrast, with periods down to the two pixels of a color mosaic."""
    image = generate_dead_leaves(sampler, size, layer_count=6)
    axis = torch.arange(size, dtype=torch.float32, device=sampler.device)
    is_aligned = sampler.bernoulli(0.35)
    bend = sampler.fractal_noise(2, size, 2.7, 3.3) * sampler.uniform(-8, 12).clamp_min(0) * ~is_aligned
    angle, period = sampler.uniform(0, math.pi) * ~is_aligned, 2 * 12 ** sampler.uniform() ** 1.5
    period = torch.where(is_aligned, period.floor(), period)
    x, y = rotate_coordinates(axis + bend[:, :1], axis[:, None] + bend[:, 1:], angle)
    first, second = ((2 * math.pi / period * coordinate + sampler.uniform(-1, 1)).cos() for coordinate in (x, y))
    weights = sampler.normal(channel_count=2) * sampler.bernoulli(0.6)
    wave = (first + weights[:, :1] * second + weights[:, 1:] * first * second) / (1 + weights.abs().sum(1, True))
    wave = torch.where(sampler.bernoulli(0.4), (4 * wave + sampler.normal()).tanh(), wave)
    region = (6 * (sampler.fractal_noise(1, size, 2.3, 3) + sampler.uniform(-0.5, 4))).sigmoid()
    contrast = sampler.log_uniform(0.02, 0.9) * (1 + sampler.uniform(-1, 0.7).clamp_min(0) * sampler.normal(1, 3))
    return ((0.1 + 0.7 * image) * (1 + contrast * region * wave)).clamp(0, 1)
