"""In-place denoising of one stored frame (C, H, W): which channels a network takes together, and at what scale."""

import copy
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastdenoise._checks import check_number, validate_integer
from fastdenoise.devices import resolve_device, use_full_precision
from fastdenoise.inference.calibration import Calibration, calibrate_by_noise, calibrate_by_range
from fastdenoise.inference.cell_statistics import CellStatistics, measure_cells
from fastdenoise.inference.execution import FrameJob
from fastdenoise.inference.filling import is_filling_model
from fastdenoise.inference.module_adapter import ModuleAdapter, adapt_module
from fastdenoise.inference.mosaics import (
    BAYER_PERIOD,
    is_mosaic,
    pad_to_whole_cells,
    split_sites,
    validate_mosaic_option,
)
from fastdenoise.inference.noise_estimation import ChannelNoise, estimate_noise
from fastdenoise.inference.normalization import FILL_RADIUS, Levels
from fastdenoise.inference.stacks import Stack, has_similar_noise, measure_typical_frames
from fastdenoise.inference.tiling import Tile, plan_tiles
from fastdenoise.inference.value_range import estimate_value_range
from fastdenoise.models.denoiser import Denoiser, use_evaluation_mode
from fastdenoise.models.equivariant import EquivariantUNet
from fastdenoise.models.serialization import load_denoiser
from fastdenoise.raw import pack_bayer, unpack_bayer

type Model = nn.Module | str | os.PathLike[str] | None
type Device = str | torch.device | None

_TILE_BYTES = 600 * 2**20
_MIN_MEASURED_SIDE = 16
_MAX_SIGMA_RATIO = 6.0  # between channels that the built-in network takes together


class FrameFormat(NamedTuple):
    """What is known about a frame's samples, other than their dtype."""

    levels: Levels | None = None
    """If given, they replace the estimate of either the noise or the value range as the network's scale."""
    mosaic_period: tuple[int, int] | None = None
    integer_limits: tuple[float, float] | None = None
    """The range of integers to round to. The default is that of an integer dtype."""


class _Group(NamedTuple):
    """Channels that the network takes together. Without a calibration they are left unchanged."""

    channels: slice
    calibration: Calibration | None


