"""Clean images, (N, 3, size, size): dead leaves, textures and specimens."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.data.synthetic.parameters import ParameterSampler, apply_gaussian_blur, rotate_coordinates
from fastdenoise.models.bases import get_opponent_basis, mix_channels

_TABLE_SIZE, _STRAND_LAYER_COUNT = 251, 4
PALETTE_SIZE = 6


class _Shapes(NamedTuple):
    depth: Tensor  # how many pixels inside the nearest shape's outline; negative outside
    slope: Tensor  # -1 to 1 across each shape
    cell: Tensor  # the shape's row in a table of _TABLE_SIZE random values


def _gather_rows(table: Tensor, cell: Tensor) -> Tensor:
    """(N, K, _TABLE_SIZE) at (N, 1, H, W) gives (N, K, H, W)."""
    return table.gather(2, cell.flatten(2).expand(-1, table.shape[1], -1)).unflatten(2, cell.shape[2:])


def scatter_shapes(
    sampler: ParameterSampler, size: int, pitch: Tensor, warp: Tensor, density: Tensor, max_stretch: float
) -> _Shapes:
    """One shape in each cell of a turned, stretched and warped grid, so the cost does not grow with their number."""
    axis = torch.arange(size, dtype=torch.float32, device=sampler.device)
    bend = sampler.uniform(-0.2, 1).clamp_min(0) * (pitch / 40).clamp(0.7, 2)
    x, y = axis + bend * warp[:, :1], axis[:, None] + bend * warp[:, 1:]
    x, y = rotate_coordinates(x, y, sampler.uniform(0, math.pi) * sampler.bernoulli(0.85))
    stretch = max_stretch ** sampler.uniform() ** 3
    x, y = x / (pitch * stretch) + sampler.uniform(0, 99), y / pitch + sampler.uniform(0, 99)
    regular = sampler.bernoulli(0.08)  # weaves, print, tiles
    stripes = sampler.bernoulli(0.25 if max_stretch > 10 else 0.0)
    row = y.floor()
    x = torch.where(stripes, 0.5, x + (row * 12.9898).sin() * 7 * ~regular)
    column = x.floor()
    cell = (row * 97 + column * 31 + row * column).long().remainder(_TABLE_SIZE) * ~regular
    table = torch.rand(sampler.batch_size, 6, _TABLE_SIZE, device=sampler.device)
    present, size_draw, aspect, angle, corners, offset = _gather_rows(table, cell).split(1, dim=1)
    radius = 0.15 + 0.25 * size_draw
    u, v = rotate_coordinates(
        x - column - 0.5, y - row - 0.5 - (offset - 0.5) * (0.8 - 2 * radius), angle * (2 * math.pi * ~stripes)
    )
    v = v * (1 + 6 * aspect**4)
    triangle = torch.maximum(-1.7 * v, 1.47 * u.abs() + 0.85 * v)
    distance = torch.where(
        corners < 0.5, u.hypot(v), torch.where(corners < 0.8, u.abs().maximum(v.abs()) * 1.15, triangle)
    )
    depth = (radius - distance) * pitch / (1 + 3 * aspect**4)
    # Where the density is 0 a shape is cut off, along a smooth curve; so stripes and weaves cover only a region.
    shown = (present < density) & (~(stripes | regular) | (density > 0.25))
    return _Shapes(depth.where(shown, -1e3), (u + v * stripes) / radius, cell)


def sample_colors(sampler: ParameterSampler, count: int, saturation: Tensor) -> Tensor:
    """(N, 3, count)."""
    shape = sampler.batch_size, 1, count, 1
    brightness = torch.rand(shape, device=sampler.device) ** sampler.log_uniform(0.6, 2)
    tint = torch.randn(sampler.batch_size, 2, count, 1, device=sampler.device) * 0.7 + sampler.normal(0.7, 2)
    tint = tint * saturation * (0.15 + brightness) * (1.15 - brightness)
    opponents = torch.cat([brightness * 3**0.5, tint[:, :1], 0.5 * tint[:, 1:]], dim=1)
    return mix_channels(get_opponent_basis(3, sampler.device).T, opponents)[..., 0].clamp(0.01, 1)


def render_ridges(field: Tensor, width: Tensor) -> Tensor:
    """Curves `width` pixels wide along which a smooth field is zero."""
    down, across = torch.gradient(field, dim=(2, 3))
    return (-(field / (down.hypot(across) * width + 1e-6)).square()).exp()


def generate_dead_leaves(
    sampler: ParameterSampler, size: int, max_pitch: float = 600.0, layer_count: int = 26
) -> Tensor:
    """Overlapping shapes at every scale, with shading, texture, shadows and depth of field."""
    palette = sample_colors(sampler, PALETTE_SIZE, sampler.log_uniform(0.1, 1.2))
    warps = sampler.fractal_noise(4, size, 1.7, 2.8) * sampler.log_uniform(2, 30)
    regions = sampler.fractal_noise(4, size, 2, 3)
    grain = torch.cat(
        [sampler.fractal_noise(2, size, 0.5, 1.7), sampler.fractal_noise(2, size, 0.6, 1.6, stretch=12)], dim=1
    )
    grain = torch.where(sampler.bernoulli(0.4), grain * grain.abs() * 0.6, grain)
    roughness, clutter = sampler.log_uniform(0.007, 0.25), sampler.uniform(-1.6, 0.8)
    image = palette[..., :1, None] * (
        1 + sampler.normal(0.15) * regions[:, :1] + roughness * sampler.uniform() ** 2 * grain[:, :1]
    )
    for layer in range(layer_count):
        # Mostly from large to small, or the last large leaves would hide all the others.
        fineness = (layer / layer_count + sampler.normal(0.2)).clamp(0, 1) * sampler.bernoulli(0.93)
        pitch = max_pitch * (3.5 / max_pitch) ** fineness
        region = regions[:, layer % 4, None] * sampler.normal().sign()
        density = sampler.uniform(0.1, 0.9) * (region * fineness * 3 + clutter * 3 + 3 - 5 * fineness).sigmoid()
        shapes = scatter_shapes(sampler, size, pitch, warps[:, layer % 3 : layer % 3 + 2], density, 25)

        indices = (
            torch.randint(PALETTE_SIZE, (sampler.batch_size, 1, _TABLE_SIZE), device=sampler.device)
            * sampler.bernoulli(0.6)[..., 0]
        )
        indices = (indices + layer) % PALETTE_SIZE
        draws = torch.randn(sampler.batch_size, 6, _TABLE_SIZE, device=sampler.device)
        colors = palette.gather(2, indices.expand(-1, 3, -1)) * (0.15 * draws[:, :1] + 0.03 * draws[:, 1:4]).exp()
        color, shade, texture = _gather_rows(torch.cat([colors, draws[:, 4:]], dim=1), shapes.cell).split(
            [3, 1, 1], dim=1
        )
        texture = roughness * 0.5 * texture * texture.abs() * grain[:, layer % 4, None].roll(17 * layer, 3)
        color = color * (1 + 0.12 * shade * shapes.slope.clamp(-1, 1) + texture * (1 + sampler.normal(0.15, 3)))

        softness = 1 + pitch * 0.04 * sampler.uniform() ** 6
        shadow = (shapes.depth / (0.05 * pitch) + 1).clamp(0, 1).square() * sampler.uniform(-0.6, 0.5).clamp_min(0)
        opacity = torch.where(sampler.bernoulli(0.5), 1.0, sampler.log_uniform(0.04, 0.8))
        image = torch.lerp(image * (1 - shadow * opacity), color, (shapes.depth / softness + 0.5).clamp(0, 1) * opacity)
    strands = render_ridges(warps[:, 3:], sampler.log_uniform(0.5, 2.5)) * sampler.bernoulli(0.3) * sampler.uniform()
    return torch.lerp(image, palette[..., 1:2, None], strands).clamp(0, 1)


def generate_textures(sampler: ParameterSampler, size: int) -> Tensor:
    """Images with no flat part, like grass, gravel or cloth."""
    leaves = generate_dead_leaves(sampler, size, max_pitch=40.0, layer_count=12)
    is_fibrous, colors = sampler.bernoulli(0.4), sample_colors(sampler, _STRAND_LAYER_COUNT, sampler.uniform(0, 0.6))
    for color in colors[..., None, None].unbind(2):
        strands = render_ridges(sampler.fractal_noise(1, size, 1.2, 2.2, stretch=20), sampler.log_uniform(0.35, 1))
        leaves = torch.lerp(leaves, color, strands * sampler.uniform(0.3, 1) * is_fibrous)
    field = sampler.fractal_noise(1, size, 0.35, 1.2, stretch=6)
    field = torch.lerp(field, (2 * field).tanh(), sampler.uniform())
    return (leaves * (field * sampler.log_uniform(0.06, 0.6) * (1 + sampler.normal(0.1, 3))).exp()).clamp(0, 1)


def generate_specimens(sampler: ParameterSampler, size: int) -> Tensor:
    """What a fluorescence microscope shows: glowing blobs, membranes and filaments on a dark ground. Gray."""
    warps = sampler.fractal_noise(3, size, 2.0, 3.0) * sampler.log_uniform(3, 30)
    body = (sampler.fractal_noise(1, size, 2, 3) * sampler.log_uniform(1, 12) + sampler.normal(2)).sigmoid()
    image = body * sampler.log_uniform(0.02, 0.5)
    for layer in range(8):
        pitch = sampler.log_uniform(5, 250)
        density = sampler.uniform(-0.6, 1) * (body + 0.1)
        shapes = scatter_shapes(sampler, size, pitch, warps[:, layer % 2 : layer % 2 + 2], density, 4)
        filled = (shapes.depth / sampler.log_uniform(0.5, 4)).sigmoid()
        outline = (-(shapes.depth / sampler.log_uniform(0.6, 2.5)).square()).exp()
        glow = _gather_rows(torch.rand(sampler.batch_size, 1, _TABLE_SIZE, device=sampler.device), shapes.cell)
        image = image + torch.where(sampler.bernoulli(0.7), filled, outline) * glow * sampler.log_uniform(0.1, 1)
    fibrous = sampler.uniform(-1, 3).clamp_min(0)
    for _ in range(5):
        curves = render_ridges(sampler.fractal_noise(1, size, 2.0, 3.2, stretch=10), sampler.log_uniform(0.5, 2))
        image = image + curves * fibrous * body * (
            0.7 * sampler.fractal_noise(1, size, 1.5, 2.5)
        ).exp() * sampler.log_uniform(0.1, 1)
    image = image * (sampler.fractal_noise(1, size, 0.6, 1.6) * sampler.log_uniform(0.05, 0.7)).exp()
    image = torch.lerp(
        apply_gaussian_blur(image, sampler.log_uniform(0.6, 2.5)),
        apply_gaussian_blur(image, sampler.uniform(4, 12)),
        sampler.uniform(0, 0.5),
    )
    peak = F.avg_pool2d(image, 4).amax((2, 3), keepdim=True)
    return (image / peak).clamp(0, 1).expand(-1, 3, -1, -1)
