"""What is fixed before the first tile runs: the noise estimate, the normalization and the network's statistics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdenoise.inference.cell_statistics import CellStatistics
from fastdenoise.inference.noise_estimation import ChannelNoise, compute_noise_maps
from fastdenoise.inference.normalization import Levels, Normalization, compute_noise_levels, create_noise_normalization
from fastdenoise.inference.output_check import ResidualLimits, compute_limits
from fastdenoise.inference.point_sources import restore_point_flux
from fastdenoise.inference.sampling import add_noise_blocks, extract_sample, extract_usable_blocks
from fastdenoise.inference.value_range import estimate_value_range
from fastdenoise.models.denoiser import Denoiser

_MAX_BLOCK_COUNT = 1536
_CLIPPING_SIGMAS = 2.0
_TRAINED_MODEL_CONFIDENCE = 1.4  # a factor on the energy limit


@dataclass(frozen=True)
class Calibration:
    """For one frame, or shared by the frames of a stack."""

    levels: Levels
    run: Callable[[Tensor], Tensor]
    """Takes a tile with the network's channel count, and does not change it."""
    noise: Sequence[ChannelNoise]
    is_noise_normalized: bool

    def prepare_frame(self, statistics: CellStatistics | None) -> tuple[Normalization, ResidualLimits | None]:
        """Without `statistics` there are no limits, and the output is not checked."""
        if statistics is None:
            return Normalization(self.levels), None
        (black, white), maps = self.levels, compute_noise_maps(statistics, self.noise)
        if self.is_noise_normalized:
            # Its error is bounded, so edges can outweigh the gain only where they fill the image.
            limits = compute_limits(statistics, maps, self.noise, white - black, [not x.is_dense for x in self.noise])
            return create_noise_normalization(self.levels, statistics, maps), limits
        # A model that was trained on this noise can tell it from texture where the estimate cannot,
        # and can correct the shift of the mean that clipping causes.
        noise = [channel._replace(confidence=_TRAINED_MODEL_CONFIDENCE, is_dense=True) for channel in self.noise]
        limits = compute_limits(statistics, maps, noise, white - black, [True] * len(noise))
        distance = (maps.brightness - black).abs().minimum((white - maps.brightness).abs())
        keeps_mean = distance.square() > _CLIPPING_SIGMAS**2 * maps.floor_variance
        return Normalization(self.levels), limits._replace(keeps_mean=keeps_mean)


def calibrate_by_range(
    network: Denoiser,
    frames: Sequence[Tensor],
    noise: Sequence[ChannelNoise],
    levels: Levels | None,
    device: torch.device,
) -> Calibration:
    """Scales as training does, with white at 1."""
    levels = levels or estimate_value_range(*frames)
    sample = extract_sample(frames[len(frames) // 2], levels).to(device)
    run = network.for_image(sample.expand(-1, network.channels, -1, -1).contiguous(memory_format=torch.channels_last))
    # A copy, because a user's network may work in place.
    return Calibration(levels, lambda tile: run(tile.clone(memory_format=torch.channels_last)), noise, False)


def calibrate_by_noise(
    network: Denoiser,
    frames: Sequence[Tensor],
    statistics: Sequence[CellStatistics],
    noise: Sequence[ChannelNoise],
    device: torch.device,
) -> Calibration:
    """For a network that follows gain and offset. Its sample leaves out what says nothing about the noise."""
    levels, blocks = compute_noise_levels(noise), []
    for frame, cells in zip(frames, statistics, strict=True):
        normalization = create_noise_normalization(levels, cells, compute_noise_maps(cells, noise))
        blocks.append(extract_usable_blocks(frame, cells.is_usable, normalization, _MAX_BLOCK_COUNT // len(frames)))
    sample = add_noise_blocks(torch.cat(blocks), noise, levels).to(device)
    run = network.for_image(sample.expand(-1, network.channels, -1, -1))
    return Calibration(levels, lambda tile: restore_point_flux(tile, run(tile)), noise, True)
