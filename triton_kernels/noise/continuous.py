"""Uniform, normal and Tukey-lambda numbers from Philox words (csrc/noise/core/continuous.h)."""

import math

import triton
import triton.language as tl

from .intrinsics import LN_2, cos_sin, exp2, log2, reciprocal, sum_series
from .philox import MAIN_STREAM, generate_words, join_quads

_EXPM1 = tl.constexpr(tuple(1 / math.factorial(i + 1) for i in range(12)))


@triton.jit
def to_uniform(word: tl.tensor, REAL: tl.constexpr, SCALE: tl.constexpr = 1.0) -> tl.tensor:
    """In (0, SCALE], from the upper 31 bits."""
    return (word >> 1).to(tl.int32).to(REAL) * (SCALE * 2.0**-31) + SCALE * 2.0**-32


@triton.jit
def apply_random_sign(value: tl.tensor, word: tl.tensor) -> tl.tensor:
    if value.dtype == tl.float32:
        signed = (value.to(tl.uint32, bitcast=True) ^ (word << 31)).to(tl.float32, bitcast=True)
    else:
        signed = tl.where((word & 1) != 0, -value, value)
    return signed


@triton.jit
def to_normal_pair(radius_word: tl.tensor, angle_word: tl.tensor, REAL: tl.constexpr) -> tl.tuple:
    # The approximate logarithm can be positive near 1. Unlike a maximum, abs costs no instruction.
    radius = tl.sqrt(tl.abs(log2(to_uniform(radius_word, REAL)) * (2 * LN_2)))
    radius = apply_random_sign(radius, radius_word)
    cosine, sine = cos_sin(angle_word.to(tl.int32, bitcast=True).to(REAL) * (3.141592653589793 * 2.0**-32))
    return radius * cosine, radius * sine


@triton.jit
def generate_quad_normals(key: tl.tensor, quad: tl.tensor, draw: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    word0, word1, word2, word3 = generate_words(key, quad, MAIN_STREAM, draw)
    first, second = to_normal_pair(word0, word1, REAL)
    third, fourth = to_normal_pair(word2, word3, REAL)
    return join_quads(first, second, third, fourth)


@triton.jit
def to_tukey_lambda(word: tl.tensor, shape: tl.tensor) -> tl.tensor:
    tail = to_uniform(word, shape.dtype, 0.5)
    log2_complement = log2(1 - tail)
    log2_odds = log2(tail) - log2_complement
    logit = log2_odds * LN_2
    power = shape * logit
    near_zero = logit * sum_series(power, _EXPM1, 6, 12)
    expm1_over_shape = tl.where(tl.abs(power) < 0.25, near_zero, (exp2(shape * log2_odds) - 1) * reciprocal(shape))
    return apply_random_sign(exp2(shape * log2_complement) * expm1_over_shape, word)
