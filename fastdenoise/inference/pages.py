"""Denoising one page of an image file, according to what the file says about its samples."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fastdenoise.images.page import Page
from fastdenoise.inference.frames import FrameDenoiser, FrameFormat
from fastdenoise.inference.normalization import Levels
from fastdenoise.inference.stacks import Stack
from fastdenoise.inference.value_range import estimate_value_range


@dataclass
class PageStack:
    references: list[Page]
    """Some noisy pages of the stack."""
    _stacks: dict[int, Stack] = field(default_factory=dict)

    def get_stack(self, channels: slice) -> Stack:
        if channels.start not in self._stacks:
            frames = []
            for page in self.references:
                is_missing = _find_missing_samples(page, samples := page.pixels[..., channels])
                frames.append(
                    view_as_frame(_mask_missing_samples(samples, is_missing) if is_missing.any() else samples)
                )
            self._stacks[channels.start] = Stack(frames)
        return self._stacks[channels.start]


def denoise_page(
    page: Page, denoiser: FrameDenoiser, as_float: bool, stack: PageStack | None = None
) -> tuple[int, int]:
    """Overwrites the color channels of `page`. With `as_float`, its pixels become float32 unless they are float64.

    Returns the number of samples at which the denoiser backed off, and the number of all color samples.
    """
    stored, max_value = page.pixels, page.get_max_value()
    result = stored.astype(np.float32, copy=False) if as_float and stored.dtype != np.float64 else stored
    backed_off_count = sample_count = 0
    for channels in _select_channel_groups(page, denoiser):
        samples, target = stored[..., channels], result[..., channels]
        is_missing = _find_missing_samples(page, samples)
        levels = None if denoiser.normalizes_by_noise else estimate_page_levels(page, channels)
        working, integer_limits = _mask_missing_samples(samples, is_missing) if is_missing.any() else target, None
        if target.dtype.kind != "f" and (max_value or working is not target):
            limits = np.iinfo(samples.dtype)
            integer_limits = float(limits.min), float(max_value or limits.max)
        format = FrameFormat(levels, page.mosaic_period, integer_limits)
        backed_off_count += denoiser.denoise_in_place(
            view_as_frame(working), format, stack.get_stack(channels) if stack else None
        )
        sample_count += samples.size
        if working is not target:
            with np.errstate(invalid="ignore"):
                np.copyto(target, working, "unsafe", where=~is_missing)
        if page.nodata_value is not None:
            _move_off_nodata_value(page, target, is_missing, max_value)
    page.pixels = result
    return backed_off_count, sample_count


def estimate_page_levels(page: Page, channels: slice) -> Levels:
    """Returns the stored (black, white) of a channel group, from its valid samples."""
    samples = page.pixels[..., channels]
    if samples.dtype == np.uint8:
        return 0.0, float(page.get_max_value() or 255)
    is_missing = _find_missing_samples(page, samples)
    if is_missing.any():
        return estimate_value_range(torch.from_numpy(samples[~np.broadcast_to(is_missing, samples.shape)])[None, None])
    return estimate_value_range(view_as_frame(samples))


def view_as_frame(samples: np.ndarray) -> Tensor:
    return torch.from_numpy(samples).permute(2, 0, 1)


def _select_channel_groups(page: Page, denoiser: FrameDenoiser) -> list[slice]:
    """Returns one group of all bands if the model requires their count."""
    groups = page.color_slices
    count = sum(group.stop - group.start for group in groups)
    if len(groups) > 1 and groups[-1].stop == count != 3 and denoiser.requires_channel_count(count, groups[0].stop):
        return [slice(0, count)]
    return groups


def _find_missing_samples(page: Page, samples: np.ndarray) -> np.ndarray:
    is_missing = page.match_nodata_value(samples)
    return is_missing if page.nodata_mask is None else is_missing | page.nodata_mask[..., None]


def _mask_missing_samples(samples: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Returns a copy with NaN, which the frame denoiser excludes."""
    return np.where(is_missing, np.nan, samples.astype(np.result_type(samples, np.float32)))


def _move_off_nodata_value(page: Page, samples: np.ndarray, is_missing: np.ndarray, max_value: int | None) -> None:
    """Moves valid samples that were denoised to the no-data value to the adjacent value."""
    collides = np.broadcast_to(page.match_nodata_value(samples) & ~is_missing, samples.shape)
    values = samples[collides]
    if samples.dtype.kind == "f":
        samples[collides] = np.nextafter(values, np.where(values == 0, 1, 0).astype(samples.dtype))
    else:
        samples[collides] = np.where(values < (max_value or np.iinfo(samples.dtype).max), values + 1, values - 1)
