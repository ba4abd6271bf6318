"""Exact top-k, with k computed on the device. ranking.py has the method.

A small group takes one program. A large one takes three launches. Two count bins in parallel: programs store their own
histograms, and each program of the next launch adds them up. The third marks the candidates outside the interval and
lists those in it, which are few, and its last program to finish decides among them.
"""

import torch
import triton
import triton.language as tl

from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise.ohem.constants import SelectionProblem

from ..common import add_kernel, convert_number, get_index_type, jit_for_any_size, limit_registers
from .ranking import (
    BIN_COUNT,
    convert_to_keys,
    count_bins,
    count_contenders,
    create_bins,
    get_key_range,
    load_tile,
    load_validity,
    mark_kept,
    narrow_interval,
    select_bin,
)

SMALL_TILE, LARGE_TILE = 1024, 4096
MAX_SMALL_GROUP_SIZE = 2 * LARGE_TILE
SAMPLE_COUNT = tl.constexpr(256)
# Every program reads the histograms of its whole group, so more programs would cost more than they save.
MAX_PROGRAMS = tl.constexpr(128)
TARGET_PROGRAM_COUNT = 256
HISTOGRAMS_AT_ONCE = tl.constexpr(64)
# A group's state, in int64: the bins of each counting launch (low, high, pivot), and what the launches after it need.
COARSE_BINS, FINE_BINS, KEPT_COUNT, REMAINING, STATE_SIZE = map(tl.constexpr, (0, 3, 6, 7, 8))


@triton.jit
def _offset_candidates(
    losses_ptr: tl.tensor, scores_ptr: tl.tensor, validity_ptr: tl.tensor, kept_ptr: tl.tensor, offset: tl.tensor
) -> tl.tuple:
    validity_ptrs = () if validity_ptr is None else (validity_ptr + offset,)
    return losses_ptr + offset, scores_ptr + offset, validity_ptrs, kept_ptr + offset


@triton.jit
def _is_forced(candidates: tl.tuple, tile: tl.tuple, threshold: tl.tensor) -> tl.tensor:
    """1 for a loss above the threshold, or a NaN score."""
    losses_ptr, _, _, _ = candidates
    positions, mask, keys, is_valid = tile
    losses = tl.load(losses_ptr + positions, mask, 0)
    return (is_valid & ((losses > convert_number(threshold, losses.dtype)) | (keys == 0))).to(tl.int32)


@triton.jit
def _compute_kept_count(
    valid_count: tl.tensor, forced_count: tl.tensor, ratio: tl.tensor, min_kept: tl.tensor
) -> tl.tensor:
    by_ratio = tl.ceil(valid_count.to(tl.float64) * ratio).to(valid_count.dtype)
    return tl.minimum(valid_count, tl.maximum(tl.maximum(by_ratio, forced_count), min_kept)).to(valid_count.dtype)


@triton.jit
def _store_mean(mean_loss_ptr: tl.tensor, kept_count_ptr: tl.tensor, total: tl.tensor, count: tl.tensor) -> None:
    tl.store(mean_loss_ptr, (total / tl.maximum(count, 1)).to(mean_loss_ptr.dtype.element_ty))
    tl.store(kept_count_ptr, count.to(kept_count_ptr.dtype.element_ty))


@triton.jit
def _store_totals(totals_ptr: tl.tensor, row: tl.tensor, total: tl.tensor, count: tl.tensor) -> None:
    tl.store(totals_ptr + 2 * row, total)
    tl.store(totals_ptr + 2 * row + 1, count.to(tl.float64))


@triton.jit
def _average_totals(
    totals_ptr: tl.tensor, mean_loss_ptr: tl.tensor, kept_count_ptr: tl.tensor, row_count: tl.tensor
) -> None:
    total, count = tl.zeros((512,), tl.float64), tl.zeros((512,), tl.float64)
    for first in range(0, row_count, 512):
        row = first + tl.arange(0, 512).to(tl.int64)
        total += tl.load(totals_ptr + 2 * row, row < row_count, 0)
        count += tl.load(totals_ptr + 2 * row + 1, row < row_count, 0)
    _store_mean(mean_loss_ptr, kept_count_ptr, tl.sum(total), tl.sum(count))


