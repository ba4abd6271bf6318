"""The types of the convolution ops."""

from typing import NamedTuple

CHANNELS_LAST = 0, 2, 3, 1
TAP_COUNTS = {"conv3x3": 3, "conv3x3_glu": 3, "downsample": 2, "upsample": 1}  # along each side of the weight


class Operands[T](NamedTuple):
    input: T
    weight: T
    bias: T | None
    residual: T | None


class Settings(NamedTuple):
    kind: str
    """The public function: "conv3x3", "conv3x3_glu", "downsample" or "upsample"."""
    relu: bool
    saves_sigmoid: bool
    backend: str


class Results[T](NamedTuple):
    output: T
    sigmoid: T | None
    """Of a gated linear unit's gates, for its backward."""


class BackwardOperands[T](NamedTuple):
    grad_output: T
    input: T
    weight: T
    gate: T | None
    """The output, if it went through a ReLU or a gated linear unit."""
    sigmoid: T | None


class BackwardSettings(NamedTuple):
    kind: str
    needs_input: bool
    needs_weight: bool
    needs_bias: bool
    """Only together with the weight."""
    backend: str


class Gradients[T](NamedTuple):
    grad_input: T | None
    grad_weight: T | None
    grad_bias: T | None
