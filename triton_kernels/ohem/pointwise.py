"""The loss of one value and its slope with respect to the prediction. Both pass NaN on."""

import triton
import triton.language as tl


@triton.jit
def _get_sign(d: tl.tensor) -> tl.tensor:
    return tl.where(d > 0, 1.0, tl.where(d < 0, -1.0, d))


@triton.jit
def _clamp(d: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(d > limit, limit, tl.where(d < -limit, -limit, d))


@triton.jit
def _compute_power(d: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(exponent * tl.log(tl.abs(d) + 1e-8))


@triton.jit
def compute_loss(x: tl.tensor, y: tl.tensor, parameter: tl.tensor, LOSS: tl.constexpr) -> tl.tensor:
    d = x - y
    if LOSS == "l1":
        value = tl.abs(d)
    elif LOSS == "l2":
        value = d * d
    elif LOSS == "charbonnier":
        value = tl.sqrt(d * d + parameter * parameter)
    elif LOSS == "huber":
        value = _clamp(d, parameter) * (d - 0.5 * _clamp(d, parameter))
    elif LOSS == "l0":
        value = _compute_power(d, parameter)
    else:
        tl.static_assert(LOSS == "relative_l2")
        value = d * d / ((x + parameter) * (x + parameter))
    return value


@triton.jit
def compute_slope(x: tl.tensor, y: tl.tensor, parameter: tl.tensor, LOSS: tl.constexpr) -> tl.tensor:
    d = x - y
    if LOSS == "l1":
        slope = _get_sign(d)
    elif LOSS == "l2":
        slope = d + d
    elif LOSS == "charbonnier":
        slope = d / compute_loss(x, y, parameter, LOSS)
    elif LOSS == "huber":
        slope = _clamp(d, parameter)
    elif LOSS == "l0":
        slope = parameter * _get_sign(d) * _compute_power(d, parameter - 1)
    else:
        tl.static_assert(LOSS == "relative_l2")
        slope = (d + d) / ((x + parameter) * (x + parameter))
    return slope
