"""The types and the buffer layout that every backend agrees on.

Forward saves one flat buffer of statistics, in float32 (float64 for float64 input):

    batch mean (C) | batch var (C) | layer mean (N·G) | layer var (N·G) | plane mean (N·C) | plane var (N·C)
    | weights of the mean (3) | weights of the variance (3) | layer pooling (3) | batch pooling (3) | eps | 0 (3)

G is the number of groups. Planes of one value are left out. Weights are (instance, layer, batch); a pooling is
1 / plane count followed by `Pooling.compute_weights`. Backward's totals have the same layout, and so start with those
of the batch.
"""

from typing import Literal, NamedTuple

import torch

INSTANCE_LAYER_BATCH, INSTANCE_LAYER, LAYER_BATCH = "instance_layer_batch", "instance_layer", "layer_batch"
Activation = Literal["relu", "leaky_relu", "silu", "gelu", "relu6", "hardswish"] | None
ACTIVATIONS = None, "relu", "leaky_relu", "silu", "gelu", "relu6", "hardswish"
DEFAULT_NEGATIVE_SLOPE = 0.01
CONSTANT_COUNT = 16
BATCH_POOLING = slice(-7, -4)


class Operands[T](NamedTuple):
    input: T
    weight: T
    bias: T
    mean_weight: T
    var_weight: T
    residual: T | None
    running_mean: T | None
    running_var: T | None


class Settings(NamedTuple):
    mixture: str
    uses_batch_statistics: bool
    activation: str | None
    negative_slope: float
    group_count: int
    correction: int
    """What a variance subtracts from its count: 1 for the unbiased one, or 0."""
    eps: float
    momentum: float | None
    process_group: str | None
    """The name of the process group whose batches are joined."""
    backend: str


class Results[T](NamedTuple):
    output: T
    statistics: T


class BackwardOperands[T](NamedTuple):
    input: T
    weight: T
    bias: T
    mean_weight: T
    var_weight: T
    statistics: T
    activation_source: T | None
    """With both a residual and an activation: the output for ReLU, and otherwise the residual."""
    grad_output: T


class Gradients[T](NamedTuple):
    grad_input: T
    grad_weight: T
    grad_bias: T
    grad_mean_weight: T
    grad_var_weight: T
    grad_residual: T | None
    """Present with `activation_source`. Without an activation, it is the output's gradient."""


class Problem(NamedTuple):
    """A dense input that is not empty, and the kernels' variant."""

    batch_size: int
    channel_count: int
    plane_size: int
    group_count: int
    correction: int
    is_channels_last: bool
    uses_batch_statistics: bool
    dtype: torch.dtype
    parameter_dtype: torch.dtype
    mixture: str
    activation: str | None
    negative_slope: float


class Coefficients(NamedTuple):
    eps: float
    # running = running_weight · running + batch_weight · batch; the variance also gains squared_mean_weight · mean².
    running_weight: float
    batch_weight: float
    squared_mean_weight: float
    # `Pooling.compute_weights` over the channels, and over the samples.
    layer_within: float
    layer_between: float
    batch_within: float
    batch_between: float


def get_logit_count(mixture: str) -> int:
    return 3 if mixture == INSTANCE_LAYER_BATCH else 2


def compute_statistics_size(batch_size: int, channel_count: int, plane_size: int, group_count: int) -> int:
    plane_count = batch_size * channel_count if plane_size > 1 else 0
    return 2 * (channel_count + batch_size * group_count + plane_count) + CONSTANT_COUNT


def clamp_count(count: int) -> int:
    """At least 1. Keeps a symbolic size symbolic, so that an exported model also takes 1×1 planes."""
    return torch.sym_max(count, 1) if isinstance(count, torch.SymInt) else max(count, 1)


class Pooling(NamedTuple):
    """How the variance of a group of planes follows from theirs:

    (within · Σ var + unit · Σ (mean − group mean)²) / max(unit · plane count − correction, 1)
    """

    within: int
    unit: int
    correction: int

    def compute_weights(self, plane_count: int) -> tuple[float, float]:
        """(within, between): the factors of the two sums."""
        degrees = clamp_count(self.unit * plane_count - self.correction)
        return self.within / degrees, self.unit / degrees


def get_pooling(settings: Settings, plane_size: int) -> Pooling:
    # SwitchNorm1d takes the variance of all the group's values, not an average over planes.
    if settings.mixture == LAYER_BATCH:
        return Pooling(plane_size - settings.correction, plane_size, settings.correction)
    return Pooling(1, 1, 0)
