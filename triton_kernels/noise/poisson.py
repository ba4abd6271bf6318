"""Exact Poisson counts (csrc/noise/core/poisson.h)."""

import triton
import triton.language as tl

from .continuous import apply_random_sign, to_uniform
from .intrinsics import LN_2, LOG2_E, divide, exp2, log2, reciprocal, sum_series
from .philox import ACCEPTANCE_STREAM, FIRST_RETRY_STREAM, PROPOSAL_STREAM, generate_quad_words, generate_words

_MIN_REJECTION_RATE = tl.constexpr(10.0)
_MAX_RATE = tl.constexpr(2.0**110)
_MAX_RETRIES = tl.constexpr(64)
_MAX_INVERTED_COUNT = tl.constexpr(40)
_HAT_SCALE = tl.constexpr(1.01 * 2.5066282746310002)
_TWICE_ATANH = tl.constexpr(tuple(2 / (2 * i + 3) for i in range(12)))
_STIRLING = tl.constexpr((1 / 12, -1 / 360, 1 / 1260, -2.877395539e-4))


@triton.jit
def _get_maximum(values: tl.tensor) -> tl.tensor:
    """Of nonnegative `values`, as float32 bits: a warp reduces integers in one instruction."""
    if len(values.shape) == 3:
        values = tl.max(tl.max(values, 2), 0)
    return tl.max(values.to(tl.float32).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _attempt_by_inversion(rate: tl.tensor, coarse_word: tl.tensor, fine_word: tl.tensor) -> tl.tuple:
    """Subtracts the probabilities of four counts at a time, then searches the group in which the uniform ran out."""
    threshold = to_uniform(fine_word, rate.dtype, -(2.0**-24))
    probability = exp2(rate * -LOG2_E) * (1 - 2.0**-16)
    remainder = (coarse_word >> 8).to(tl.int32).to(rate.dtype) * 2.0**-24 - probability
    term = probability * rate  # the next probability times its count
    fourth_power = (rate * rate) * (rate * rate)
    first = tl.full((), 1, rate.dtype)  # the first count of the next group
    count, group_remainder, group_term = tl.where(remainder > threshold, first, 0.0), remainder, term
    is_unfinished = tl.full((), True, tl.int1)
    while is_unfinished:
        # All elements share the polynomial's coefficients.
        factor3 = reciprocal(first * (first + 1) * (first + 2) * (first + 3))
        factor2 = factor3 * (first + 3)
        factor1 = factor2 * (first + 2)
        remainder -= term * (((factor3 * rate + factor2) * rate + factor1) * rate + factor1 * (first + 1))
        term *= fourth_power * factor3
        first += 4
        is_beyond = remainder > threshold
        count = tl.where(is_beyond, first, count)
        group_remainder = tl.where(is_beyond, remainder, group_remainder)
        group_term = tl.where(is_beyond, term, group_term)
        is_unfinished = (_get_maximum(count) == first) & (first <= _MAX_INVERTED_COUNT)

    # Each step scales the excess by the count instead of dividing the probability. A count of 0 stays.
    excess, step = group_remainder - threshold, count
    for _ in tl.static_range(3):
        excess = excess * step - group_term
        group_term *= rate
        step += 1
        count = tl.where(excess > 0, step, count)
    return count, count <= _MAX_INVERTED_COUNT


@triton.jit
def _attempt_by_rejection(rate: tl.tensor, proposal_word: tl.tensor, acceptance_word: tl.tensor) -> tl.tuple:
    b = 0.931 + 2.53 * tl.sqrt(rate)
    a = 0.02483 * b - 0.059
    tail = to_uniform(proposal_word, rate.dtype, 0.5)
    spread = (2 * a * reciprocal(tail) + b) * apply_random_sign(0.5 - tail, proposal_word)
    whole = tl.floor(rate)
    fraction = rate - whole
    offset = tl.floor(spread + (fraction + 0.43))
    count = whole + offset
    # The hat's area, 1.1239 + 1.1328 / (b - 3.4), shares a reciprocal with its shape.
    area_numerator = b * (1.1239 * _HAT_SCALE) + (1.1328 - 1.1239 * 3.4) * _HAT_SCALE
    tail_square = tail * tail
    hat = rate * tail_square * (area_numerator * reciprocal((b - 3.4) * (a + b * tail_square)))
    height = to_uniform(acceptance_word, rate.dtype) * hat

    n = count + 1  # a negative count takes the logarithmic deviance, which is then NaN, and so is rejected
    inverse = reciprocal(n)
    excess = offset + (1 - fraction)
    v = excess * reciprocal(n + rate)
    square = v * v
    near_deviance = v * (excess + n * square * sum_series(square, _TWICE_ATANH, 5, 12))
    deviance = tl.where(square > 0.0625, n * -LN_2 * log2(rate * inverse) - excess, near_deviance)
    minus_log_density = inverse * sum_series(inverse * inverse, _STIRLING, 4, 4) + deviance
    log_ratio = log2(height * inverse * height + 1e-37) * (0.5 * LN_2) + minus_log_density
    return count, log_ratio <= 0


@triton.jit
def _attempt(rate: tl.tensor, first_word: tl.tensor, second_word: tl.tensor, INVERSION: tl.constexpr) -> tl.tuple:
    """Returns the proposed counts and whether each is accepted."""
    if INVERSION:
        count, is_accepted = _attempt_by_inversion(rate, first_word, second_word)
    else:
        count, is_accepted = _attempt_by_rejection(rate, first_word, second_word)
    return count, is_accepted


@triton.jit
def _select(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns one of each lane's `values`, which have shape (quads of a lane, lanes, n), by a tree of selections."""
    LANES: tl.constexpr = values.shape[1]
    COUNT: tl.constexpr = values.shape[0] * values.shape[2]
    values = tl.reshape(tl.permute(values, (1, 0, 2)), (LANES, COUNT))
    for bit in tl.static_range(4):  # a lane has at most 16 elements
        if COUNT >> bit > 1:
            even, odd = tl.split(tl.reshape(values, (LANES, COUNT >> (bit + 1), 2)))
            values = tl.where((index & (1 << bit))[:, None] != 0, odd, even)
    return tl.reshape(values, (LANES,))


@triton.jit
def _sample_with_retries(
    key: tl.tensor,
    quad: tl.tensor,  # (quads of a lane, lanes)
    draw: tl.tensor,
    values: tl.tensor,  # (quads of a lane, lanes, 4), as are the next two
    is_active: tl.tensor,
    words: tl.tuple,
    INVERSION: tl.constexpr,
) -> tl.tensor:
    """Replaces the rates among `values`, where `is_active`, with counts.

    Each lane (thread) retries one of its elements at a time. The warp iterates as often as the lane with the most
    retries, which is nearer the mean the more elements a lane has.
    """
    rates = tl.where(is_active, values, 0.0) if INVERSION else values  # a large rate would prolong the inversion
    count, is_accepted = _attempt(rates, words[0], words[1], INVERSION)
    values = tl.where(is_active & is_accepted, count, values)

    element = tl.arange(0, quad.shape[0])[:, None, None] * 4 + tl.arange(0, 4)[None, None, :]
    pending = tl.sum(tl.sum(tl.where(is_active & ~is_accepted, 1 << element, 0), 2), 0)  # one bit for each element
    retry = tl.zeros_like(pending)
    while tl.max(pending) > 0:
        # The highest set bit, from the exponent. It is negative, and matches no element, in a lane that is done.
        selected = (pending.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        rate = _select(values, selected)
        site = _select(quad[:, :, None], selected >> 2) * 4 + (selected & 3)
        first_word, second_word, _, _ = generate_words(key, site, FIRST_RETRY_STREAM + retry, draw)
        proposal, is_done = _attempt(rate, first_word, second_word, INVERSION)
        is_done |= retry == _MAX_RETRIES - 1
        values = tl.where(element == selected[None, :, None], tl.where(is_done, proposal, rate)[None, :, None], values)
        retry = tl.where(is_done, 0, retry + 1)
        pending = tl.where(is_done, pending & ~(1 << (selected & 31)), pending)
    return values


@triton.jit
def _sample_counts(
    key: tl.tensor, quad: tl.tensor, draw: tl.tensor, rate: tl.tensor, LANE_QUADS: tl.constexpr
) -> tl.tensor:
    SHAPE: tl.constexpr = (LANE_QUADS, quad.shape[0] // LANE_QUADS, 4)
    words = (
        tl.reshape(generate_quad_words(key, quad, PROPOSAL_STREAM, draw), SHAPE),
        tl.reshape(generate_quad_words(key, quad, ACCEPTANCE_STREAM, draw), SHAPE),
    )
    lane_quads = tl.reshape(quad, (SHAPE[0], SHAPE[1]))
    values = tl.reshape(rate, SHAPE)
    is_small = values < _MIN_REJECTION_RATE
    has_large = _get_maximum(values) >= _MIN_REJECTION_RATE
    if _get_maximum(is_small.to(tl.float32)) > 0:
        values = _sample_with_retries(key, lane_quads, draw, values, is_small, words, True)
    if has_large:
        values = _sample_with_retries(key, lane_quads, draw, values, ~is_small, words, False)
    return tl.reshape(values, rate.shape)


@triton.jit
def add_shot_noise(
    key: tl.tensor, quad: tl.tensor, draw: tl.tensor, x: tl.tensor, shot: tl.tensor, LANE_QUADS: tl.constexpr
) -> tl.tensor:
    rate = divide(x, shot)
    has_noise = (rate > 0) & (rate <= _MAX_RATE)
    return tl.where(has_noise, shot * _sample_counts(key, quad, draw, tl.where(has_noise, rate, 0.0), LANE_QUADS), x)
