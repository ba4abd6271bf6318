"""Cross-entropy of each pixel and its gradient.

Logits are dense: planar, (images, classes, pixels), or interleaved, (pixels, classes). In the planar kernels VECTOR
divides the pixel count, so rounding that down to a multiple only proves the alignment to the compiler. The interleaved
kernels read whole aligned vectors of the flat tensor, wherever a pixel starts.
"""

import math

import triton
import triton.language as tl

from ..common import (
    convert_number,
    get_vector_offsets,
    jit_for_any_size,
    load_vectors,
)

PLANAR_CLASSES = tl.constexpr(4)  # in a tile
NEGATIVE_INFINITY = tl.constexpr(-math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """tl.exp spends three more instructions on subnormal results, which vanish beside the peak's 1."""
    return tl.exp2(x * LOG2_E) if x.dtype == tl.float32 else tl.exp(x)


@triton.jit
def _create_accumulators(SIZE: tl.constexpr, REAL: tl.constexpr) -> tl.tuple:
    """The peaks start finite, because -inf minus -inf is NaN."""
    LOWEST: tl.constexpr = -1.7976931348623157e308 if REAL.primitive_bitwidth == 64 else -3.4028234663852886e38
    return tl.full((SIZE,), LOWEST, REAL), tl.zeros((SIZE,), REAL)


@triton.jit
def _accumulate(peaks: tl.tensor, sums: tl.tensor, logits: tl.tensor) -> tl.tuple:
    """Adds axis 1 of `logits`, which lies within a thread. A NaN reaches the sum."""
    new_peaks = tl.maximum(peaks, tl.max(logits, 1))
    return new_peaks, sums * _exp(peaks - new_peaks) + tl.sum(_exp(logits - new_peaks[:, None]), 1)


@triton.jit
def _load_smoothing(
    label_smoothing: tl.tensor, weight_sum_ptr: tl.tensor, CLASSES: tl.constexpr, REAL: tl.constexpr
) -> tl.tuple:
    """The factor of the label's loss, that of every class's, and the second times the sum of the weights."""
    total = convert_number(label_smoothing, REAL)
    label_factor, class_factor = (
        convert_number(1 - label_smoothing, REAL),
        convert_number(label_smoothing / CLASSES, REAL),
    )
    if weight_sum_ptr is not None:
        total = class_factor * tl.load(weight_sum_ptr)
    return label_factor, class_factor, total


@triton.jit
def _load_class_factors(smoothing: tl.tuple, weight_ptr: tl.tensor, c: tl.tensor, is_class: tl.tensor) -> tl.tensor:
    _, factors, _ = smoothing
    if weight_ptr is not None:
        factors *= tl.load(weight_ptr + c, is_class, 0)
    return factors


@triton.jit
def _load_labels(
    logits_ptr: tl.tensor, labels_ptr: tl.tensor, class_stride: tl.tensor, mask: tl.tensor, CLASSES: tl.constexpr
) -> tl.tuple:
    """Each pixel's label, whether that is a class, and its logit. The pointers are the pixels'."""
    label = tl.load(labels_ptr, mask, 0)
    is_class = (label >= 0) & (label < CLASSES)
    return label, is_class, tl.load(logits_ptr + label.to(class_stride.dtype) * class_stride, mask & is_class, 0)


@triton.jit
def _store_losses(
    pointers: tl.tuple, index: tl.tensor, mask: tl.tensor, labels: tl.tuple, peaks: tl.tensor, sums: tl.tensor,
    ignore_index: tl.tensor, smoothing: tl.tuple, gaps: tl.tensor, SMOOTHS: tl.constexpr,
) -> None:  # fmt: skip
    """`gaps` are each pixel's sum of its classes' factors times (peak - logit)."""
    weight_ptr, losses_ptr, peaks_ptr, sums_ptr = pointers
    label, is_class, logit = labels
    # A bad label gives NaN, and so do logits that are all -inf, as in torch.
    sums = tl.where(is_class & (sums != 0), sums, float("nan"))
    losses = (peaks - logit.to(peaks.dtype)) + tl.log(sums)
    if weight_ptr is not None:
        losses *= tl.load(weight_ptr + label, is_class, 1)
    if SMOOTHS:
        label_factor, _, total = smoothing
        losses = label_factor * losses + total * tl.log(sums) + gaps
    tl.store(losses_ptr + index, tl.where(label == ignore_index, 0.0, losses), mask)
    tl.store(peaks_ptr + index, peaks, mask)
    tl.store(sums_ptr + index, tl.where(label == ignore_index, 0.0, sums), mask)


@triton.jit
def _locate_planar_tile(
    pixel_count: tl.tensor, CLASSES: tl.constexpr, VECTOR: tl.constexpr, PIXELS: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    """The program's pixels: their indices, the offsets of their first logits, their mask, and the classes' stride."""
    program, pixel_count = tl.program_id(0).to(INDEX), pixel_count.to(INDEX) // VECTOR * VECTOR
    tile_count = tl.cdiv(pixel_count, PIXELS)
    image, pixel = program // tile_count, program % tile_count * PIXELS + tl.arange(0, PIXELS)
    return image * pixel_count + pixel, image * CLASSES * pixel_count + pixel, pixel < pixel_count, pixel_count


@triton.jit
def _load_planar_classes(
    pixels_ptr: tl.tensor, mask: tl.tensor, first: tl.tensor, class_stride: tl.tensor, CLASSES: tl.constexpr
) -> tl.tuple:
    c = (first + tl.arange(0, PLANAR_CLASSES))[None, :]
    return c, tl.load(pixels_ptr[:, None] + c * class_stride, mask[:, None] & (c < CLASSES), NEGATIVE_INFINITY)


@jit_for_any_size
def planar_losses_kernel(
    logits_ptr: tl.tensor, labels_ptr: tl.tensor, weight_ptr: tl.tensor,
    losses_ptr: tl.tensor, peaks_ptr: tl.tensor, sums_ptr: tl.tensor,  # one value for each pixel
    ignore_index: tl.tensor, pixel_count: tl.tensor,
    weight_sum_ptr: tl.tensor, label_smoothing: tl.float64, SMOOTHS: tl.constexpr,
    CLASSES: tl.constexpr, VECTOR: tl.constexpr, PIXELS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    REAL: tl.constexpr = losses_ptr.dtype.element_ty
    index, offset, mask, class_stride = _locate_planar_tile(pixel_count, CLASSES, VECTOR, PIXELS, INDEX)
    labels = _load_labels(logits_ptr + offset, labels_ptr + index, class_stride, mask, CLASSES)
    peaks, sums = _create_accumulators(PIXELS, REAL)
    for first in range(0, CLASSES, PLANAR_CLASSES):
        _c, logits = _load_planar_classes(logits_ptr + offset, mask, first, class_stride, CLASSES)
        peaks, sums = _accumulate(peaks, sums, logits.to(REAL))
    smoothing, gaps = _load_smoothing(label_smoothing, weight_sum_ptr, CLASSES, REAL), tl.zeros((PIXELS,), REAL)
    if SMOOTHS:  # a second read, from cache, because only the peak is a pivot that neither cancels nor is infinite
        for first in range(0, CLASSES, PLANAR_CLASSES):
            c, logits = _load_planar_classes(logits_ptr + offset, mask, first, class_stride, CLASSES)
            terms = _load_class_factors(smoothing, weight_ptr, c, c < CLASSES) * (peaks[:, None] - logits.to(REAL))
            gaps += tl.sum(tl.where(c < CLASSES, terms, 0.0), 1)
    pointers = weight_ptr, losses_ptr, peaks_ptr, sums_ptr
    _store_losses(pointers, index, mask, labels, peaks, sums, ignore_index, smoothing, gaps, SMOOTHS)


@triton.jit
def _load_interleaved_classes(
    logits_ptr: tl.tensor, pixel: tl.tensor, vector: tl.tensor, pixel_count: tl.tensor, may_reach_tail: tl.tensor,
    CLASSES: tl.constexpr, VECTOR: tl.constexpr, HAS_TAIL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Of the `vector`-th vector that overlaps each pixel: the class indices, which are the pixel's, and the logits."""
    first_vector = pixel * CLASSES // VECTOR
    first_class = vector * VECTOR - (pixel * CLASSES - first_vector * VECTOR).to(tl.int32)
    mask = (pixel < pixel_count) & (first_class < CLASSES)
    logits = load_vectors(
        logits_ptr, first_vector + vector, mask, pixel_count * CLASSES, may_reach_tail, VECTOR, HAS_TAIL
    )
    c = first_class[:, None] + tl.arange(0, VECTOR)[None, :]
    return c, c.to(tl.uint32) < CLASSES, logits


@jit_for_any_size
def interleaved_losses_kernel(
    logits_ptr: tl.tensor, labels_ptr: tl.tensor, weight_ptr: tl.tensor,
    losses_ptr: tl.tensor, peaks_ptr: tl.tensor, sums_ptr: tl.tensor,
    ignore_index: tl.tensor, pixel_count: tl.tensor,
    weight_sum_ptr: tl.tensor, label_smoothing: tl.float64, SMOOTHS: tl.constexpr,
    CLASSES: tl.constexpr, VECTOR: tl.constexpr, HAS_TAIL: tl.constexpr,
    PIXELS: tl.constexpr, LANES: tl.constexpr, STEPS: tl.constexpr, UNROLL: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """LANES threads share a pixel, and each reads STEPS of the vectors that overlap it."""
    REAL: tl.constexpr = losses_ptr.dtype.element_ty
    first_pixel, pixel_count = tl.program_id(0).to(INDEX) * PIXELS, pixel_count.to(INDEX)
    index = first_pixel + tl.arange(0, PIXELS)
    one = tl.full((), 1, INDEX)
    labels = _load_labels(logits_ptr + index * CLASSES, labels_ptr + index, one, index < pixel_count, CLASSES)

    thread = tl.arange(0, PIXELS * LANES)
    pixel = first_pixel + thread // LANES
    may_reach_tail = (first_pixel + PIXELS) * CLASSES + VECTOR > pixel_count * CLASSES
    peaks, sums = _create_accumulators(PIXELS * LANES, REAL)
    for step in tl.range(0, STEPS, loop_unroll_factor=UNROLL):
        _c, is_own, logits = _load_interleaved_classes(
            logits_ptr, pixel, step * LANES + thread % LANES, pixel_count, may_reach_tail, CLASSES, VECTOR, HAS_TAIL
        )
        peaks, sums = _accumulate(peaks, sums, tl.where(is_own, logits.to(REAL), NEGATIVE_INFINITY))
    if LANES > 1:
        lane_peaks = tl.reshape(peaks, (PIXELS, LANES))
        peaks = tl.max(lane_peaks, 1)
        sums = tl.sum(tl.reshape(sums, (PIXELS, LANES)) * _exp(lane_peaks - peaks[:, None]), 1)
    smoothing, gaps = _load_smoothing(label_smoothing, weight_sum_ptr, CLASSES, REAL), tl.zeros((PIXELS,), REAL)
    if SMOOTHS:
        pivots = tl.reshape(tl.broadcast_to(peaks[:, None], (PIXELS, LANES)), (PIXELS * LANES,))
        lane_gaps = tl.zeros((PIXELS * LANES,), REAL)
        for step in range(STEPS):
            c, is_own, logits = _load_interleaved_classes(
                logits_ptr, pixel, step * LANES + thread % LANES, pixel_count, may_reach_tail, CLASSES, VECTOR, HAS_TAIL
            )
            terms = _load_class_factors(smoothing, weight_ptr, c, is_own) * (pivots[:, None] - logits.to(REAL))
            lane_gaps += tl.sum(tl.where(is_own, terms, 0.0), 1)
        gaps = tl.sum(tl.reshape(lane_gaps, (PIXELS, LANES)), 1)
    pointers = weight_ptr, losses_ptr, peaks_ptr, sums_ptr
    _store_losses(pointers, index, index < pixel_count, labels, peaks, sums, ignore_index, smoothing, gaps, SMOOTHS)


@triton.jit
def _load_loss_gradient(grad_output_ptr: tl.tensor, kept_count_ptr: tl.tensor) -> tl.tensor:
    return tl.load(grad_output_ptr) / tl.maximum(tl.load(kept_count_ptr), 1)


@triton.jit
def _load_pixels(
    pointers: tl.tuple, index: tl.tensor, mask: tl.tensor, smoothing: tl.tuple, CLASSES: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Whether each pixel is kept, its label, its peak, and the factors of its one-hot label and of its exponentials."""
    labels_ptr, weight_ptr, peaks_ptr, sums_ptr, grad_output_ptr, kept_ptr, kept_count_ptr = pointers
    is_kept = tl.load(kept_ptr + index, mask, 0) != 0
    label = tl.load(labels_ptr + index, mask, 0)
    grad_loss = _load_loss_gradient(grad_output_ptr, kept_count_ptr)
    scale = tl.zeros(index.shape, sums_ptr.dtype.element_ty) + grad_loss
    if weight_ptr is not None:
        scale *= tl.load(weight_ptr + label, (label >= 0) & (label < CLASSES), 1)
    softmax_scale = scale
    if SMOOTHS:
        label_factor, _, total = smoothing
        scale *= label_factor
        softmax_scale = scale + grad_loss * total
    sums = tl.where(is_kept, tl.load(sums_ptr + index, mask, 1), 1.0)
    return is_kept, label.to(tl.int32), tl.load(peaks_ptr + index, mask, 0), scale, softmax_scale / sums


@triton.jit
def _compute_gradient(
    logits: tl.tensor, c: tl.tensor, pixels: tl.tuple, class_terms: tl.tensor, SMOOTHS: tl.constexpr
) -> tl.tensor:
    is_kept, label, peak, scale, factor = pixels
    gradient = _exp(logits.to(peak.dtype) - peak) * factor
    if SMOOTHS:
        gradient -= class_terms
    return tl.where(is_kept, tl.where(label == c, gradient - scale, gradient), 0.0)


@jit_for_any_size
def planar_gradients_kernel(
    logits_ptr: tl.tensor, labels_ptr: tl.tensor, weight_ptr: tl.tensor, peaks_ptr: tl.tensor, sums_ptr: tl.tensor,
    grad_output_ptr: tl.tensor, kept_ptr: tl.tensor, kept_count_ptr: tl.tensor, grad_logits_ptr: tl.tensor,
    weight_sum_ptr: tl.tensor, label_smoothing: tl.float64, SMOOTHS: tl.constexpr,
    pixel_count: tl.tensor, CLASSES: tl.constexpr, VECTOR: tl.constexpr, PIXELS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Reads only the vectors that hold a kept pixel."""
    index, offset, mask, class_stride = _locate_planar_tile(pixel_count, CLASSES, VECTOR, PIXELS, INDEX)
    pointers = labels_ptr, weight_ptr, peaks_ptr, sums_ptr, grad_output_ptr, kept_ptr, kept_count_ptr
    smoothing = _load_smoothing(label_smoothing, weight_sum_ptr, CLASSES, sums_ptr.dtype.element_ty)
    grad_loss = _load_loss_gradient(grad_output_ptr, kept_count_ptr)
    pixels = _load_pixels(pointers, index, mask, smoothing, CLASSES, SMOOTHS)
    is_kept, _, _, _, _ = pixels
    has_kept = tl.max(tl.reshape(is_kept.to(tl.int32), (PIXELS // VECTOR, VECTOR)), 1, keep_dims=True)
    has_kept = tl.reshape(tl.broadcast_to(has_kept, (PIXELS // VECTOR, VECTOR)), (PIXELS,))
    # True by the broadcast above. The compiler loses that in the reshape.
    is_needed = tl.max_constancy(has_kept != 0, VECTOR)
    pixels = [values[:, None] for values in pixels]
    for first in range(0, CLASSES, PLANAR_CLASSES):
        c = (first + tl.arange(0, PLANAR_CLASSES))[None, :]
        offsets = offset[:, None] + c * class_stride
        logits = tl.load(logits_ptr + offsets, is_needed[:, None] & (c < CLASSES), 0)
        class_terms = grad_loss * _load_class_factors(smoothing, weight_ptr, c, c < CLASSES)
        gradient = _compute_gradient(logits, c, pixels, class_terms, SMOOTHS)
        tl.store(grad_logits_ptr + offsets, gradient, mask[:, None] & (c < CLASSES))


@jit_for_any_size
def interleaved_gradients_kernel(
    logits_ptr: tl.tensor, labels_ptr: tl.tensor, weight_ptr: tl.tensor, peaks_ptr: tl.tensor, sums_ptr: tl.tensor,
    grad_output_ptr: tl.tensor, kept_ptr: tl.tensor, kept_count_ptr: tl.tensor, grad_logits_ptr: tl.tensor,
    weight_sum_ptr: tl.tensor, label_smoothing: tl.float64, SMOOTHS: tl.constexpr,
    pixel_count: tl.tensor,
    CLASSES: tl.constexpr, VECTOR: tl.constexpr, HAS_TAIL: tl.constexpr,
    VECTOR_COUNT: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """VECTOR_COUNT consecutive vectors. VECTOR is at most CLASSES, so each overlaps at most two pixels."""
    pointers = labels_ptr, weight_ptr, peaks_ptr, sums_ptr, grad_output_ptr, kept_ptr, kept_count_ptr
    size = pixel_count.to(INDEX) * CLASSES
    vector = tl.program_id(0).to(INDEX) * VECTOR_COUNT + tl.arange(0, VECTOR_COUNT)
    pixel = vector * VECTOR // CLASSES
    first_class = (vector * VECTOR - pixel * CLASSES).to(tl.int32)
    c = first_class[:, None] + tl.arange(0, VECTOR)[None, :]
    smoothing = _load_smoothing(label_smoothing, weight_sum_ptr, CLASSES, sums_ptr.dtype.element_ty)
    first = _load_pixels(pointers, pixel, pixel < pixel_count, smoothing, CLASSES, SMOOTHS)
    is_needed, _, _, _, _ = first
    pixels = [values[:, None] for values in first]
    if CLASSES % VECTOR != 0:
        second = _load_pixels(
            pointers,
            pixel + 1,
            (first_class + VECTOR > CLASSES) & (pixel + 1 < pixel_count),
            smoothing,
            CLASSES,
            SMOOTHS,
        )
        is_kept, label, peak, scale, factor = second
        is_needed |= is_kept
        second = is_kept, label + CLASSES, peak, scale, factor
        pixels = [tl.where(c < CLASSES, pixels[index], second[index][:, None]) for index in (0, 1, 2, 3, 4)]
    is_last = tl.program_id(0) == tl.num_programs(0) - 1
    logits = load_vectors(logits_ptr, vector, is_needed, size, is_last, VECTOR, HAS_TAIL)
    class_factors = _load_class_factors(smoothing, weight_ptr, tl.where(c < CLASSES, c, c - CLASSES), c >= 0)
    gradient = _compute_gradient(
        logits, c, pixels, _load_loss_gradient(grad_output_ptr, kept_count_ptr) * class_factors, SMOOTHS
    )
    offsets = get_vector_offsets(vector, VECTOR)
    tl.store(grad_logits_ptr + offsets, gradient, (vector < size // VECTOR)[:, None])
    if HAS_TAIL and is_last:
        tl.store(grad_logits_ptr + offsets, gradient, (vector == size // VECTOR)[:, None] & (offsets < size))
