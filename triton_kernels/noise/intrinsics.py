"""Arithmetic that is one instruction on an NVIDIA GPU, with portable forms for float64, ROCm and the interpreter.

The approximate instructions are within a few ulp, or within 4e-7 where a logarithm or a sine is near 0. They flush
subnormal numbers to zero (csrc/noise/cuda/thread_lanes.cuh).
"""

import math

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

LN_2 = tl.constexpr(math.log(2))
LOG2_E = tl.constexpr(math.log2(math.e))
_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_COSINE = tl.constexpr(tuple(1 / math.factorial(2 * i) for i in range(11)))
_SINE = tl.constexpr(tuple(1 / math.factorial(2 * i + 1) for i in range(11)))


@triton.jit
def sum_series(
    x: tl.tensor, COEFFICIENTS: tl.constexpr, FLOAT_TERMS: tl.constexpr, DOUBLE_TERMS: tl.constexpr
) -> tl.tensor:
    TERMS: tl.constexpr = FLOAT_TERMS if x.dtype == tl.float32 else DOUBLE_TERMS
    total = x * COEFFICIENTS[TERMS - 1] + COEFFICIENTS[TERMS - 2]
    for i in tl.static_range(3, TERMS + 1):
        total = total * x + COEFFICIENTS[TERMS - i]
    return total


@triton.jit
def _approximate(OPCODE: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(OPCODE + ".approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return _approximate("lg2", x) if _IS_COMPILED and x.dtype == tl.float32 and is_cuda() else tl.log2(x)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return _approximate("ex2", x) if _IS_COMPILED and x.dtype == tl.float32 and is_cuda() else tl.exp2(x)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return _approximate("rcp", x) if _IS_COMPILED and x.dtype == tl.float32 and is_cuda() else 1 / x


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Within 0.501 ulp where `y` and its reciprocal are normal numbers. Exact quotients are exact."""
    if _IS_COMPILED and x.dtype == tl.float32 and is_cuda():
        estimate = x * reciprocal(y)
        quotient = tl.fma(tl.fma(-estimate, y, x), reciprocal(y), estimate)
    else:
        quotient = tl.div_rn(x, y) if x.dtype == tl.float32 else x / y
    return quotient


@triton.jit
def cos_sin(angle: tl.tensor) -> tl.tuple:
    """`angle` must be in [-pi/2, pi/2]."""
    if _IS_COMPILED and angle.dtype == tl.float32 and is_cuda():
        cosine, sine = _approximate("cos", angle), _approximate("sin", angle)
    else:
        minus_square = -angle * angle
        cosine, sine = sum_series(minus_square, _COSINE, 7, 11), angle * sum_series(minus_square, _SINE, 6, 11)
    return cosine, sine


@triton.jit
def multiply_wide(word: tl.tensor, FACTOR: tl.constexpr) -> tl.tuple:
    """Returns the high and the low word of the product of two uint32 values."""
    factor = tl.full(word.shape, FACTOR, tl.uint32)
    if _IS_COMPILED and is_cuda():
        high, low = tl.inline_asm_elementwise(
            "{ .reg .b64 product; mul.wide.u32 product, $2, $3; mov.b64 {$1, $0}, product; }",
            "=r,=r,r,r",
            [word, factor],
            (tl.uint32, tl.uint32),
            True,
            1,
        )
    else:
        high, low = tl.umulhi(word, factor), tl.mul(word, factor, sanitize_overflow=False)
    return high, low
