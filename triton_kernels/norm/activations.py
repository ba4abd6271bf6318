"""The fused activations. Comparisons are written so that NaN passes through."""

import triton
import triton.language as tl

from ..common import convert_number


@triton.jit
def _clamp_to_six(z: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z))


@triton.jit
def _compute_normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * tl.full((), 0.7071067811865476, z.dtype))


@triton.jit
def apply_activation(z: tl.tensor, negative_slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0.0, z)
    elif ACTIVATION == "leaky_relu":
        z = tl.where(z < 0, z * convert_number(negative_slope, z.dtype), z)
    elif ACTIVATION == "relu6":
        z = _clamp_to_six(z)
    elif ACTIVATION == "hardswish":
        z *= _clamp_to_six(z + 3) * tl.full((), 1 / 6, z.dtype)
    elif ACTIVATION == "silu":
        z = z / (1 + tl.exp(-z))
    elif ACTIVATION == "gelu":
        z *= _compute_normal_cdf(z)
    return z


@triton.jit
def differentiate_activation(
    z: tl.tensor, grad: tl.tensor, negative_slope: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "relu":
        grad = tl.where(z <= 0, 0.0, grad)
    elif ACTIVATION == "leaky_relu":
        grad = tl.where(z <= 0, grad * convert_number(negative_slope, z.dtype), grad)
    elif ACTIVATION == "relu6":
        grad = tl.where((z <= 0) | (z >= 6), 0.0, grad)
    elif ACTIVATION == "hardswish":
        grad = tl.where(z <= -3, 0.0, tl.where(z >= 3, grad, grad * (z * tl.full((), 1 / 3, z.dtype) + 0.5)))
    elif ACTIVATION == "silu":
        sigmoid = 1 / (1 + tl.exp(-z))
        grad = grad * sigmoid * (1 + z * (1 - sigmoid))
    elif ACTIVATION == "gelu":
        grad *= _compute_normal_cdf(z) + z * tl.exp(-0.5 * z * z) * tl.full((), 0.3989422804014327, z.dtype)
    return grad
