"""The kernel: each program loads a tile, applies the noise model and stores the result or the gradients."""

import triton
import triton.language as tl

from .indexing import GRAD, OUTPUT, decode_integer
from .models import sample_model
from .tiles import NUMBER, access_tile, locate_flat_tile, locate_quad_tile, mask_flat_tile


@triton.jit
def _to_real(number: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """The interpreter passes a Python float, which `.to` would round to float32 on the way."""
    return tl.full((), number, tl.float64).to(REAL)


@triton.jit
def _convert_from_storage(stored: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """The largest integer is white, and becomes 1 (csrc/noise/core/integers.h)."""
    value = stored.to(REAL)
    if stored.dtype.is_int():
        value *= 1 / (2**stored.dtype.primitive_bitwidth - 1)
    return value


@triton.jit
def _convert_to_storage(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """An integer is clamped and rounded to nearest, and is 0 for NaN."""
    if DTYPE.is_int():
        WHITE: tl.constexpr = 2.0**DTYPE.primitive_bitwidth - 1
        scaled = value * WHITE + 0.5
        stored = tl.minimum(tl.where(scaled > 0, scaled, 0.0), WHITE).to(tl.int32).to(DTYPE)
    else:
        stored = value.to(DTYPE)
    return stored


@triton.jit
def _compute_gradient(grad: tl.tensor, slope: tl.tensor, is_unclipped: tl.tensor, fallback: tl.tensor) -> tl.tensor:
    return tl.where(is_unclipped & (slope != 0), grad * slope, fallback)


@triton.jit
def _process_tile(
    tile: tl.tuple,
    counters: tl.tuple,
    key: tl.tensor,
    inputs: tl.tuple,  # pointers to x, the levels and the gradient
    outputs: tl.tuple,
    numbers: tl.tuple,
    bounds: tl.tuple,
    draws: tl.tuple,
    strides: tl.tuple,
    KINDS: tl.constexpr,
    MODEL: tl.constexpr,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    GATHER: tl.constexpr,
    LANE_QUADS: tl.constexpr,
) -> None:
    x = _convert_from_storage(access_tile(inputs[0], None, tile, strides[0], 0, KINDS[0], CHANNELS, WIDTH), REAL)
    levels = ()
    for i in tl.static_range(5):
        if KINDS[1 + i] == NUMBER:
            level = tl.broadcast_to(_to_real(numbers[i], REAL), x.shape)
        else:
            level = access_tile(inputs[1 + i], None, tile, strides[1 + i], 0, KINDS[1 + i], CHANNELS, WIDTH)
        levels = levels + (level.to(REAL),)  # type: ignore[assignment]  # noqa: RUF005

    low, high = _to_real(bounds[0], REAL), _to_real(bounds[1], REAL)
    sum0, sum1, sum2 = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
    for draw in range(decode_integer(draws[0], tl.int32) + 1):
        if inputs[GRAD] is not None:
            offset = draw * decode_integer(draws[1], INDEX)
            grad = access_tile(inputs[GRAD], None, tile, strides[GRAD], offset, KINDS[GRAD], CHANNELS, WIDTH).to(REAL)
        value, is_valid, slopes = sample_model(
            MODEL, key, counters, draw, x, levels, CHANNELS, GATHER, WIDTH, LANE_QUADS
        )
        # An invalid level gives NaN by way of the bound, which costs nothing for each element if the level is shared.
        clipped = tl.maximum(value, tl.where(is_valid, low, float("nan")), tl.PropagateNan.ALL)
        clipped = tl.minimum(clipped, high, tl.PropagateNan.ALL)
        if inputs[GRAD] is None:
            offset = draw * decode_integer(draws[2], INDEX)
            result = _convert_to_storage(clipped, outputs[0].dtype.element_ty)
            access_tile(outputs[0], result, tile, strides[OUTPUT], offset, KINDS[OUTPUT], CHANNELS, WIDTH)
        else:
            fallback = tl.where(clipped == clipped, 0.0, float("nan"))
            sum0 += _compute_gradient(grad, slopes[0], clipped == value, fallback)
            sum1 += _compute_gradient(grad, slopes[1], clipped == value, fallback)
            sum2 += _compute_gradient(grad, slopes[2], clipped == value, fallback)

    if inputs[GRAD] is not None:
        sums = (sum0, sum1, sum2)
        for i in tl.static_range(3):
            if outputs[i] is not None:
                gradient = sums[i].to(outputs[i].dtype.element_ty)
                access_tile(outputs[i], gradient, tile, strides[OUTPUT], 0, KINDS[OUTPUT], CHANNELS, WIDTH)


@triton.jit(do_not_specialize=["key", "quad_count", "row_length"])
def noise_kernel(
    key_pointer: tl.tensor,  # one int64, or None to use `key`
    x_pointer: tl.tensor,
    level0_pointer: tl.tensor,  # each is None if the level is a number or the model has no such level
    level1_pointer: tl.tensor,
    level2_pointer: tl.tensor,
    level3_pointer: tl.tensor,
    level4_pointer: tl.tensor,
    grad_pointer: tl.tensor,  # None in forward
    output0_pointer: tl.tensor,  # the result, or the gradient of x. In backward each output can be None.
    output1_pointer: tl.tensor,  # the gradient of level 0
    output2_pointer: tl.tensor,  # the gradient of level 1
    key: tl.int64,
    level0: tl.float64,
    level1: tl.float64,
    level2: tl.float64,
    level3: tl.float64,
    level4: tl.float64,
    low: tl.float64,  # the clipping bounds, infinite without clipping
    high: tl.float64,
    quad_count: int,
    row_length: int,
    draws: tl.tuple,  # the last draw, and the gradient's and the output's draw stride. Tuples hold encoded integers.
    divisors: tl.tuple,  # [axis]
    distinct_strides: tl.tuple,  # [STRIDE_INDICES[operand]][axis]
    STRIDE_INDICES: tl.constexpr,
    KINDS: tl.constexpr,
    MODEL: tl.constexpr,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,  # quads in a tile
    WIDTH: tl.constexpr,  # elements in a vector
    CHANNELS: tl.constexpr,  # 0 selects quad tiles
    LENGTH: tl.constexpr,  # this and GATHER describe flat tiles
    GATHER: tl.constexpr,
    WHOLE_QUADS: tl.constexpr,  # this and LANE_QUADS describe quad tiles
    LANE_QUADS: tl.constexpr,
) -> None:
    key = tl.cast(key if key_pointer is None else tl.load(key_pointer), tl.uint64)
    strides = ()  # operands with equal strides share their index arithmetic
    for operand in tl.static_range(len(STRIDE_INDICES)):
        strides = strides + (distinct_strides[STRIDE_INDICES[operand]],)  # type: ignore[assignment]  # noqa: RUF005
    inputs = (x_pointer, level0_pointer, level1_pointer, level2_pointer, level3_pointer, level4_pointer, grad_pointer)
    outputs = (output0_pointer, output1_pointer, output2_pointer)
    numbers = (level0, level1, level2, level3, level4)
    program = tl.program_id(0).to(INDEX)
    if CHANNELS > 0:
        tile, counters, first, end = locate_flat_tile(
            program, row_length, divisors, strides, CHANNELS, LENGTH, GATHER, WIDTH, BLOCK
        )
        # Only a tile at either end of a segment can hold part of a vector. The branch spans the whole computation,
        # so that the loads overlap the generation of random numbers.
        has_partial_vector = tl.minimum((first | end) & (WIDTH - 1), 1)
        for IS_PARTIAL in tl.static_range(2):
            if has_partial_vector == IS_PARTIAL:
                _process_tile(
                    mask_flat_tile(tile, first, end, 1 if IS_PARTIAL else WIDTH), counters,
                    key, inputs, outputs, numbers, (low, high), draws, strides,
                    KINDS, MODEL, REAL, INDEX, WIDTH, CHANNELS, GATHER, LANE_QUADS,
                )  # fmt: skip
    else:
        tile, counters = locate_quad_tile(program, quad_count, row_length, divisors, strides, WHOLE_QUADS, BLOCK)
        _process_tile(
            tile, counters, key, inputs, outputs, numbers, (low, high), draws, strides,
            KINDS, MODEL, REAL, INDEX, WIDTH, CHANNELS, GATHER, LANE_QUADS,
        )  # fmt: skip
