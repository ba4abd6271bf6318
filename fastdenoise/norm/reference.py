"""Switchable normalization in plain torch."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise.norm import distributed
from fastdenoise.norm.constants import LAYER_BATCH, Pooling, Settings, clamp_count, get_pooling
from fastdenoise.norm.running import update_running_statistics


def _compute_moments(values: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """The mean and the sum of squared deviations; both 0 where there are no values."""
    if not dims:
        return values, torch.zeros_like(values)
    count = clamp_count(math.prod([values.shape[dim] for dim in dims]))
    rough = values.detach().sum(dims, keepdim=True) / count
    mean = rough + (values - rough).sum(dims, keepdim=True) / count  # exact for a constant
    return mean, (values - mean).square().sum(dims, keepdim=True)


def _pool_planes(mean: Tensor, var: Tensor, dim: int, within: float, between: float) -> tuple[Tensor, Tensor]:
    group_mean, squares = _compute_moments(mean, [dim])
    return group_mean, within * var.sum(dim, keepdim=True) + between * squares


def _pool_groups(mean: Tensor, var: Tensor, group_count: int, pooling: Pooling) -> tuple[Tensor, Tensor]:
    """The layer statistics, in a shape that broadcasts with the planes'."""
    group_size = mean.shape[1] // group_count
    weights = pooling.compute_weights(group_size)
    if group_count == 1:
        return _pool_planes(mean, var, 1, *weights)
    mean, var = mean.unflatten(1, (group_count, group_size)), var.unflatten(1, (group_count, group_size))
    group_mean, group_var = _pool_planes(mean, var, 2, *weights)
    return group_mean.expand_as(mean).flatten(1, 2), group_var.expand_as(mean).flatten(1, 2)


def _apply_activation(z: Tensor, settings: Settings) -> Tensor:
    if settings.activation == "leaky_relu":
        return F.leaky_relu(z, settings.negative_slope)
    return getattr(F, settings.activation)(z) if settings.activation else z


def switch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean_weight: Tensor,
    var_weight: Tensor,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    settings: Settings,
) -> Tensor:
    mixture, momentum, group = settings.mixture, settings.momentum, settings.process_group
    real = get_accumulation_dtype(input.dtype)
    x = input.to(real)
    batch_size, channel_count, plane_size = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    per_channel = (1, channel_count) + (1,) * (x.dim() - 2)
    pooling = get_pooling(settings, plane_size)

    mean, squares = _compute_moments(x, list(range(2, x.dim())))
    var = squares / clamp_count(plane_size - settings.correction)
    sources = [] if mixture == LAYER_BATCH else [(mean, var)]
    sources.append(_pool_groups(mean, var, settings.group_count, pooling))
    if settings.uses_batch_statistics and group is not None:
        local = _pool_planes(mean, var, 0, pooling.within, pooling.unit)
        pooled = distributed.pool_ranks(*local, batch_size if plane_size else 0, pooling, group)
        update_running_statistics(running_mean, running_var, pooled.mean, pooled.var, momentum, pooled.size > 0)
        sources.append((pooled.mean, pooled.var))
    elif settings.uses_batch_statistics:
        sources.append(_pool_planes(mean, var, 0, *pooling.compute_weights(batch_size)))
        if x.numel() > 0:
            update_running_statistics(running_mean, running_var, *sources[-1], momentum)
    elif running_mean is not None and running_var is not None:
        # Copies, so that a later training step may update the buffers before this one's backward.
        sources.append((running_mean.reshape(per_channel).clone(), running_var.reshape(per_channel).clone()))

    mean_weights, var_weights = (logits.to(real).flatten().softmax(0) for logits in (mean_weight, var_weight))
    # Mixing gaps, not means, keeps a large common offset out of the rounding.
    center = mean + sum(mean_weights[i] * (source[0] - mean) for i, source in enumerate(sources))
    mixed_var = functools.reduce(torch.add, [var_weights[i] * source[1] for i, source in enumerate(sources)])
    scale = weight.to(real).reshape(per_channel) * torch.rsqrt(mixed_var + settings.eps)
    z = (x - center) * scale + bias.to(real).reshape(per_channel)
    return _apply_activation(z if residual is None else z + residual, settings).to(input.dtype)
