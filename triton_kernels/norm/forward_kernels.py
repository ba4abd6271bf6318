"""Forward: measure each chunk of each plane, pool the results, normalize."""

import triton
import triton.language as tl

from ..common import convert_number, get_vector_offsets, jit_for_any_size
from .activations import apply_activation
from .common import (
    BATCH_POOLING,
    EPS,
    LAYER_POOLING,
    MEAN_WEIGHTS,
    VAR_WEIGHTS,
    load_pair,
    locate_group,
    locate_logits,
    locate_sections,
    mix_statistics,
    store_pair,
)
from .tiles import expand_coefficient, locate_chunk, locate_flat_tile, locate_tile


@jit_for_any_size
def measure_chunks_kernel(
    input_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # (2, N, chunks, C): the mean, and the sum of squared deviations
    batch_size: tl.tensor, channel_count: tl.tensor, plane_size: tl.tensor,
    chunk_count: tl.tensor, chunk_size: tl.tensor,
    CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr, UNALIGNED: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Sums around a pivot, the mean of the chunk's first tile.

    That tile is part of the chunk's spread, so the squares around the pivot are at most (tiles + 1) times those
    around the mean: whatever the offset or the outliers, cancellation costs about five bits.
    """
    REAL: tl.constexpr = partials_ptr.dtype.element_ty
    batch_size, channel_count = batch_size.to(INDEX), channel_count.to(INDEX)
    sample, chunk, channel, position_count, layout = locate_chunk(
        tl.program_id(0).to(INDEX), (batch_size, channel_count, plane_size.to(INDEX)), chunk_count, chunk_size,
        CHANNELS_LAST, False, VECTOR, UNALIGNED, BLOCK_C,
    )  # fmt: skip
    _, _, _, lead, _, _ = layout
    offsets, mask, is_own = locate_tile(layout, 0, CHANNELS_LAST, UNALIGNED, BLOCK_L)
    head = tl.load(input_ptr + offsets, mask, 0.0).to(REAL)
    if UNALIGNED:
        head = tl.where(is_own, head, 0.0)
    pivot = tl.sum(head, 1, keep_dims=True) / tl.minimum(position_count, BLOCK_L - lead).to(REAL)
    gaps = tl.where(is_own, head - pivot, 0.0)
    squares = gaps * gaps
    for start in range(BLOCK_L, position_count + (VECTOR - 1 if UNALIGNED else 0), BLOCK_L):
        offsets, mask, is_own = locate_tile(layout, start, CHANNELS_LAST, UNALIGNED, BLOCK_L)
        gap = tl.where(is_own, tl.load(input_ptr + offsets, mask, 0.0).to(REAL) - pivot, 0.0)
        gaps += gap
        squares += gap * gap
    gap_sum = tl.sum(gaps, 1, keep_dims=True)
    mean_gap = gap_sum / position_count.to(REAL)
    spread = tl.sum(squares, 1, keep_dims=True) - gap_sum * mean_gap
    store_pair(
        partials_ptr, (sample * chunk_count + chunk) * channel_count + channel,
        batch_size * chunk_count * channel_count, channel < channel_count,
        pivot + mean_gap, tl.where(spread < 0, 0.0, spread),
    )  # fmt: skip


@triton.jit
def _merge_moments(
    count: tl.tensor, mean: tl.tensor, spread: tl.tensor, added_count: tl.tensor, values: tl.tensor, weights: tl.tensor,
    AXIS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds weighted values, `added_count` in all, to a running mean and sum of squared deviations."""
    block_mean = tl.sum(weights * values, AXIS, keep_dims=True) / added_count
    deviations = values - block_mean
    gap, ratio = block_mean - mean, added_count / (count + added_count)
    spread += tl.sum(weights * deviations * deviations, AXIS, keep_dims=True) + gap * gap * (count * ratio)
    return mean + gap * ratio, spread


@triton.jit
def _merge_chunks(
    partials_ptr: tl.tensor, sample: tl.tensor, channel: tl.tensor, mask: tl.tensor, sizes: tl.tuple,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The mean and the sum of squared deviations of whole planes."""
    REAL: tl.constexpr = partials_ptr.dtype.element_ty
    batch_size, channel_count, plane_size, chunk_count, chunk_size = sizes
    first, stride = sample * chunk_count * channel_count + channel, batch_size * chunk_count * channel_count
    if BLOCK_K == 1:
        mean, spread = load_pair(partials_ptr, first, stride, mask)
    else:
        pivot = tl.load(partials_ptr + first, mask, 0.0)
        mean, spread = tl.zeros_like(pivot), tl.zeros_like(pivot)
        for start in range(0, chunk_count, BLOCK_K):
            chunk = start + tl.arange(0, BLOCK_K)[None, :, None]
            means, spreads = load_pair(
                partials_ptr, first + chunk * channel_count, stride, mask & (chunk < chunk_count)
            )
            weights = tl.minimum(tl.maximum(plane_size - chunk * chunk_size, 0), chunk_size).to(REAL)
            count = start * chunk_size
            added_count = tl.minimum(plane_size - count, BLOCK_K * chunk_size).to(REAL)
            mean, spread = _merge_moments(count.to(REAL), mean, spread, added_count, means - pivot, weights, 1)
            spread += tl.sum(spreads, 1, keep_dims=True)
        mean += pivot
    return mean, spread


@jit_for_any_size
def merge_moments_kernel(
    partials_ptr: tl.tensor,
    merged_ptr: tl.tensor,  # the partials of one chunk for each plane
    batch_size: tl.tensor, channel_count: tl.tensor, plane_size: tl.tensor,
    chunk_count: tl.tensor, chunk_size: tl.tensor,
    BLOCK_K: tl.constexpr, PLANES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    batch_size, channel_count = batch_size.to(INDEX), channel_count.to(INDEX)
    plane = tl.program_id(0).to(INDEX) * PLANES + tl.arange(0, PLANES)[None, None, :]
    mask = plane < batch_size * channel_count
    sizes = batch_size, channel_count, plane_size.to(tl.int64), chunk_count, chunk_size.to(tl.int64)
    mean, spread = _merge_chunks(partials_ptr, plane // channel_count, plane % channel_count, mask, sizes, BLOCK_K)
    store_pair(merged_ptr, plane, batch_size * channel_count, mask, mean, spread)


@triton.jit
def _pool_planes(
    source_ptr: tl.tensor, statistics_ptr: tl.tensor, program: tl.tensor, sizes: tl.tuple,
    within: tl.tensor, between: tl.tensor,
    OVER_CHANNELS: tl.constexpr, POINTS: tl.constexpr, GROUPS: tl.constexpr, CORRECTION: tl.constexpr,
    KEPT: tl.constexpr, BLOCK_K: tl.constexpr, POOLED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Layer or batch statistics of KEPT groups, from (KEPT, BLOCK_K chunks, POOLED planes) blocks."""
    REAL: tl.constexpr = statistics_ptr.dtype.element_ty
    batch_size, channel_count, plane_size, chunk_count, _ = sizes
    _, plane_ptr, _ = locate_sections(statistics_ptr, batch_size, channel_count, POINTS, GROUPS)
    member_count = channel_count // GROUPS if OVER_CHANNELS else batch_size
    kept = program * KEPT + tl.arange(0, KEPT)[:, None, None]
    sample, channel, is_group = locate_group(
        kept, tl.zeros_like(kept), batch_size, channel_count, OVER_CHANNELS, GROUPS
    )
    pivot = tl.load(source_ptr + sample * chunk_count * channel_count + channel, is_group, 0.0).to(REAL)
    mean, spread, var_sum = tl.zeros_like(pivot), tl.zeros_like(pivot), tl.zeros_like(pivot)
    for start in range(0, member_count, POOLED):
        pooled = start + tl.arange(0, POOLED)[None, None, :]
        n, c, mask = locate_group(kept, pooled, batch_size, channel_count, OVER_CHANNELS, GROUPS)
        if POINTS:
            means = tl.load(source_ptr + n * channel_count + c, mask, 0.0).to(REAL)
        else:
            means, spreads = _merge_chunks(source_ptr, n, c, mask, sizes, BLOCK_K)
            variances = spreads / (plane_size - CORRECTION).to(REAL)
            var_sum += tl.sum(variances, 2, keep_dims=True)
            if OVER_CHANNELS:
                store_pair(plane_ptr, n * channel_count + c, batch_size * channel_count, mask, means, variances)
        added_count = tl.minimum(member_count - start, POOLED).to(REAL)
        mean, spread = _merge_moments(tl.cast(start, REAL), mean, spread, added_count, means - pivot, mask.to(REAL), 2)
    return kept, is_group, pivot + mean, within * var_sum + between * spread


@triton.jit
def _store_softmax(weights_ptr: tl.tensor, logits_ptr: tl.tensor, MIXTURE: tl.constexpr) -> None:
    logit, is_present = locate_logits(MIXTURE)
    logits = tl.load(logits_ptr + logit, is_present).to(weights_ptr.dtype.element_ty)
    logits = tl.where(is_present, logits, float("-inf"))
    powers = tl.exp(logits - tl.max(logits, 0))
    tl.store(weights_ptr + tl.arange(0, 4), powers / tl.sum(powers, 0), tl.arange(0, 4) < 3)


@triton.jit
def _store_pooling(pooling_ptr: tl.tensor, plane_count: tl.tensor, within: tl.tensor, between: tl.tensor) -> None:
    tl.store(pooling_ptr, 1 / plane_count.to(within.dtype))
    tl.store(pooling_ptr + 1, within)
    tl.store(pooling_ptr + 2, between)


@jit_for_any_size
def pool_statistics_kernel(
    partials_ptr: tl.tensor,  # with POINTS, the input
    mean_weight_ptr: tl.tensor, var_weight_ptr: tl.tensor,
    running_mean_ptr: tl.tensor, running_var_ptr: tl.tensor,  # (C,) or None
    statistics_ptr: tl.tensor,
    eps: tl.float64, running_weight: tl.float64, batch_weight: tl.float64, squared_mean_weight: tl.float64,
    layer_within: tl.float64, layer_between: tl.float64, batch_within: tl.float64, batch_between: tl.float64,
    batch_size: tl.tensor, channel_count: tl.tensor, plane_size: tl.tensor,
    chunk_count: tl.tensor, chunk_size: tl.tensor,
    MIXTURE: tl.constexpr, USES_BATCH: tl.constexpr, POINTS: tl.constexpr,
    GROUPS: tl.constexpr, CORRECTION: tl.constexpr, BLOCK_K: tl.constexpr,
    LAYER_POOLED: tl.constexpr, BATCH_KEPT: tl.constexpr, BATCH_POOLED: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs pool over channels, the next ones over samples, and the last stores the constants."""
    REAL: tl.constexpr = statistics_ptr.dtype.element_ty
    program, batch_size, channel_count = tl.program_id(0).to(INDEX), batch_size.to(INDEX), channel_count.to(INDEX)
    sizes = batch_size, channel_count, plane_size.to(tl.int64), chunk_count, chunk_size.to(tl.int64)
    layer_ptr, _, constants_ptr = locate_sections(statistics_ptr, batch_size, channel_count, POINTS, GROUPS)
    layer_within, layer_between = convert_number(layer_within, REAL), convert_number(layer_between, REAL)
    batch_within, batch_between = convert_number(batch_within, REAL), convert_number(batch_between, REAL)
    if program == tl.num_programs(0) - 1:
        _store_softmax(constants_ptr + MEAN_WEIGHTS, mean_weight_ptr, MIXTURE)
        _store_softmax(constants_ptr + VAR_WEIGHTS, var_weight_ptr, MIXTURE)
        _store_pooling(constants_ptr + LAYER_POOLING, channel_count // GROUPS, layer_within, layer_between)
        _store_pooling(constants_ptr + BATCH_POOLING, batch_size, batch_within, batch_between)
        tl.store(constants_ptr + EPS + tl.arange(0, 4), (tl.arange(0, 4) == 0).to(REAL) * convert_number(eps, REAL))
    elif program < batch_size * GROUPS:
        group, is_group, layer_mean, layer_var = _pool_planes(
            partials_ptr, statistics_ptr, program, sizes, layer_within, layer_between,
            True, POINTS, GROUPS, CORRECTION, 1, BLOCK_K, LAYER_POOLED,
        )  # fmt: skip
        store_pair(layer_ptr, group, batch_size * GROUPS, is_group, layer_mean, layer_var)
    elif USES_BATCH:
        channel, mask, mean, var = _pool_planes(
            partials_ptr, statistics_ptr, program - batch_size * GROUPS, sizes, batch_within, batch_between,
            False, POINTS, GROUPS, CORRECTION, BATCH_KEPT, BLOCK_K, BATCH_POOLED,
        )  # fmt: skip
        store_pair(statistics_ptr, channel, channel_count, mask, mean, var)
        if running_mean_ptr is not None:
            decayed_mean = convert_number(running_weight, REAL) * tl.load(running_mean_ptr + channel, mask)
            decayed_var = convert_number(running_weight, REAL) * tl.load(running_var_ptr + channel, mask)
            decayed_var += convert_number(squared_mean_weight, REAL) * mean * mean
            tl.debug_barrier()  # several warps read each value that one of them overwrites
            tl.store(running_mean_ptr + channel, decayed_mean + convert_number(batch_weight, REAL) * mean, mask)
            tl.store(running_var_ptr + channel, decayed_var + convert_number(batch_weight, REAL) * var, mask)
    else:
        channel = (program - batch_size * GROUPS) * BATCH_KEPT + tl.arange(0, BATCH_KEPT)
        mean, var = tl.zeros((BATCH_KEPT,), REAL), tl.zeros((BATCH_KEPT,), REAL)
        if running_mean_ptr is not None:
            mean = tl.load(running_mean_ptr + channel, channel < channel_count)
            var = tl.load(running_var_ptr + channel, channel < channel_count)
        store_pair(statistics_ptr, channel, channel_count, channel < channel_count, mean, var)


@triton.jit
def _load_operands(input_ptr: tl.tensor, residual_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The input, and the residual if there is one."""
    x = tl.load(input_ptr + offsets, mask, 0.0)
    if residual_ptr is None:
        return (x,)
    else:
        return x, tl.load(residual_ptr + offsets, mask, 0.0)


@triton.jit
def _normalize(values: tl.tuple, affine: tl.tuple, negative_slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    center, scale, shift = affine
    z = (values[0].to(center.dtype) - center) * scale + shift
    if len(values) > 1:
        z += values[1].to(center.dtype)
    return apply_activation(z, negative_slope, ACTIVATION)


@jit_for_any_size
def normalize_kernel(
    input_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, statistics_ptr: tl.tensor, output_ptr: tl.tensor,
    residual_ptr: tl.tensor,  # like the input, or None
    negative_slope: tl.float64,
    batch_size: tl.tensor, channel_count: tl.tensor, plane_size: tl.tensor,
    chunk_count: tl.tensor, chunk_size: tl.tensor,
    ACTIVATION: tl.constexpr, CHANNELS_LAST: tl.constexpr, POINTS: tl.constexpr, GROUPS: tl.constexpr,
    VECTOR: tl.constexpr, UNALIGNED: tl.constexpr, FLAT: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """With FLAT, a program has BLOCK_L consecutive vectors, in at most BLOCK_C planes."""
    batch_size, channel_count = batch_size.to(INDEX), channel_count.to(INDEX)
    sizes = batch_size, channel_count, plane_size.to(INDEX)
    pointers = input_ptr, weight_ptr, bias_ptr, statistics_ptr
    # In reverse, to start with what the measuring pass left in the L2 cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    if FLAT:
        sample, channel, vector_index, mask, layout = locate_flat_tile(program, sizes, VECTOR, BLOCK_L, BLOCK_C)
        offsets = get_vector_offsets(vector_index, VECTOR)
        operands = _load_operands(input_ptr, residual_ptr, offsets, mask[:, None])
        affine, _ = mix_statistics(pointers, sample, channel, batch_size, channel_count, False, GROUPS)
        center, scale, shift = [expand_coefficient(values, layout, UNALIGNED) for values in affine]
        tl.store(
            output_ptr + offsets,
            _normalize(operands, (center, scale, shift), negative_slope, ACTIVATION),
            mask[:, None],
        )
    else:
        sample, _, channel, position_count, layout = locate_chunk(
            program, sizes, chunk_count, chunk_size, CHANNELS_LAST, POINTS, VECTOR, False, BLOCK_C
        )
        if POINTS:  # one tile
            sample += tl.arange(0, BLOCK_L)[None, :]
        _, _, aligned_channel_count, _, _, _ = layout
        affine, _ = mix_statistics(pointers, sample, channel, batch_size, aligned_channel_count, POINTS, GROUPS)
        for start in range(0, position_count, BLOCK_L):
            offsets, mask, _is_own = locate_tile(layout, start, CHANNELS_LAST, False, BLOCK_L)
            operands = _load_operands(input_ptr, residual_ptr, offsets, mask)
            tl.store(output_ptr + offsets, _normalize(operands, affine, negative_slope, ACTIVATION), mask)
