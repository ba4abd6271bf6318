"""What forward and backward share. fastdenoise/norm/constants.py describes the buffer of statistics."""

import triton
import triton.language as tl

import fastdenoise.norm.constants as constants

INSTANCE_LAYER_BATCH = tl.constexpr(constants.INSTANCE_LAYER_BATCH)
LAYER_BATCH = tl.constexpr(constants.LAYER_BATCH)
# Offsets among the constants.
MEAN_WEIGHTS, VAR_WEIGHTS, LAYER_POOLING, BATCH_POOLING, EPS = map(tl.constexpr, (0, 3, 6, 9, 12))


@triton.jit
def locate_sections(
    buffer_ptr: tl.tensor, batch_size: tl.tensor, channel_count: tl.tensor, POINTS: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tuple:
    """Where the layer values, the plane values and the constants start. The batch values come first."""
    layer_ptr = buffer_ptr + 2 * channel_count
    plane_ptr = layer_ptr + 2 * batch_size * GROUPS
    constants_ptr = plane_ptr
    if not POINTS:
        constants_ptr += 2 * batch_size * channel_count
    return layer_ptr, plane_ptr, constants_ptr


@triton.jit
def locate_group(
    kept: tl.tensor, pooled: tl.tensor, batch_size: tl.tensor, channel_count: tl.tensor,
    OVER_CHANNELS: tl.constexpr, GROUPS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Sample, channel and mask of a block of planes that is pooled over a group's channels, or else over samples."""
    if OVER_CHANNELS:
        group_size = channel_count // GROUPS
        sample, channel, is_channel = kept // GROUPS, kept % GROUPS * group_size + pooled, pooled < group_size
    else:
        sample, channel, is_channel = pooled, kept, kept < channel_count
    return sample, channel, (sample < batch_size) & is_channel


@triton.jit
def load_pair(pointer: tl.tensor, index: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return tl.load(pointer + index, mask, 0.0), tl.load(pointer + stride + index, mask, 0.0)


@triton.jit
def store_pair(
    pointer: tl.tensor, index: tl.tensor, stride: tl.tensor, mask: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    tl.store(pointer + index, first, mask)
    tl.store(pointer + stride + index, second, mask)


@triton.jit
def load_layer_pair(
    layer_ptr: tl.tensor, sample: tl.tensor, channel: tl.tensor, batch_size: tl.tensor, channel_count: tl.tensor,
    GROUPS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The values of the groups that the planes at (sample, channel) belong to."""
    index, mask = sample, sample < batch_size
    if GROUPS > 1:
        index, mask = sample * GROUPS + channel // (channel_count // GROUPS), mask & (channel < channel_count)
    return load_pair(layer_ptr, index, batch_size * GROUPS, mask)


@triton.jit
def mix_statistics(
    pointers: tl.tuple, sample: tl.tensor, channel: tl.tensor, batch_size: tl.tensor, channel_count: tl.tensor,
    POINTS: tl.constexpr, GROUPS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For the planes at (sample, channel): the affine map, and the terms that its gradient needs.

    Normalized and scaled, a value is (x - center) * scale + shift.
    """
    input_ptr, weight_ptr, bias_ptr, statistics_ptr = pointers
    REAL: tl.constexpr = statistics_ptr.dtype.element_ty
    layer_ptr, plane_ptr, constants_ptr = locate_sections(statistics_ptr, batch_size, channel_count, POINTS, GROUPS)
    is_channel = channel < channel_count
    index = sample * channel_count + channel
    mask = (sample < batch_size) & is_channel
    if POINTS:
        mean = tl.load(input_ptr + index, mask, 0.0).to(REAL)
        var = tl.zeros_like(mean)
    else:
        mean, var = load_pair(plane_ptr, index, batch_size * channel_count, mask)
    layer_mean, layer_var = load_layer_pair(layer_ptr, sample, channel, batch_size, channel_count, GROUPS)
    batch_mean, batch_var = load_pair(statistics_ptr, channel, channel_count, is_channel)

    # Mixing differences, not means, keeps a large common offset out of the rounding.
    layer_gap, batch_gap = layer_mean - mean, batch_mean - mean
    weights_ptr = constants_ptr + MEAN_WEIGHTS
    center = mean + (tl.load(weights_ptr + 1) * layer_gap + tl.load(weights_ptr + 2) * batch_gap)
    weights_ptr = constants_ptr + VAR_WEIGHTS
    mixed_var = tl.load(weights_ptr) * var + tl.load(weights_ptr + 1) * layer_var + tl.load(weights_ptr + 2) * batch_var
    mixed_var += tl.load(constants_ptr + EPS)
    inverse_std = 1.0 / tl.sqrt(mixed_var) if tl.float64 == REAL else tl.rsqrt(mixed_var)
    scale = inverse_std * tl.load(weight_ptr + channel, is_channel, 0.0).to(REAL)
    shift = tl.load(bias_ptr + channel, is_channel, 0.0).to(REAL)
    return (center, scale, shift), (inverse_std, mean, layer_gap, batch_gap, layer_var - var, batch_var - var)


@triton.jit
def locate_logits(MIXTURE: tl.constexpr) -> tl.tuple:
    """For (instance, layer, batch, none): the index of its logit, and whether the mixture has one."""
    logit = tl.arange(0, 4) - (1 if MIXTURE == LAYER_BATCH else 0)
    return logit, (logit >= 0) & (logit < (3 if MIXTURE == INSTANCE_LAYER_BATCH else 2))
