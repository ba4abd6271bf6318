"""Backward, in launches that mirror forward's.

With g the gradient before the activation, each plane needs only Σ g and Σ g · (x − center). They give the
gradients of its center and mixed variance, which are totalled over channels and over samples, and then
grad_input = scale · g + slope · (x − center) + offset. With a residual, g is also its gradient: the first pass
stores it, and the second reads it in place of the output's gradient.
"""

import triton
import triton.language as tl

from ..common import get_vector_offsets, jit_for_any_size
from .activations import differentiate_activation
from .common import (
    BATCH_POOLING,
    LAYER_POOLING,
    MEAN_WEIGHTS,
    VAR_WEIGHTS,
    load_layer_pair,
    load_pair,
    locate_group,
    locate_logits,
    locate_sections,
    mix_statistics,
    store_pair,
)
from .tiles import expand_coefficient, locate_chunk, locate_flat_tile, locate_tile


@triton.jit
def _compute_terms(
    grad: tl.tensor, x: tl.tensor, affine: tl.tuple, negative_slope: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tuple:
    """g and x − center, without a residual."""
    center, scale, shift = affine
    gap = x.to(center.dtype) - center
    return differentiate_activation(gap * scale + shift, grad.to(center.dtype), negative_slope, ACTIVATION), gap


@triton.jit
def _load_terms(
    grad_output_ptr: tl.tensor, input_ptr: tl.tensor, activation_source_ptr: tl.tensor, offsets: tl.tensor,
    mask: tl.tensor, affine: tl.tuple, negative_slope: tl.tensor, ACTIVATION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    x, grad = tl.load(input_ptr + offsets, mask, 0.0), tl.load(grad_output_ptr + offsets, mask, 0.0)
    if activation_source_ptr is None:
        grad, gap = _compute_terms(grad, x, affine, negative_slope, ACTIVATION)
    else:
        center, scale, shift = affine
        gap = x.to(center.dtype) - center
        z = tl.load(activation_source_ptr + offsets, mask, 0.0).to(center.dtype)
        if ACTIVATION != "relu":  # ReLU's source is its output, which has the sign of its input
            z += gap * scale + shift
        grad = differentiate_activation(z, grad.to(center.dtype), negative_slope, ACTIVATION)
    return grad, gap


@triton.jit
def _differentiate_mixture(
    scale: tl.tensor, inverse_std: tl.tensor, grad_sum: tl.tensor, product_sum: tl.tensor
) -> tl.tuple:
    """The gradients of a plane's center and of its mixed variance."""
    return -scale * grad_sum, -0.5 * scale * inverse_std * inverse_std * product_sum


@jit_for_any_size
def sum_chunks_kernel(
    grad_output_ptr: tl.tensor, input_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    activation_source_ptr: tl.tensor, grad_residual_ptr: tl.tensor,  # like the input, or None
    negative_slope: tl.float64,
    partials_ptr: tl.tensor,  # (2, N, chunks, C): Σ g, Σ g · (x − center)
    batch_size: tl.tensor, channel_count: tl.tensor, plane_size: tl.tensor,
    chunk_count: tl.tensor, chunk_size: tl.tensor,
    ACTIVATION: tl.constexpr, CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr, UNALIGNED: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    batch_size, channel_count = batch_size.to(INDEX), channel_count.to(INDEX)
    sample, chunk, channel, position_count, layout = locate_chunk(
        tl.program_id(0).to(INDEX), (batch_size, channel_count, plane_size.to(INDEX)), chunk_count, chunk_size,
        CHANNELS_LAST, False, VECTOR, UNALIGNED, BLOCK_C,
    )  # fmt: skip
    pointers = input_ptr, weight_ptr, bias_ptr, statistics_ptr
    affine, _ = mix_statistics(pointers, sample, channel, batch_size, channel_count, False, GROUPS)
    grads = tl.zeros((BLOCK_C, BLOCK_L), partials_ptr.dtype.element_ty)
    products = tl.zeros_like(grads)
    for start in range(0, position_count + (VECTOR - 1 if UNALIGNED else 0), BLOCK_L):
        offsets, mask, is_own = locate_tile(layout, start, CHANNELS_LAST, UNALIGNED, BLOCK_L)
        grad, gap = _load_terms(
            grad_output_ptr, input_ptr, activation_source_ptr, offsets, mask, affine, negative_slope, ACTIVATION
        )
        if grad_residual_ptr is not None:
            tl.store(grad_residual_ptr + offsets, grad, is_own)
        if UNALIGNED:
            grad, gap = tl.where(is_own, grad, 0.0), tl.where(is_own, gap, 0.0)
        grads += grad
        products += grad * gap
    store_pair(
        partials_ptr, (sample * chunk_count + chunk) * channel_count + channel,
        batch_size * chunk_count * channel_count, channel < channel_count,
        tl.sum(grads, 1, keep_dims=True), tl.sum(products, 1, keep_dims=True),
    )  # fmt: skip


@triton.jit
def _add_chunks(
    partials_ptr: tl.tensor, sample: tl.tensor, channel: tl.tensor, mask: tl.tensor, sizes: tl.tuple,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The two sums of whole planes."""
    batch_size, channel_count, chunk_count = sizes
    first, stride = sample * chunk_count * channel_count + channel, batch_size * chunk_count * channel_count
    if BLOCK_K == 1:
        grad_sum, product_sum = load_pair(partials_ptr, first, stride, mask)
    else:
        grad_sum = tl.zeros(mask.shape, partials_ptr.dtype.element_ty)
        product_sum = tl.zeros_like(grad_sum)
        for start in range(0, chunk_count, BLOCK_K):
            chunk = start + tl.arange(0, BLOCK_K)[None, :, None]
            grads, products = load_pair(
                partials_ptr, first + chunk * channel_count, stride, mask & (chunk < chunk_count)
            )
            grad_sum += tl.sum(grads, 1, keep_dims=True)
            product_sum += tl.sum(products, 1, keep_dims=True)
    return grad_sum, product_sum


@jit_for_any_size
def merge_sums_kernel(
    partials_ptr: tl.tensor,
    merged_ptr: tl.tensor,  # the partials of one chunk for each plane
    batch_size: tl.tensor, channel_count: tl.tensor, chunk_count: tl.tensor,
    BLOCK_K: tl.constexpr, PLANES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    batch_size, channel_count = batch_size.to(INDEX), channel_count.to(INDEX)
    plane = tl.program_id(0).to(INDEX) * PLANES + tl.arange(0, PLANES)[None, None, :]
    mask, sizes = plane < batch_size * channel_count, (batch_size, channel_count, chunk_count)
    grad_sum, product_sum = _add_chunks(
        partials_ptr, plane // channel_count, plane % channel_count, mask, sizes, BLOCK_K
    )
    store_pair(merged_ptr, plane, batch_size * channel_count, mask, grad_sum, product_sum)


@triton.jit
def _differentiate_planes(
    pointers: tl.tuple, activation_source_ptr: tl.tensor, sample: tl.tensor, channel: tl.tensor, mask: tl.tensor,
    sizes: tl.tuple, ACTIVATION: tl.constexpr, POINTS: tl.constexpr, GROUPS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For a block of planes: their two sums, the gradients of center and variance, and the terms of the mixture."""
    grad_output_ptr, partials_ptr, mixing_pointers, negative_slope = pointers
    batch_size, channel_count, _ = sizes
    affine, terms = mix_statistics(mixing_pointers, sample, channel, batch_size, channel_count, POINTS, GROUPS)
    if POINTS:
        input_ptr, _, _, _ = mixing_pointers
        offsets = sample * channel_count + channel
        grad_sum, gap = _load_terms(
            grad_output_ptr, input_ptr, activation_source_ptr, offsets, mask, affine, negative_slope, ACTIVATION
        )
        product_sum = grad_sum * gap
    else:
        grad_sum, product_sum = _add_chunks(partials_ptr, sample, channel, mask, sizes, BLOCK_K)
    _, scale, _ = affine
    inverse_std, _, _, _, _, _ = terms
    grad_center, grad_var = _differentiate_mixture(scale, inverse_std, grad_sum, product_sum)
    return grad_sum, product_sum, tl.where(mask, grad_center, 0.0), tl.where(mask, grad_var, 0.0), terms


@triton.jit
def _total_over_channels(
    pointers: tl.tuple, activation_source_ptr: tl.tensor, grad_residual_ptr: tl.tensor, totals_ptr: tl.tensor,
    weight_grads_ptr: tl.tensor, group_index: tl.tensor, sizes: tl.tuple,
    ACTIVATION: tl.constexpr, POINTS: tl.constexpr, GROUPS: tl.constexpr, BLOCK_K: tl.constexpr, POOLED: tl.constexpr,
) -> None:  # fmt: skip
    batch_size, channel_count, _ = sizes
    layer_ptr, plane_ptr, _ = locate_sections(totals_ptr, batch_size, channel_count, POINTS, GROUPS)
    kept = group_index + tl.zeros((1, 1, 1), tl.int32)
    zeros = tl.zeros((1, 1, POOLED), totals_ptr.dtype.element_ty)
    center, variance, mean_layer, mean_batch, var_layer, var_batch = zeros, zeros, zeros, zeros, zeros, zeros
    for start in range(0, channel_count // GROUPS, POOLED):
        pooled = start + tl.arange(0, POOLED)[None, None, :]
        sample, channel, mask = locate_group(kept, pooled, batch_size, channel_count, True, GROUPS)
        grad_sum, product_sum, grad_center, grad_var, terms = _differentiate_planes(
            pointers, activation_source_ptr, sample, channel, mask, sizes, ACTIVATION, POINTS, GROUPS, BLOCK_K
        )
        _inverse_std, _mean, layer_gap, batch_gap, layer_var_gap, batch_var_gap = terms
        if not POINTS:
            store_pair(
                plane_ptr, sample * channel_count + channel, batch_size * channel_count, mask, grad_sum, product_sum
            )
        elif grad_residual_ptr is not None:
            tl.store(grad_residual_ptr + sample * channel_count + channel, grad_sum, mask)
        center += grad_center
        variance += grad_var
        mean_layer += grad_center * layer_gap
        mean_batch += grad_center * batch_gap
        var_layer += grad_var * layer_var_gap
        var_batch += grad_var * batch_var_gap
    store_pair(layer_ptr, group_index, batch_size * GROUPS, True, tl.sum(center), tl.sum(variance))
    store_pair(weight_grads_ptr, 4 * group_index, 1, True, tl.sum(mean_layer), tl.sum(mean_batch))
    store_pair(weight_grads_ptr, 4 * group_index + 2, 1, True, tl.sum(var_layer), tl.sum(var_batch))


@triton.jit
def _total_over_samples(
    pointers: tl.tuple, activation_source_ptr: tl.tensor, totals_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor, grad_bias_ptr: tl.tensor, program: tl.tensor, sizes: tl.tuple,
    USES_BATCH: tl.constexpr, ACTIVATION: tl.constexpr, POINTS: tl.constexpr, GROUPS: tl.constexpr,
    KEPT: tl.constexpr, BLOCK_K: tl.constexpr, POOLED: tl.constexpr,
) -> None:  # fmt: skip
    batch_size, channel_count, _ = sizes
    kept = program * KEPT + tl.arange(0, KEPT)[:, None, None]
    zeros = tl.zeros((KEPT, 1, POOLED), totals_ptr.dtype.element_ty)
    center, variance, weight, bias = zeros, zeros, zeros, zeros
    for start in range(0, batch_size, POOLED):
        pooled = start + tl.arange(0, POOLED)[None, None, :]
        sample, channel, mask = locate_group(kept, pooled, batch_size, channel_count, False, GROUPS)
        grad_sum, product_sum, grad_center, grad_var, terms = _differentiate_planes(
            pointers, activation_source_ptr, sample, channel, mask, sizes, ACTIVATION, POINTS, GROUPS, BLOCK_K
        )
        inverse_std, _mean, _layer_gap, _batch_gap, _layer_var_gap, _batch_var_gap = terms
        if USES_BATCH:  # running statistics do not depend on the input
            center += grad_center
            variance += grad_var
        weight += tl.where(mask, inverse_std * product_sum, 0.0)
        bias += tl.where(mask, grad_sum, 0.0)
    is_channel = kept < channel_count
    center, variance = tl.sum(center, 2, keep_dims=True), tl.sum(variance, 2, keep_dims=True)
    store_pair(totals_ptr, kept, channel_count, is_channel, center, variance)
    tl.store(grad_weight_ptr + kept, tl.sum(weight, 2, keep_dims=True), is_channel)
    tl.store(grad_bias_ptr + kept, tl.sum(bias, 2, keep_dims=True), is_channel)


@jit_for_any_size
def total_gradients_kernel(
    grad_output_ptr: tl.tensor, input_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    statistics_ptr: tl.tensor, partials_ptr: tl.tensor,
    activation_source_ptr: tl.tensor, grad_residual_ptr: tl.tensor, negative_slope: tl.float64,  # used with POINTS
    totals_ptr: tl.tensor,  # laid out like the statistics
    weight_grads_ptr: tl.tensor,  # (N · GROUPS, 4): of the layer and batch weights of the mean, then of the variance
    grad_weight_ptr: tl.tensor, grad_bias_ptr: tl.tensor,
    batch_size: tl.tensor, channel_count: tl.tensor, chunk_count: tl.tensor,
    USES_BATCH: tl.constexpr, ACTIVATION: tl.constexpr, POINTS: tl.constexpr, GROUPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYER_POOLED: tl.constexpr, BATCH_KEPT: tl.constexpr, BATCH_POOLED: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(INDEX)
    pointers = grad_output_ptr, partials_ptr, (input_ptr, weight_ptr, bias_ptr, statistics_ptr), negative_slope
    sizes, group_total = (batch_size.to(INDEX), channel_count.to(INDEX), chunk_count), batch_size.to(INDEX) * GROUPS
    if program < group_total:
        _total_over_channels(
            pointers, activation_source_ptr, grad_residual_ptr, totals_ptr, weight_grads_ptr, program, sizes,
            ACTIVATION, POINTS, GROUPS, BLOCK_K, LAYER_POOLED,
        )  # fmt: skip
    else:
        _total_over_samples(
            pointers, activation_source_ptr, totals_ptr, grad_weight_ptr, grad_bias_ptr, program - group_total, sizes,
            USES_BATCH, ACTIVATION, POINTS, GROUPS, BATCH_KEPT, BLOCK_K, BATCH_POOLED,
        )  # fmt: skip


@triton.jit
def _store_logit_gradients(
    grad_logits_ptr: tl.tensor, weights_ptr: tl.tensor, weight_grads_ptr: tl.tensor, row_count: tl.tensor,
    MIXTURE: tl.constexpr,
) -> None:  # fmt: skip
    """Softmax's backward. The gradients of the weights are relative to that of the instance weight."""
    component = tl.arange(0, 4)
    is_pooled = (component == 1) | (component == 2)
    totals = tl.zeros((256, 4), weights_ptr.dtype.element_ty)
    for start in range(0, row_count, 256):
        row = start + tl.arange(0, 256)[:, None]
        mask = (row < row_count) & is_pooled[None, :]
        totals += tl.load(weight_grads_ptr + 4 * row + component[None, :] - 1, mask, 0.0)
    grads, weights = tl.sum(totals, 0), tl.load(weights_ptr + component, component < 3, 0.0)
    logit, is_present = locate_logits(MIXTURE)
    tl.store(grad_logits_ptr + logit, weights * (grads - tl.sum(weights * grads, 0)), is_present)


@triton.jit
def _compute_coefficients(
    pointers: tl.tuple, totals_ptr: tl.tensor, sample: tl.tensor, channel: tl.tensor, sizes: tl.tuple,
    POINTS: tl.constexpr, GROUPS: tl.constexpr, CORRECTION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each plane's center, scale and shift; the factor of g; and the slope and offset of the input's gradient."""
    batch_size, channel_count, plane_size = sizes
    _, _, _, statistics_ptr = pointers
    affine, terms = mix_statistics(pointers, sample, channel, batch_size, channel_count, POINTS, GROUPS)
    center, scale, shift = affine
    inverse_std, mean, layer_gap, batch_gap, _, _ = terms
    _, _, constants_ptr = locate_sections(statistics_ptr, batch_size, channel_count, POINTS, GROUPS)
    mean_weights_ptr, var_weights_ptr = constants_ptr + MEAN_WEIGHTS, constants_ptr + VAR_WEIGHTS
    layer_pooling_ptr, batch_pooling_ptr = constants_ptr + LAYER_POOLING, constants_ptr + BATCH_POOLING
    layer_ptr, plane_ptr, _ = locate_sections(totals_ptr, batch_size, channel_count, POINTS, GROUPS)
    layer_center, layer_var = load_layer_pair(layer_ptr, sample, channel, batch_size, channel_count, GROUPS)
    batch_center, batch_var = load_pair(totals_ptr, channel, channel_count, channel < channel_count)
    layer_var *= tl.load(var_weights_ptr + 1)
    batch_var *= tl.load(var_weights_ptr + 2)
    grad_mean = (
        tl.load(mean_weights_ptr + 1) * tl.load(layer_pooling_ptr) * layer_center
        + tl.load(mean_weights_ptr + 2) * tl.load(batch_pooling_ptr) * batch_center
        - 2 * tl.load(layer_pooling_ptr + 2) * layer_var * layer_gap
        - 2 * tl.load(batch_pooling_ptr + 2) * batch_var * batch_gap
    )
    if POINTS:
        factor, slope, offset = (1 - tl.load(mean_weights_ptr)) * scale, tl.zeros_like(scale), grad_mean
    else:
        mask = (sample < batch_size) & (channel < channel_count)
        grad_sum, product_sum = load_pair(plane_ptr, sample * channel_count + channel, batch_size * channel_count, mask)
        grad_center, grad_mixed_var = _differentiate_mixture(scale, inverse_std, grad_sum, product_sum)
        grad_mean += tl.load(mean_weights_ptr) * grad_center
        grad_var = tl.load(var_weights_ptr) * grad_mixed_var
        grad_var += tl.load(layer_pooling_ptr + 1) * layer_var + tl.load(batch_pooling_ptr + 1) * batch_var
        factor, slope = scale, 2 * grad_var / (plane_size - CORRECTION).to(scale.dtype)
        offset = grad_mean / plane_size.to(scale.dtype) + slope * (center - mean)
    return center, scale, shift, factor, slope, offset


@jit_for_any_size
def input_gradient_kernel(
    grad_output_ptr: tl.tensor, input_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    statistics_ptr: tl.tensor, totals_ptr: tl.tensor, weight_grads_ptr: tl.tensor,
    grad_input_ptr: tl.tensor, grad_mean_weight_ptr: tl.tensor, grad_var_weight_ptr: tl.tensor,
    negative_slope: tl.float64, batch_size: tl.tensor, channel_count: tl.tensor, plane_size: tl.tensor,
    chunk_count: tl.tensor, chunk_size: tl.tensor,
    MIXTURE: tl.constexpr, ACTIVATION: tl.constexpr, CHANNELS_LAST: tl.constexpr, POINTS: tl.constexpr,
    VECTOR: tl.constexpr, UNALIGNED: tl.constexpr, FLAT: tl.constexpr, GROUPS: tl.constexpr, CORRECTION: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Tiled as `normalize_kernel` is, after one program for the logits' gradients, which saves a launch."""
    batch_size, channel_count, plane_size = batch_size.to(INDEX), channel_count.to(INDEX), plane_size.to(INDEX)
    sizes = batch_size, channel_count, plane_size
    pointers = input_ptr, weight_ptr, bias_ptr, statistics_ptr
    # In reverse, to start with what the summing pass left in the L2 cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    if tl.program_id(0) == 0:
        _layer_ptr, _plane_ptr, constants_ptr = locate_sections(
            statistics_ptr, batch_size, channel_count, POINTS, GROUPS
        )
        _store_logit_gradients(
            grad_mean_weight_ptr, constants_ptr + MEAN_WEIGHTS, weight_grads_ptr, batch_size * GROUPS, MIXTURE
        )
        _store_logit_gradients(
            grad_var_weight_ptr, constants_ptr + VAR_WEIGHTS, weight_grads_ptr + 2, batch_size * GROUPS, MIXTURE
        )
    elif FLAT:
        sample, channel, vector_index, mask, layout = locate_flat_tile(program, sizes, VECTOR, BLOCK_L, BLOCK_C)
        offsets = get_vector_offsets(vector_index, VECTOR)
        x, grad = (
            tl.load(input_ptr + offsets, mask[:, None], 0.0),
            tl.load(grad_output_ptr + offsets, mask[:, None], 0.0),
        )
        coefficients = _compute_coefficients(pointers, totals_ptr, sample, channel, sizes, False, GROUPS, CORRECTION)
        center, scale, shift, factor, slope, offset = [expand_coefficient(c, layout, UNALIGNED) for c in coefficients]
        grad, gap = _compute_terms(grad, x, (center, scale, shift), negative_slope, ACTIVATION)
        tl.store(grad_input_ptr + offsets, factor * grad + (slope * gap + offset), mask[:, None])
    else:
        sample, _chunk, channel, position_count, layout = locate_chunk(
            program, sizes, chunk_count, chunk_size, CHANNELS_LAST, POINTS, VECTOR, False, BLOCK_C
        )
        if POINTS:  # one tile
            sample += tl.arange(0, BLOCK_L)[None, :]
        _origin, _is_channel, aligned_channel_count, _lead, _count, _end = layout
        center, scale, shift, factor, slope, offset = _compute_coefficients(
            pointers, totals_ptr, sample, channel, (batch_size, aligned_channel_count, plane_size),
            POINTS, GROUPS, CORRECTION,
        )  # fmt: skip
        for start in range(0, position_count, BLOCK_L):
            offsets, mask, _is_own = locate_tile(layout, start, CHANNELS_LAST, False, BLOCK_L)
            grad, gap = _load_terms(
                grad_output_ptr, input_ptr, None, offsets, mask, (center, scale, shift), negative_slope, ACTIVATION
            )
            tl.store(grad_input_ptr + offsets, factor * grad + (slope * gap + offset), mask)
