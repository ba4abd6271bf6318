"""Overlapping tiles whose results equal that of the whole image."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

Region = tuple[slice, slice]


class Tile(NamedTuple):
    window: Region
    """The input region of the network."""
    core: Region
    """The part of the image for which the result is kept. The cores cover each pixel once."""

    @property
    def core_in_window(self) -> Region:
        rows, columns = (
            slice(core.start - window.start, core.stop - window.start)
            for core, window in zip(self.core, self.window, strict=True)
        )
        return rows, columns


class _Span(NamedTuple):
    window: slice
    core: slice


def plan_tiles(height: int, width: int, radius: int, period: int, max_pixels: int) -> list[Tile]:
    """The grid of even tiles, row by row, that recomputes least.

    Windows start at multiples of `period` and extend `radius` beyond their cores, except at the image's border.
    They hold at most `max_pixels`, unless that is less than a square of three margins a side.
    """
    margin = _round_up(radius, period)
    min_side = 2 * margin + max(margin, period)
    max_pixels = max(max_pixels, min_side**2)
    candidates = []
    for row_count in range(1, height + 1):
        window_height = _get_window_size(height, row_count, margin, period)
        max_width = max_pixels // window_height // period * period
        if window_height * width <= max_pixels or max_width >= min_side:
            column_count = (
                1 if window_height * width <= max_pixels else math.ceil((width - 2 * margin) / (max_width - 2 * margin))
            )
            computed_pixels = (height + 2 * margin * (row_count - 1)) * (width + 2 * margin * (column_count - 1))
            candidates.append((computed_pixels, row_count * column_count, row_count, column_count))
            if column_count == 1:
                break
        if window_height <= min_side:
            break
    *_, row_count, column_count = min(candidates)
    row_spans, column_spans = (
        _split_axis(height, row_count, margin, period),
        _split_axis(width, column_count, margin, period),
    )
    return [Tile((y.window, x.window), (y.core, x.core)) for y, x in itertools.product(row_spans, column_spans)]


def select_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Returns the middle item of each of up to `max_count` equal parts."""
    count = min(max_count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def spread_patches(height: int, width: int, count: int, side: int) -> list[Region]:
    """About `count` patches of one size, with `side`² pixels where they fit, on an even grid."""
    window_height = min(height, max(side, side**2 // width))
    window_width = min(width, side**2 // window_height)
    row_count = min(height // window_height, max(math.isqrt(count), count // (width // window_width)))
    column_count = min(width // window_width, count // row_count)

    def spread_slices(length: int, size: int, slice_count: int) -> list[slice]:
        starts = ((length * (2 * index + 1) // slice_count - size) // 2 for index in range(slice_count))
        return [slice(start, start + size) for start in starts]

    return list(
        itertools.product(
            spread_slices(height, window_height, row_count), spread_slices(width, window_width, column_count)
        )
    )


def _round_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step


def _get_window_size(length: int, count: int, margin: int, period: int) -> int:
    return min(length, _round_up((length + 2 * margin * (count - 1)) / count, period))


def _split_axis(length: int, count: int, margin: int, period: int) -> list[_Span]:
    size = _get_window_size(length, count, margin, period)
    starts = range(0, length - 2 * margin, size - 2 * margin) if size < length else range(1)
    edges = [0, *(start + margin for start in starts[1:]), length]
    return [
        _Span(slice(start, min(start + size, length)), slice(first, end))
        for start, (first, end) in zip(starts, itertools.pairwise(edges), strict=True)
    ]
