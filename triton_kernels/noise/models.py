"""The noise models (csrc/noise/core/models.h)."""

import triton
import triton.language as tl

from .continuous import generate_quad_normals, to_normal_pair, to_tukey_lambda, to_uniform
from .philox import (
    FIRST_COLOR_STREAM,
    MAIN_STREAM,
    QUANTIZATION_STREAM,
    ROW_STREAM,
    generate_quad_words,
    generate_words,
)
from .poisson import add_shot_noise
from .tiles import to_tile_order

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _is_level(value: tl.tensor) -> tl.tensor:
    return (value >= 0) & (value < _INFINITY)


@triton.jit
def _add_read_noise(
    x: tl.tensor, center: tl.tensor, normal: tl.tensor, levels: tl.tuple, EXACT: tl.constexpr
) -> tl.tuple:
    """With EXACT, `center` is `x` with shot noise. Otherwise it is `x`, and the normal noise stands for both."""
    shot, read_var = levels[0], levels[1]
    signal = tl.maximum(x, 0.0)
    variance = shot * signal + read_var
    gaussian = tl.sqrt(read_var if EXACT else variance) * normal
    noise = center - x + gaussian if EXACT else gaussian
    slope = tl.where(variance > 0, noise / (2 * variance), 0.0)
    slopes = (1 + tl.where(signal > 0, slope * shot, 0.0), slope * signal, slope)
    return center + gaussian, _is_level(shot) & _is_level(read_var), slopes


@triton.jit
def _add_sensor_noise(
    key: tl.tensor, quad: tl.tensor, row: tl.tensor, draw: tl.tensor, center: tl.tensor, levels: tl.tuple
) -> tl.tuple:
    shot, read_scale, shape, row_sigma, step = levels
    row_words = generate_words(key, row, ROW_STREAM, draw)
    noise = read_scale * to_tukey_lambda(generate_quad_words(key, quad, MAIN_STREAM, draw), shape)
    noise += row_sigma * to_normal_pair(row_words[0], row_words[1], center.dtype)[0][:, None]
    noise += step * (to_uniform(generate_quad_words(key, quad, QUANTIZATION_STREAM, draw), center.dtype) - 0.5)
    is_valid = _is_level(shot) & _is_level(read_scale) & _is_level(row_sigma) & _is_level(step)
    return center + noise, is_valid & (tl.abs(shape) <= 1)


@triton.jit
def sample_model(
    MODEL: tl.constexpr,
    key: tl.tensor,
    counters: tl.tuple,  # see tiles.py
    draw: tl.tensor,
    x: tl.tensor,  # a tile, as is each level. The Poisson models need a quad tile.
    levels: tl.tuple,
    CHANNELS: tl.constexpr,
    GATHER: tl.constexpr,
    WIDTH: tl.constexpr,
    LANE_QUADS: tl.constexpr,
) -> tl.tuple:
    """Returns the noisy values, where the levels are valid, and the slopes in x and the first two levels."""
    quad, line, order = counters
    one = tl.full(x.shape, 1, x.dtype)
    center = x
    if MODEL == "poisson_gaussian" or MODEL == "sensor":
        center = add_shot_noise(key, quad, draw, x, levels[0], LANE_QUADS)

    if MODEL == "sensor":
        value, is_valid = _add_sensor_noise(key, quad, line, draw, center, levels)
        slopes = (one, one, one)
    elif MODEL == "bernoulli" or MODEL == "impulse":
        words = to_tile_order(generate_quad_words(key, quad, MAIN_STREAM, draw), order, CHANNELS, GATHER, WIDTH)
        is_kept = to_uniform(words, x.dtype) > levels[0]
        color = tl.zeros_like(x)
        if MODEL == "impulse":
            words = generate_quad_words(key, quad, FIRST_COLOR_STREAM + line, draw)
            color = to_uniform(to_tile_order(words, order, CHANNELS, GATHER, WIDTH), x.dtype)
        value, is_valid = tl.where(is_kept, x, color), (levels[0] >= 0) & (levels[0] <= 1)
        slopes = (is_kept.to(x.dtype), one, one)
    else:
        normal = to_tile_order(generate_quad_normals(key, quad, draw, x.dtype), order, CHANNELS, GATHER, WIDTH)
        if MODEL == "gaussian":
            value, is_valid, slopes = x + levels[0] * normal, _is_level(levels[0]), (one, normal, one)
        else:
            value, is_valid, slopes = _add_read_noise(x, center, normal, levels, MODEL == "poisson_gaussian")
    return value, is_valid, slopes