@jit_for_any_size
def select_small_kernel(
    losses_ptr: tl.tensor, scores_ptr: tl.tensor, validity_ptr: tl.tensor, kept_ptr: tl.tensor,  # (groups, size)
    mean_loss_ptr: tl.tensor, kept_count_ptr: tl.tensor,
    totals_ptr: tl.tensor,  # (groups, 2); None for a single group, which stores the mean itself
    ratio: tl.float64, threshold: tl.float64, min_kept: tl.tensor, group_size: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    candidates = _offset_candidates(losses_ptr, scores_ptr, validity_ptr, kept_ptr, group * group_size)
    min_key, max_key = get_key_range(scores_ptr)
    low, high = max_key, min_key
    counts = tl.zeros((), tl.int32)  # the valid candidates in the low 16 bits, and the forced ones above
    for first in range(0, group_size, TILE):
        tile = load_tile(candidates, None, first, group_size, TILE)
        _positions, _mask, keys, is_valid = tile
        counts += tl.sum(is_valid.to(tl.int32) + (_is_forced(candidates, tile, threshold) << 16))
        low = tl.minimum(low, tl.min(tl.where(is_valid, keys, max_key)))
        high = tl.maximum(high, tl.max(tl.where(is_valid, keys, min_key)))
    valid_count = counts & 0xFFFF
    kept_count = _compute_kept_count(valid_count, counts >> 16, ratio, min_kept)
    interval = narrow_interval(candidates, None, 0, group_size, (low, high, kept_count, valid_count), TILE)
    total = mark_kept(candidates, None, 0, group_size, interval, tl.zeros((), tl.int32), None, False, TILE)
    if totals_ptr is None:
        _store_mean(mean_loss_ptr, kept_count_ptr, total, kept_count)
    else:
        _store_totals(totals_ptr, group, total, kept_count)


@jit_for_any_size
def average_totals_kernel(
    totals_ptr: tl.tensor, mean_loss_ptr: tl.tensor, kept_count_ptr: tl.tensor, group_count: tl.tensor
) -> None:
    _average_totals(totals_ptr, mean_loss_ptr, kept_count_ptr, group_count)


@triton.jit
def _locate_program(
    group_size: tl.tensor, program_count: tl.tensor, span_size: tl.tensor, INDEX: tl.constexpr
) -> tl.tuple:
    """The program's group, its rank in that, and the range of its positions."""
    rank = tl.program_id(0) % program_count
    begin = rank.to(INDEX) * span_size
    return (tl.program_id(0) // program_count).to(tl.int64), rank, begin, tl.minimum(begin + span_size, group_size)


@triton.jit
def _sample_keys(candidates: tl.tuple, group_size: tl.tensor, SHIFT: tl.constexpr) -> tl.tuple:
    """The same sample in every program: one position of each equal stretch, moved by SHIFT, which is 0 or 1."""
    _, scores_ptr, _, _ = candidates
    index, stretch = tl.arange(0, SAMPLE_COUNT), group_size // SAMPLE_COUNT
    positions = index * stretch + index * 7919 % (stretch - 1) + SHIFT
    scores = tl.load(scores_ptr + positions)
    return convert_to_keys(scores), load_validity(candidates, positions, index < SAMPLE_COUNT), scores


@triton.jit
def _store_bins(state_ptr: tl.tensor, bins: tl.tuple) -> None:
    for index in tl.static_range(3):
        tl.store(state_ptr + index, bins[index].to(tl.int64))


@triton.jit
def _load_bins(state_ptr: tl.tensor, KEY: tl.constexpr) -> tl.tuple:
    return create_bins(tl.load(state_ptr).to(KEY), tl.load(state_ptr + 1).to(KEY), tl.load(state_ptr + 2).to(KEY))


@triton.jit
def _sum_histograms(histograms_ptr: tl.tensor, program_count: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((HISTOGRAMS_AT_ONCE, BIN_COUNT), tl.int32)
    for first in tl.static_range(0, MAX_PROGRAMS, HISTOGRAMS_AT_ONCE):
        row = first + tl.arange(0, HISTOGRAMS_AT_ONCE)[:, None]
        counts += tl.load(histograms_ptr + row * BIN_COUNT + tl.arange(0, BIN_COUNT)[None, :], row < program_count, 0)
    return tl.sum(counts.to(INDEX), 0)


@jit_for_any_size
def count_coarse_kernel(
    losses_ptr: tl.tensor, scores_ptr: tl.tensor, validity_ptr: tl.tensor, kept_ptr: tl.tensor,  # (groups, size)
    coarse_ptr: tl.tensor,  # (groups, programs, BIN_COUNT)
    forced_counts_ptr: tl.tensor,  # (groups, programs)
    states_ptr: tl.tensor,  # (groups, STATE_SIZE)
    counters_ptr: tl.tensor,  # (1 + groups,): the groups that have finished, and each one's programs
    threshold: tl.float64, group_size: tl.tensor, program_count: tl.tensor, span_size: tl.tensor,
    TILE: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Counts over the range of a sample. Keys outside it join the first or the last bin."""
    group, rank, begin, end = _locate_program(group_size, program_count, span_size, INDEX)
    candidates = _offset_candidates(losses_ptr, scores_ptr, validity_ptr, kept_ptr, group * group_size)
    min_key, max_key = get_key_range(scores_ptr)
    sample, is_sampled, scores = _sample_keys(candidates, group_size, 0)
    is_sampled &= (scores != 0) & (sample != 0)  # 0 and NaN lie many octaves from the other scores
    low, high = tl.min(tl.where(is_sampled, sample, max_key)), tl.max(tl.where(is_sampled, sample, min_key))
    low, high = tl.minimum(low, high), tl.maximum(low, high)  # an empty sample gives the whole range
    bins = create_bins(low, high, low)
    histogram, forced_counts = tl.zeros((BIN_COUNT,), tl.int32), tl.zeros((TILE,), tl.int32)
    for first in range(begin, end, TILE):
        tile = load_tile(candidates, None, first, end, TILE)
        _positions, _mask, keys, is_valid = tile
        forced_counts += _is_forced(candidates, tile, threshold)
        histogram += count_bins(tl.minimum(tl.maximum(keys, low), high), is_valid, bins)
    tl.store(coarse_ptr + tl.program_id(0).to(tl.int64) * BIN_COUNT + tl.arange(0, BIN_COUNT), histogram)
    tl.store(forced_counts_ptr + tl.program_id(0), tl.sum(forced_counts))
    if rank == 0:
        _store_bins(states_ptr + group * STATE_SIZE + COARSE_BINS, bins)
        tl.store(counters_ptr + 1 + group, 0)
    if tl.program_id(0) == 0:
        tl.store(counters_ptr, 0)


@jit_for_any_size
def count_fine_kernel(
    losses_ptr: tl.tensor, scores_ptr: tl.tensor, validity_ptr: tl.tensor, kept_ptr: tl.tensor,
    coarse_ptr: tl.tensor, fine_ptr: tl.tensor, forced_counts_ptr: tl.tensor, states_ptr: tl.tensor,
    ratio: tl.float64, min_kept: tl.tensor, group_size: tl.tensor, program_count: tl.tensor, span_size: tl.tensor,
    TILE: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Counts within the coarse bin of the k-th key."""
    group, rank, begin, end = _locate_program(group_size, program_count, span_size, INDEX)
    candidates = _offset_candidates(losses_ptr, scores_ptr, validity_ptr, kept_ptr, group * group_size)
    state_ptr, peer = states_ptr + group * STATE_SIZE, tl.arange(0, MAX_PROGRAMS)
    min_key, max_key = get_key_range(scores_ptr)
    sample, is_sampled, _ = _sample_keys(candidates, group_size, 0)
    neighbors, _, _ = _sample_keys(candidates, group_size, 1)
    forced_counts = tl.load(forced_counts_ptr + group * program_count + peer, peer < program_count, 0)
    coarse_bins = _load_bins(state_ptr + COARSE_BINS, min_key.dtype)
    histogram = _sum_histograms(coarse_ptr + group * program_count * BIN_COUNT, program_count, INDEX)
    kept_count = _compute_kept_count(tl.sum(histogram), tl.sum(forced_counts.to(INDEX)), ratio, min_kept)
    _, low, high, remaining, _ = select_bin(histogram, coarse_bins, kept_count)
    sample_low, sample_high, _, _ = coarse_bins
    low, high = tl.where(low == sample_low, min_key, low), tl.where(high == sample_high, max_key, high)
    # A key that the sample shows twice in a row has many ties, which would all be left to one program.
    is_repeated = is_sampled & (sample == neighbors) & (sample - low <= high - low)
    bins = create_bins(low, high, tl.max(tl.where(is_repeated, sample, low)))
    fine_histogram = count_contenders(candidates, None, begin, end, bins, TILE)
    tl.store(fine_ptr + tl.program_id(0).to(tl.int64) * BIN_COUNT + tl.arange(0, BIN_COUNT), fine_histogram)
    if rank == 0:
        _store_bins(state_ptr + FINE_BINS, bins)
        tl.store(state_ptr + KEPT_COUNT, kept_count)
        tl.store(state_ptr + REMAINING, remaining)


@triton.jit
def _is_last_to_finish(counter_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The last program sees every store that the others made before this."""
    tl.debug_barrier()
    return tl.atomic_add(counter_ptr, 1, sem="acq_rel") == count - 1


@jit_for_any_size
def mark_kept_kernel(
    losses_ptr: tl.tensor, scores_ptr: tl.tensor, validity_ptr: tl.tensor, kept_ptr: tl.tensor,
    fine_ptr: tl.tensor, states_ptr: tl.tensor, counters_ptr: tl.tensor,
    contenders_ptr: tl.tensor,  # (groups, size)
    totals_ptr: tl.tensor,  # (groups · programs + groups, 2): of each program, then of each group's contenders
    mean_loss_ptr: tl.tensor, kept_count_ptr: tl.tensor,
    group_count: tl.tensor, group_size: tl.tensor, program_count: tl.tensor, span_size: tl.tensor,
    TILE: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    group, rank, begin, end = _locate_program(group_size, program_count, span_size, INDEX)
    candidates = _offset_candidates(losses_ptr, scores_ptr, validity_ptr, kept_ptr, group * group_size)
    state_ptr, peer = states_ptr + group * STATE_SIZE, tl.arange(0, MAX_PROGRAMS)
    fine_ptr += group * program_count * BIN_COUNT
    contenders_ptr += group * group_size
    min_key, _ = get_key_range(scores_ptr)
    kept_count, remaining = tl.load(state_ptr + KEPT_COUNT), tl.load(state_ptr + REMAINING).to(INDEX)
    bins = _load_bins(state_ptr + FINE_BINS, min_key.dtype)
    digit, low, high, remaining, count = select_bin(_sum_histograms(fine_ptr, program_count, INDEX), bins, remaining)
    is_undecided = (low != high) & (remaining != count)
    first_rank = tl.sum(tl.load(fine_ptr + peer * BIN_COUNT + digit, peer < rank, 0).to(INDEX))
    interval = low, high, tl.where(is_undecided, 0, remaining)
    total = mark_kept(candidates, None, begin, end, interval, first_rank, contenders_ptr, is_undecided, TILE)
    _store_totals(totals_ptr, tl.program_id(0), total, tl.where(rank == 0, kept_count, 0))

    if _is_last_to_finish(counters_ptr + 1 + group, program_count):
        total = tl.zeros((), tl.float64)
        if is_undecided:
            interval = narrow_interval(candidates, contenders_ptr, 0, count, (low, high, remaining, count), TILE)
            total = mark_kept(candidates, contenders_ptr, 0, count, interval, tl.zeros((), INDEX), None, False, TILE)
        _store_totals(totals_ptr, tl.num_programs(0) + group, total, tl.zeros((), tl.int32))
        is_last_group = group_count == 1
        if is_last_group:
            tl.debug_barrier()
        else:
            is_last_group = _is_last_to_finish(counters_ptr, group_count)
        if is_last_group:
            _average_totals(totals_ptr, mean_loss_ptr, kept_count_ptr, tl.num_programs(0) + group_count)


def plan_selection(builder: PlanBuilder, problem: SelectionProblem) -> None:
    group_count, group_size = problem.group_count, problem.group_size
    is_small = group_size <= MAX_SMALL_GROUP_SIZE
    # A small group is one program's. A large one spreads over the device first, and only then takes large tiles.
    fits_small_tiles = (
        group_size <= SMALL_TILE if is_small else group_count * group_size <= MAX_PROGRAMS.value * SMALL_TILE
    )
    tile_size, warp_count = (SMALL_TILE, 8) if fits_small_tiles else (LARGE_TILE, 16)
    arguments = problem._asdict() | {"min_kept": min(problem.min_kept, group_size), "num_warps": warp_count}
    if problem.scores.dtype.itemsize == 8:  # 64-bit keys would spill registers
        tile_size //= 2
        arguments |= {"num_warps": 8, **limit_registers(255)}
    arguments |= {"threshold": float(problem.threshold), "TILE": tile_size}
    if is_small:
        arguments["totals"] = builder.add_temporary((group_count, 2), torch.float64) if group_count > 1 else None
        add_kernel(builder, select_small_kernel, group_count, arguments)
        if group_count > 1:
            add_kernel(builder, average_totals_kernel, 1, arguments | {"num_warps": 4})
        return

    max_program_count = min(MAX_PROGRAMS.value, triton.cdiv(TARGET_PROGRAM_COUNT, group_count))
    span_size = triton.cdiv(group_size, max_program_count * tile_size) * tile_size
    program_count, index_type = triton.cdiv(group_size, span_size), get_index_type(group_size)
    index_dtype = torch.int32 if index_type == tl.int32 else torch.int64
    histogram_shape = group_count, program_count, BIN_COUNT.value
    arguments |= {
        "coarse": builder.add_temporary(histogram_shape, torch.int32),
        "fine": builder.add_temporary(histogram_shape, torch.int32),
        "forced_counts": builder.add_temporary((group_count, program_count), torch.int32),
        "states": builder.add_temporary((group_count, STATE_SIZE.value), torch.int64),
        "counters": builder.add_temporary((1 + group_count,), torch.int32),
        "contenders": builder.add_temporary((group_count, group_size), index_dtype),
        "totals": builder.add_temporary((group_count * (program_count + 1), 2), torch.float64),
        "program_count": program_count,
        "span_size": span_size,
        "INDEX": index_type,
    }
    for kernel in count_coarse_kernel, count_fine_kernel, mark_kept_kernel:
        add_kernel(builder, kernel, group_count * program_count, arguments)
