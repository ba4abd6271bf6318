"""Z-stacks and time series, whose frames share one noise estimate so that the result does not flicker."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdenoise.inference.cell_statistics import CellStatistics, measure_cells
from fastdenoise.inference.noise_estimation import ChannelNoise, estimate_noise

_MAX_REFERENCE_COUNT, _MAX_REFERENCE_SIZE = 8, 2**23
_MAX_VARIANCE_RATIO = 2.0


@dataclass
class Stack:
    references: Sequence[Tensor]
    """Copies of some noisy frames."""
    groups: dict[Hashable, Any] = field(default_factory=dict)
    """The estimates from `references`, by mosaic site and levels, once the first frame has needed them."""


def get_max_reference_count(frame_size: int) -> int:
    return min(_MAX_REFERENCE_COUNT, max(_MAX_REFERENCE_SIZE // frame_size, 1))


def measure_typical_frames(frames: Sequence[Tensor], device: torch.device) -> tuple[list[Tensor], list[CellStatistics]]:
    """Returns the frames whose noise is like that of the median one, and their statistics."""
    statistics = [measure_cells(frame, device) for frame in frames]
    estimates = [estimate_noise([frame], [cells]) for frame, cells in zip(frames, statistics, strict=True)]
    median = sorted(estimates, key=lambda noise: sum(channel.sigma for channel in noise))[len(frames) // 2]
    indices = [index for index, noise in enumerate(estimates) if noise is median or has_similar_noise(noise, median)]
    return [frames[index] for index in indices], [statistics[index] for index in indices]


def has_similar_noise(frame_noise: Sequence[ChannelNoise], stack_noise: Sequence[ChannelNoise]) -> bool:
    """Whether a frame's noise floor is that of its stack, which may also be a file of unrelated pages."""
    for own, shared in zip(frame_noise, stack_noise, strict=True):
        expected = np.median(np.interp(own.brightnesses, shared.brightnesses, shared.variances))
        if not expected / _MAX_VARIANCE_RATIO <= own.sigma**2 <= expected * _MAX_VARIANCE_RATIO:
            return False
    return True
