"""Sizes and strides as kernel arguments, and the index arithmetic on them."""

import triton
import triton.language as tl

# The operands after x and the five levels (fastdenoise/noise/layout.py).
GRAD = tl.constexpr(6)
OUTPUT = tl.constexpr(7)
SITE = tl.constexpr(8)
LINE = tl.constexpr(9)
COLUMN = tl.constexpr(10)

MULTIPLIER_BIAS = tl.constexpr(2**30 - 1)  # leaves a positive number whose code is an int32


def encode_integer(value: int) -> int:
    """Keeps Triton from specializing a nonnegative argument, unless it is 0.

    Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16, whatever `do_not_specialize` says.
    The code is odd, and is 1 only for 0, so zero strides are still constants.
    """
    return 2 * value + 1


def encode_divisor(size: int) -> tuple[int, ...]:
    """Returns `size`, and the multiplier and shift that divide by it below 2^30 (Granlund and Montgomery 1994)."""
    shift = (size - 1).bit_length()
    multiplier = -(-(1 << (30 + shift)) // size)
    return tuple(map(encode_integer, (size, multiplier - MULTIPLIER_BIAS.value, shift)))


@triton.jit
def decode_integer(code: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.cast(code >> 1, INDEX)


@triton.jit
def split_index(index: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """Returns the coordinates of `index`, the fastest first. The slowest axis has no divisor."""
    coordinates = ()
    for axis in tl.static_range(len(divisors)):
        size = decode_integer(divisors[axis][0], index.dtype)
        if index.dtype == tl.int32:  # then every unmasked index is below 2^30
            multiplier = decode_integer(divisors[axis][1], tl.uint32) + MULTIPLIER_BIAS
            product = tl.umulhi(index.to(tl.uint32) << 2, multiplier)
            quotient = (product >> decode_integer(divisors[axis][2], tl.uint32)).to(tl.int32)
        else:
            quotient = index // size
        coordinates = coordinates + (index - quotient * size,)  # type: ignore[assignment]  # noqa: RUF005
        index = quotient
    return coordinates + (index,)  # noqa: RUF005


@triton.jit
def compute_offset(coordinates: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = coordinates[0] * decode_integer(strides[0], coordinates[0].dtype)
    for axis in tl.static_range(1, len(coordinates)):
        offset += coordinates[axis] * decode_integer(strides[axis], offset.dtype)
    return offset


@triton.jit
def get_steps(strides: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """After its strides, each operand has a step along the row and a step between interleaved channels."""
    return decode_integer(strides[len(strides) - 2], INDEX), decode_integer(strides[len(strides) - 1], INDEX)
