"""The launch table: how a shape is divided among programs. It depends on the shape alone, so results repeat."""

import math
from typing import Any, NamedTuple

from triton import cdiv, next_power_of_2

from fastdenoise.norm.constants import Problem

from ..common import VECTOR_BYTES, limit_registers, round_down_to_power_of_2

TILE_SIZE = 2048  # 16 values for each thread
WARP_COUNT = 4
POOLING_WARP_COUNT = 8
MAX_BLOCK_CHANNELS = 64
TARGET_PROGRAM_COUNT = 4096  # several waves on a large GPU, so that the last, partial one matters little
REDUCING_STEPS = 4, 32  # tiles for each program; the upper limit bounds the cancellation in measure_chunks_kernel
APPLYING_STEPS = {False: (1, 4), True: (4, 8)}  # channels-last programs mix more planes first
MIN_UNFLATTENED_PLANE_SIZE = 512
MAX_FLAT_VECTORS = 512
MAX_BLOCK_PLANES = 128
# With more partial results than this for one pooling program, a launch that merges each plane's chunks is faster.
MAX_POOLED_PARTIALS = 4096
MERGED_CHUNKS, MERGED_PLANES = 256, 8

# For each number of chunks read at once: (layer pooled, batch kept, batch pooled).
POOLING_BLOCKS = {1: (512, 8, 64), 8: (256, 8, 32), 32: (64, 2, 32)}
MIN_LAYER_POOLED, WIDE_LAYER_POOLED = 32, 1024


class LaunchConfig(NamedTuple):
    program_count: int
    arguments: dict[str, Any]


def _select_vector_size(problem: Problem) -> tuple[int, bool]:
    """VECTOR and UNALIGNED, as tiles.py requires them."""
    max_size = VECTOR_BYTES // problem.dtype.itemsize
    if problem.is_channels_last or problem.plane_size == 1:
        return math.gcd(problem.channel_count, max_size), False
    aligned_size = math.gcd(problem.plane_size, max_size)
    element_count = problem.batch_size * problem.channel_count * problem.plane_size
    unaligned_size = min(math.gcd(element_count, max_size), round_down_to_power_of_2(problem.plane_size))
    # Vectors of half the size cost less than masks and selections do.
    return (unaligned_size, True) if unaligned_size > 2 * aligned_size else (aligned_size, False)