class FrameDenoiser:
    """A model in evaluation mode on `device`, with the options of `denoise`."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        *,
        strength: float,
        max_tile_pixels: int | None,
        mosaic: str,
        check: bool,
    ) -> None:
        self._model, self._device, self._check = model, device, check
        self._strength, self._max_tile_pixels, self._mosaic = strength, max_tile_pixels, mosaic
        self._adapters: dict[int, ModuleAdapter | None] = {}
        self._is_filling: bool | None = getattr(model, "inpainting", None) or None

    @property
    def normalizes_by_noise(self) -> bool:
        """Other architectures run on the scale of their training, with white at 1."""
        return isinstance(self._model, EquivariantUNet)

    @property
    def estimates_noise(self) -> bool:
        return self.normalizes_by_noise or (self._check and not self._is_filling)

    def requires_channel_count(self, channel_count: int, default_count: int) -> bool:
        """Whether the model takes `channel_count` channels at once, and not `default_count`."""
        return self._find_network(default_count) is None and self._find_network(channel_count) is not None

    @torch.inference_mode()
    def denoise_in_place(self, frame: Tensor, format: FrameFormat | None = None, stack: Stack | None = None) -> int:
        """Overwrites `frame`. Returns the number of samples that kept most of their noise, or what may be noise."""
        with use_full_precision(self._device):
            return self._denoise_frame(frame, format or FrameFormat(), stack)

    def _denoise_frame(self, frame: Tensor, format: FrameFormat, stack: Stack | None) -> int:
        if not self.normalizes_by_noise:
            format = format._replace(levels=format.levels or estimate_value_range(frame))
        channel_count, height, width = frame.shape
        period = format.mosaic_period if self._mosaic == "auto" else BAYER_PERIOD
        # As in training, the sites are in row-major order unless the caller names the pattern.
        pattern = "RGGB" if self._mosaic == "auto" else self._mosaic
        is_packed = False
        if channel_count != 1 or self._mosaic == "none":
            period = 1, 1
        elif period in (None, BAYER_PERIOD) and self.requires_channel_count(4, 1):
            is_packed = True
        elif period is None:
            period = BAYER_PERIOD if is_mosaic(frame) else (1, 1)

        def split_frame(frame: Tensor) -> list[Tensor]:
            return (
                [pack_bayer(pad_to_whole_cells(frame), pattern)] if is_packed else split_sites(frame, period or (1, 1))
            )

        parts, backed_off_count = split_frame(frame), 0
        for index, part in enumerate(parts):
            network = self._select_network(len(part))
            statistics = self._measure(part, network, format)
            groups = None
            if stack and statistics:
                if (key := (period, index, format.levels)) not in stack.groups:
                    references = [split_frame(reference)[index] for reference in stack.references]
                    references, measured = measure_typical_frames(references, self._device)
                    stack.groups[key] = self._calibrate(network, references, measured, format)
                stack_noise, stack_groups = stack.groups[key]
                groups = stack_groups if has_similar_noise(estimate_noise([part], [statistics]), stack_noise) else None
            if groups is None:
                _, groups = self._calibrate(network, [part], [statistics], format)
            backed_off_count += self._denoise_groups(part, network, groups, statistics, format)
        if is_packed:
            frame.copy_(unpack_bayer(parts[0], pattern)[:, :height, :width])
        return min(backed_off_count, frame.numel()) if self._strength else 0

    @torch.inference_mode()
    def _find_network(self, channel_count: int) -> Denoiser | None:
        if isinstance(self._model, Denoiser):
            return self._model if self._model.channels == channel_count else None
        if channel_count not in self._adapters:
            with use_full_precision(self._device):
                self._adapters[channel_count] = adapt_module(self._model, channel_count, self._device)
        return self._adapters[channel_count]

    def _select_network(self, channel_count: int) -> Denoiser:
        """Returns the network for all channels at once, or else one for each as a grayscale image."""
        for count in channel_count, 1, 3:
            if (network := self._find_network(count)) is not None:
                return network
        if isinstance(self._model, Denoiser):
            raise ValueError(f"model takes {self._model.channels} channels, got an image with {channel_count}")
        # The module rejects every probe, but may accept this size; otherwise its own error is the clearest.
        return ModuleAdapter(self._model, channel_count, 1)

    def _is_checked(self, network: Denoiser) -> bool:
        if not self._check or self.normalizes_by_noise:
            return self._check
        if self._is_filling is None:
            is_probed = self._find_network(network.channels) is not None
            self._is_filling = is_probed and is_filling_model(network, self._device)
        return not self._is_filling

    def _measure(self, frame: Tensor, network: Denoiser, format: FrameFormat) -> CellStatistics | None:
        is_required = format.levels is None or self._is_checked(network)
        is_measurable = min(frame.shape[1:]) >= _MIN_MEASURED_SIDE
        return measure_cells(frame, self._device) if is_required and is_measurable else None

    def _calibrate(
        self,
        network: Denoiser,
        frames: Sequence[Tensor],
        measured: Sequence[CellStatistics | None],
        format: FrameFormat,
    ) -> tuple[list[ChannelNoise], list[_Group]]:
        channel_count, statistics = len(frames[0]), [cells for cells in measured if cells]
        noise = estimate_noise(frames, statistics) if statistics else [ChannelNoise()] * channel_count
        sigmas = [channel.sigma for channel in noise]
        is_joint = network.channels == channel_count
        if format.levels is None:
            is_joint = is_joint and 0 < max(sigmas) <= _MAX_SIGMA_RATIO * min(sigmas)
        groups = []
        for channels in [slice(None)] if is_joint else [slice(index, index + 1) for index in range(channel_count)]:
            planes, calibration = [frame[channels] for frame in frames], None
            if is_joint and format.levels is None:  # the noise of one sensor: the channels' evidence is pooled
                confidence = sorted(channel.confidence for channel in noise)[channel_count // 2]
                noise = [channel._replace(confidence=confidence) for channel in noise]
            if format.levels is not None:
                calibration = calibrate_by_range(network, planes, noise[channels], format.levels, self._device)
            elif noise[channels][0].sigma > 0 and (noise[channels][0].confidence > 0 or not self._check):
                cells = [frame.select_channels(channels) for frame in statistics]
                calibration = calibrate_by_noise(network, planes, cells, noise[channels], self._device)
            groups.append(_Group(channels, calibration))
        return noise, groups

    def _denoise_groups(
        self,
        frame: Tensor,
        network: Denoiser,
        groups: Sequence[_Group],
        statistics: CellStatistics | None,
        format: FrameFormat,
    ) -> int:
        backed_off_count = 0
        for channels, calibration in groups:
            planes, cells = frame[channels], statistics and statistics.select_channels(channels)
            if calibration is None:
                is_constant = cells is not None and not (cells.variance > 0).any()
                backed_off_count += 0 if is_constant else planes.numel()
                continue
            # The built-in network's three outputs differ slightly, which would color a gray image.
            is_gray = format.levels is None and len(planes) == 3 and all(torch.equal(planes[0], x) for x in planes[1:])
            normalization, limits = calibration.prepare_frame(cells)
            job = FrameJob(
                frame=planes,
                run=calibration.run,
                network_channel_count=network.channels,
                is_gray=is_gray,
                normalization=normalization,
                limits=limits if self._check else None,
                integer_limits=format.integer_limits or _get_integer_limits(planes, format.levels),
                keeps_counts=calibration.is_noise_normalized and self._check,
                strength=self._strength,
                device=self._device,
            )
            backed_off_count += job.execute(self._plan_tiles(planes, network))
        return backed_off_count

    def _plan_tiles(self, frame: Tensor, network: Denoiser) -> list[Tile]:
        _, height, width = frame.shape
        max_pixels = self._max_tile_pixels or _TILE_BYTES // network.bytes_per_pixel
        if height * width > max_pixels:
            if not isinstance(network, ModuleAdapter) or network.measure_tiling(self._device):
                radius = network.reach + FILL_RADIUS * frame.is_floating_point()
                return plan_tiles(height, width, radius, network.period, max_pixels)
            if self._max_tile_pixels:
                raise ValueError(
                    f"tile requires a local, shift-equivariant model, but the output of {type(self._model).__name__} "
                    "depends on distant pixels or on position; omit tile, or subclass Denoiser"
                )
        return plan_tiles(height, width, 0, 1, height * width)


@contextmanager
def create_frame_denoiser(
    model: Model,
    *,
    strength: float = 1.0,
    tile: int | None = None,
    mosaic: str = "auto",
    check: bool = True,
    device: Device = None,
) -> Iterator[FrameDenoiser]:
    """Validates the options of `denoise` and loads `model`. A caller's module keeps its mode, device and dtype."""
    check_number("strength", strength, 0, 1)
    validate_mosaic_option(mosaic)
    max_tile_pixels = None if tile is None else validate_integer("tile", tile) ** 2
    target = torch.empty(0, device=resolve_device(device)).device  # with its index
    if model is None or isinstance(model, (str, os.PathLike)):
        model = load_denoiser(None if model is None else Path(model)).to(target)
    elif not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, a path or None, got {type(model).__name__}")
    state = itertools.chain(model.parameters(), model.buffers())
    if any(x.device != target or (x.is_floating_point() and x.dtype is not torch.float32) for x in state):
        model = copy.deepcopy(model).to(target, torch.float32)
    with use_evaluation_mode(model):
        yield FrameDenoiser(
            model, target, strength=strength, max_tile_pixels=max_tile_pixels, mosaic=mosaic, check=check
        )


def _get_integer_limits(frame: Tensor, levels: Levels | None) -> tuple[float, float] | None:
    """Returns the range of an integer frame's result, such that 12-bit data stays within 12 bits."""
    if frame.is_floating_point():
        return None
    limits = torch.iinfo(frame.dtype)
    if frame.dtype is torch.uint8:
        return limits.min, limits.max
    largest = float(frame.cpu().numpy().max())  # torch has no reductions for wider unsigned types
    return float(limits.min), min(max(largest, int(levels[1]) if levels else largest), float(limits.max))
