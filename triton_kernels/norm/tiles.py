"""Which elements a program reads. The input is dense: planar (N, C, L), or channels-last (N, L, C).

VECTOR elements make one access. Rounding a size down to a multiple of VECTOR proves that to the compiler, and changes
nothing: `launch_config` makes VECTOR divide the channel count if channels-last, and otherwise the plane size or, with
UNALIGNED, the size of the tensor.
"""

import triton
import triton.language as tl


@triton.jit
def locate_chunk(
    program: tl.tensor, sizes: tl.tuple, chunk_count: tl.tensor, chunk_size: tl.tensor,
    CHANNELS_LAST: tl.constexpr, POINTS: tl.constexpr, VECTOR: tl.constexpr, UNALIGNED: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A program's chunk: up to `chunk_size` positions of BLOCK_C channels of one sample, in memory order.

    With POINTS (planes of one value) the positions are the samples, and `sample` is the first of them.
    Returns sample, chunk, channel (BLOCK_C, 1), the number of positions, and what `locate_tile` takes.
    """
    batch_size, channel_count, plane_size = sizes
    if POINTS:
        plane_size = batch_size
    block_count = tl.cdiv(channel_count, BLOCK_C)
    sample = program // (block_count * chunk_count)
    if CHANNELS_LAST:
        channel_count = channel_count // VECTOR * VECTOR
        chunk, block = program // block_count % chunk_count, program % block_count
    else:
        chunk, block = program % chunk_count, program // chunk_count % block_count
    channel = block * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    start = chunk * chunk_size
    position_count = tl.minimum(chunk_size, plane_size - start)
    if CHANNELS_LAST:
        origin, lead, end = (sample * plane_size + start) * channel_count + channel, 0, position_count
    else:
        # An UNALIGNED chunk is read in the whole vectors that overlap it, and starts `lead` elements into the first.
        first = (sample * channel_count + channel) * plane_size + start
        origin = first // VECTOR * VECTOR
        lead = first - origin if UNALIGNED else 0
        end = tl.cdiv(lead + position_count, VECTOR) * VECTOR
    if POINTS:
        sample = start
    layout = origin, channel < channel_count, channel_count, lead, position_count, end
    return sample, chunk, channel, position_count, layout


@triton.jit
def locate_tile(
    layout: tl.tuple, start: tl.tensor, CHANNELS_LAST: tl.constexpr, UNALIGNED: tl.constexpr, BLOCK_L: tl.constexpr
) -> tl.tuple:
    """Offsets, the mask of the accesses, and that of the chunk's own elements, each (BLOCK_C, BLOCK_L)."""
    origin, is_channel, channel_count, lead, position_count, end = layout
    position = start + tl.arange(0, BLOCK_L)[None, :]
    mask = is_channel & (position < end)
    is_own = mask
    if UNALIGNED:
        is_own = is_channel & (position >= lead) & (position < lead + position_count)
    if CHANNELS_LAST:
        position *= channel_count
    return origin + position, mask, is_own


@triton.jit
def locate_flat_tile(
    program: tl.tensor, sizes: tl.tuple, VECTOR: tl.constexpr, VECTOR_COUNT: tl.constexpr, PLANES: tl.constexpr
) -> tl.tuple:
    """VECTOR_COUNT consecutive vectors of a planar tensor, which overlap at most PLANES planes.

    Returns those planes' sample and channel; the vectors' indices and mask; and what `expand_coefficient` takes.
    """
    batch_size, channel_count, plane_size = sizes
    first_plane = program * (VECTOR_COUNT * VECTOR) // plane_size
    plane = first_plane + tl.arange(0, PLANES)
    vector_index = program * VECTOR_COUNT + tl.arange(0, VECTOR_COUNT)
    position = vector_index * VECTOR - first_plane * plane_size
    plane_index = position // plane_size
    # VECTOR is at most the plane size, so a vector overlaps at most two planes.
    in_first_plane = tl.arange(0, VECTOR)[None, :] < ((plane_index + 1) * plane_size - position)[:, None]
    mask = vector_index < batch_size * channel_count * plane_size // VECTOR
    return plane // channel_count, plane % channel_count, vector_index, mask, (plane_index.to(tl.int32), in_first_plane)


@triton.jit
def expand_coefficient(values: tl.tensor, layout: tl.tuple, UNALIGNED: tl.constexpr) -> tl.tensor:
    """From one value for each plane of a flat tile to one for each element."""
    plane_index, in_first_plane = layout
    expanded = tl.gather(values, plane_index, 0)[:, None]
    if UNALIGNED:
        following = tl.gather(values, tl.minimum(plane_index + 1, values.shape[0] - 1), 0)
        expanded = tl.where(in_first_plane, expanded, following[:, None])
    return expanded