def _select_planar_block(channel_count: int, span: int, vector_size: int, tile_size: int) -> tuple[int, int]:
    """(channels, positions): the longest run of positions that wastes little of the last tile of `span` positions."""
    if span <= 64:
        # Few threads share a short plane, since each of them mixes its statistics and joins its reductions.
        block_l = min(max(8, next_power_of_2(span)), max(16, 2 * vector_size))
    else:
        block_l = max((block for block in (tile_size, 512, 256, 128) if -span % block <= span // 8), default=64)
    # A thread mixes the statistics of every plane that it touches, so give it four at most.
    parallel_planes = max(1, 32 * WARP_COUNT * vector_size // block_l)
    block_c = min(tile_size // block_l, 4 * parallel_planes, MAX_BLOCK_PLANES)
    if channel_count <= block_c // 2:
        block_c = next_power_of_2(channel_count)
        block_l = tile_size // block_c if span > 64 else block_l
    return block_c, block_l


def _select_chunked_config(problem: Problem, is_reducing: bool) -> LaunchConfig:
    is_points = problem.plane_size == 1
    is_channels_last = is_points or problem.is_channels_last
    tile_size = TILE_SIZE // 2 if problem.dtype.itemsize == 8 or is_points else TILE_SIZE
    vector_size, is_unaligned = _select_vector_size(problem)
    sample_count, position_count = (1, problem.batch_size) if is_points else (problem.batch_size, problem.plane_size)
    slack = vector_size - 1 if is_unaligned else 0  # a chunk may start this far into a vector
    if is_channels_last:
        block_c = min(next_power_of_2(problem.channel_count), MAX_BLOCK_CHANNELS)
        block_l = tile_size // block_c
    else:
        block_c, block_l = _select_planar_block(problem.channel_count, position_count + slack, vector_size, tile_size)
    group_count, tile_count = sample_count * cdiv(problem.channel_count, block_c), cdiv(position_count + slack, block_l)

    min_steps, max_steps = (1, 1) if is_points else REDUCING_STEPS if is_reducing else APPLYING_STEPS[is_channels_last]
    min_steps = max(min_steps, tile_size // (block_c * block_l))
    steps = min(max(group_count * tile_count // TARGET_PROGRAM_COUNT, min_steps), max_steps)
    chunk_size = cdiv(tile_count, cdiv(tile_count, steps)) * block_l - slack
    chunk_count = cdiv(position_count, chunk_size)
    arguments = {"chunk_count": chunk_count, "chunk_size": chunk_size, "CHANNELS_LAST": is_channels_last, "FLAT": False}
    arguments |= {"VECTOR": vector_size, "UNALIGNED": is_unaligned, "BLOCK_C": block_c, "BLOCK_L": block_l}
    return LaunchConfig(group_count * chunk_count, arguments | {"num_warps": WARP_COUNT})


def select_reducing_config(problem: Problem) -> LaunchConfig:
    return _select_chunked_config(problem, is_reducing=True)


def select_applying_config(problem: Problem) -> LaunchConfig:
    """Short or unaligned planes get flat tiles, which waste no lanes and store whole vectors."""
    vector_size, is_unaligned = _select_vector_size(problem)
    plane_size = problem.plane_size
    if problem.is_channels_last or plane_size == 1 or (plane_size >= MIN_UNFLATTENED_PLANE_SIZE and not is_unaligned):
        return _select_chunked_config(problem, is_reducing=False)
    vector_count = min(MAX_FLAT_VECTORS, round_down_to_power_of_2((MAX_BLOCK_PLANES - 1) * plane_size // vector_size))
    tile_size = vector_count * vector_size
    arguments = {"chunk_count": 0, "chunk_size": 0, "CHANNELS_LAST": False, "FLAT": True, "num_warps": WARP_COUNT}
    arguments |= {
        "VECTOR": vector_size,
        "UNALIGNED": is_unaligned,
        "BLOCK_C": MAX_BLOCK_PLANES,
        "BLOCK_L": vector_count,
    }
    return LaunchConfig(cdiv(problem.batch_size * problem.channel_count * plane_size, tile_size), arguments)


def select_merging_config(problem: Problem, chunk_count: int) -> LaunchConfig | None:
    """None if the pooling kernel merges the chunks itself."""
    if chunk_count == 1 or (
        chunk_count <= max(POOLING_BLOCKS)
        and chunk_count * max(problem.channel_count, 8 * problem.batch_size) <= MAX_POOLED_PARTIALS
    ):
        return None
    block_k = MERGED_CHUNKS if chunk_count > 32 else 32
    plane_count = MERGED_PLANES * MERGED_CHUNKS // block_k
    arguments = {"BLOCK_K": block_k, "PLANES": plane_count, "num_warps": POOLING_WARP_COUNT}
    return LaunchConfig(cdiv(problem.batch_size * problem.channel_count, plane_count), arguments)


def select_pooling_config(problem: Problem, chunk_count: int) -> LaunchConfig:
    """For the kernels that pool planes over channels and over samples."""
    block_k = min(size for size in POOLING_BLOCKS if size >= chunk_count)
    layer_pooled, batch_kept, batch_pooled = POOLING_BLOCKS[block_k]
    if block_k == 1 and problem.channel_count > layer_pooled:
        layer_pooled = WIDE_LAYER_POOLED
    if problem.group_count > 1:
        group_size = problem.channel_count // problem.group_count
        layer_pooled = min(layer_pooled, max(next_power_of_2(group_size), MIN_LAYER_POOLED))
    if problem.dtype.itemsize == 8:  # float64 would spill registers
        layer_pooled, batch_pooled = layer_pooled // 4, batch_pooled // 4
    arguments = {
        "BLOCK_K": block_k,
        "LAYER_POOLED": layer_pooled,
        "BATCH_KEPT": batch_kept,
        "BATCH_POOLED": batch_pooled,
    }
    arguments |= {"num_warps": POOLING_WARP_COUNT, **limit_registers(255)}
    return LaunchConfig(problem.batch_size * problem.group_count + cdiv(problem.channel_count, batch_kept), arguments)
