"""Finds the k hardest candidates within one program, by narrowing an interval of keys.

Scores become unsigned keys, the hardest lowest. The contenders are the candidates whose key is in the interval. A pass
counts them in 256 bins, and the bin of the k-th key becomes the next interval.

`candidates` are the pointers to the losses, the scores, the validity and the kept mask. The validity's is in a tuple,
which is empty if all are valid. Where `indices_ptr` is not None, it lists the positions to visit.
"""

import triton
import triton.language as tl

BIN_COUNT = tl.constexpr(256)


@triton.jit
def convert_to_keys(scores: tl.tensor) -> tl.tensor:
    """NaN of either sign has key 0, and the two zeros tie."""
    BITS: tl.constexpr = scores.dtype.primitive_bitwidth
    bits = tl.where(scores == 0, 0, scores.to(tl.int32 if BITS == 32 else tl.int64, bitcast=True))
    keys = tl.where(scores != scores, 0, tl.where(bits < 0, bits, bits ^ (2 ** (BITS - 1) - 1)))
    return keys.to(tl.uint32 if BITS == 32 else tl.uint64, bitcast=True)


@triton.jit
def get_key_range(scores_ptr: tl.tensor) -> tl.tuple:
    BITS: tl.constexpr = scores_ptr.dtype.element_ty.primitive_bitwidth
    KEY: tl.constexpr = tl.uint32 if BITS == 32 else tl.uint64
    return tl.zeros((), KEY), tl.full((), 2**BITS - 1, KEY)


@triton.jit
def load_validity(candidates: tl.tuple, positions: tl.tensor, mask: tl.tensor) -> tl.tensor:
    _, _, validity_ptrs, _ = candidates
    if len(validity_ptrs) == 1:
        (validity_ptr,) = validity_ptrs
        mask = tl.load(validity_ptr + positions, mask, 0) != 0
    return mask


@triton.jit
def load_tile(
    candidates: tl.tuple, indices_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The positions, their mask, the keys, and which of them are valid."""
    _, scores_ptr, _, _ = candidates
    positions = first + tl.arange(0, TILE)
    mask = positions < end
    if indices_ptr is not None:
        positions = tl.load(indices_ptr + positions, mask, 0)
    keys = convert_to_keys(tl.load(scores_ptr + positions, mask, 0))
    return positions, mask, keys, load_validity(candidates, positions, mask)


@triton.jit
def create_bins(low: tl.tensor, high: tl.tensor, pivot: tl.tensor) -> tl.tuple:
    """Bins of 2**shift keys over [low, high]. The pivot splits its bin in three, so that its ties are alone in one."""
    BITS: tl.constexpr = low.dtype.primitive_bitwidth
    shift = tl.zeros((), low.dtype)
    for step in tl.static_range(1, 6 if BITS == 32 else 7):
        shift += tl.where((high - low) >> (shift + ((BITS >> step) - 1)) > BIN_COUNT - 3, BITS >> step, 0).to(low.dtype)
    return low, high, pivot, shift


@triton.jit
def count_bins(keys: tl.tensor, mask: tl.tensor, bins: tl.tuple) -> tl.tensor:
    low, _, pivot, shift = bins
    digits = ((keys - low) >> shift).to(tl.int32) + (keys >= pivot).to(tl.int32) + (keys > pivot).to(tl.int32)
    return tl.histogram(digits & (BIN_COUNT - 1), BIN_COUNT, mask=mask)


@triton.jit
def count_contenders(
    candidates: tl.tuple, indices_ptr: tl.tensor, begin: tl.tensor, end: tl.tensor, bins: tl.tuple, TILE: tl.constexpr
) -> tl.tensor:
    low, high, _, _ = bins
    histogram = tl.zeros((BIN_COUNT,), tl.int32)
    for first in range(begin, end, TILE):
        _positions, _mask, keys, is_valid = load_tile(candidates, indices_ptr, first, end, TILE)
        histogram += count_bins(keys, is_valid & (keys - low <= high - low), bins)
    return histogram


@triton.jit
def select_bin(histogram: tl.tensor, bins: tl.tuple, remaining: tl.tensor) -> tl.tuple:
    """The bin of the `remaining`-th contender: its index, its interval, how many of it to keep, and its count."""
    low, high, pivot, shift = bins
    ends = tl.cumsum(histogram, 0)
    digit = tl.sum((ends < remaining).to(tl.int32))
    is_selected = tl.arange(0, BIN_COUNT) == digit
    remaining -= tl.sum(tl.where(is_selected, ends - histogram, 0)).to(remaining.dtype)
    count = tl.sum(tl.where(is_selected, histogram, 0)).to(remaining.dtype)

    pivot_digit = ((pivot - low) >> shift).to(tl.int32) + 1
    start = low + (tl.where(digit > pivot_digit, digit - 2, digit).to(low.dtype) << shift)
    stop = start + tl.minimum(high - start, (tl.full((), 1, low.dtype) << shift) - 1)
    low = tl.where(digit < pivot_digit, start, tl.where(digit > pivot_digit, tl.maximum(start, pivot + 1), pivot))
    high = tl.where(digit < pivot_digit, tl.minimum(stop, pivot - 1), tl.where(digit > pivot_digit, stop, pivot))
    return digit, low, high, remaining, count


@triton.jit
def narrow_interval(
    candidates: tl.tuple, indices_ptr: tl.tensor, begin: tl.tensor, end: tl.tensor, interval: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Narrows (low, high, remaining, count) until index order decides: all contenders tie, or all are kept."""
    low, high, remaining, count = interval
    while (low != high) & (remaining != count):
        bins = create_bins(low, high, low)
        histogram = count_contenders(candidates, indices_ptr, begin, end, bins, TILE)
        _digit, low, high, remaining, count = select_bin(histogram, bins, remaining)
    return low, high, remaining


@triton.jit
def mark_kept(
    candidates: tl.tuple, indices_ptr: tl.tensor, begin: tl.tensor, end: tl.tensor, interval: tl.tuple,
    rank: tl.tensor, contenders_ptr: tl.tensor, lists_contenders: tl.tensor, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keeps the keys below the interval, and its contenders of rank below `remaining`. Returns their summed loss.

    `rank` is that of the first contender here. With `lists_contenders`, each stores its position at its rank.
    """
    losses_ptr, _, _, kept_ptr = candidates
    low, high, remaining = interval
    total = tl.zeros((), tl.float64)
    for first in range(begin, end, TILE):
        positions, mask, keys, is_valid = load_tile(candidates, indices_ptr, first, end, TILE)
        losses = tl.load(losses_ptr + positions, mask, 0)
        is_contender = (is_valid & (keys - low <= high - low)).to(tl.int32)
        ranks = rank + (tl.cumsum(is_contender, 0) - 1)
        kept = (is_valid & (keys < low)) | ((is_contender != 0) & (ranks < remaining))
        tl.store(kept_ptr + positions, kept, mask)
        if contenders_ptr is not None:
            tl.store(contenders_ptr + ranks, positions, (is_contender != 0) & lists_contenders)
        rank += tl.sum(is_contender)
        total += tl.sum(tl.where(kept, losses, 0.0)).to(tl.float64)
    return total
