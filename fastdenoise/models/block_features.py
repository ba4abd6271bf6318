"""What the 16×16 blocks of an image say about its noise. Nothing here is learned, or depends on gain or offset."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.models.bases import apply_block_dct, view_blocks

BLOCK_SIDE = 16
_BAND_EDGES = 1.5, 2.5, 3.5, 5, 6.5, 8.5, 11, 14, 17  # in DCT indices
BAND_COUNT = len(_BAND_EDGES) + 3
FEATURE_COUNT = 3 * BAND_COUNT + 7

_BLACK_QUANTILE, _UNIT_QUANTILE = 0.02, 0.2
_BRIGHTNESS_KNEE = 4.0  # in units
POWER_FLOOR = 1e-3  # in square units
_MAX_DEVIATION = 1e6  # in units; its sixth power is finite


class BlockFeatures(NamedTuple):
    """Of N color images with B blocks each."""

    black: Tensor
    """(N, 3, 1, 1): the brightness of the darkest blocks."""
    unit: Tensor
    """(N, 1, 1, 1): the standard deviation in the flattest blocks, or 0 if all blocks are constant."""
    brightness: Tensor
    """(N, 3, B), as `compress_brightness` returns it."""
    log_sigma: Tensor
    """(N, 3, B): of each block's standard deviation, in units."""
    is_variable: Tensor
    """(N, 3, B): False for a constant block."""
    values: Tensor
    """(N, 3, B, FEATURE_COUNT)."""


def create_band_averages() -> Tensor:
    """Returns (BLOCK_SIDE², BAND_COUNT): rings of frequency, then the two axes, where row and column noise lie."""
    index = torch.arange(BLOCK_SIDE, dtype=torch.float32, device="cpu")
    u, v = (axis.flatten() for axis in torch.meshgrid(index, index, indexing="ij"))
    rings = F.one_hot(torch.bucketize(u.hypot(v), torch.tensor(_BAND_EDGES, device="cpu")))
    members = torch.column_stack([rings, (u == 0) & (v > 3), (v == 0) & (u > 3)]).float()
    members[0] = 0
    return members / members.sum(0)


@functools.cache
@torch.inference_mode(False)
def _get_weights(device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the band averages, and the average (BLOCK_SIDE²,) of all rings but the lowest two."""
    bands = create_band_averages()
    is_fine = bands[:, 2:-2].sum(1) > 0
    return bands.to(device), (is_fine / is_fine.sum()).to(device)


def invert_unit(unit: Tensor) -> Tensor:
    return unit.where(unit > 0, 1).reciprocal()


def compress_brightness(units_above_black: Tensor) -> Tensor:
    """Linear near black and logarithmic above, so that one scale covers any dynamic range."""
    return units_above_black.abs().div_(_BRIGHTNESS_KNEE).add_(1).log_().copysign_(units_above_black)


def _compute_quantile(values: Tensor, is_included: Tensor, quantile: float) -> Tensor:
    """Along the last axis. Returns 0 where nothing is included."""
    index = (quantile * is_included.sum(-1, keepdim=True)).long()
    return values.where(is_included, torch.inf).sort().values.gather(-1, index).nan_to_num(posinf=0)


def _measure_distribution(blocks: Tensor) -> list[Tensor]:
    """Returns how sparse and how skewed the fine detail of `blocks` (..., 16, 16) is: strokes, photons or neither."""
    neighbors = blocks[..., :-2, 1:-1] + blocks[..., 2:, 1:-1] + blocks[..., 1:-1, :-2] + blocks[..., 1:-1, 2:]
    detail = (blocks[..., 1:-1, 1:-1] - neighbors / 4).flatten(-2)
    squares = detail.square() + POWER_FLOOR
    power = squares.mean(-1)
    skewness = (detail * squares).mean(-1) / (power * power.sqrt())
    return [3 * (squares.sqrt().mean(-1) / power.sqrt() - 0.8), squares.log().mean(-1) / 3, skewness.clamp(-3, 3)]


def measure_spectrum(images: Tensor) -> Tensor:
    """Returns (N, 2 * BAND_COUNT): the mean power of color images in each band, of their luma and then their chroma."""
    cosines = apply_block_dct(view_blocks(images, BLOCK_SIDE).flatten(2, 3)).flatten(3)
    luma, bands = cosines.mean(1, keepdim=True), _get_weights(images.device)[0]
    return torch.cat([part.square().mean((1, 2)) @ bands for part in (luma, cosines - luma)], dim=1)


def measure_blocks(images: Tensor) -> BlockFeatures:
    """`images` is (N, 3, H, W), with sides of at least `BLOCK_SIDE`."""
    bands, fine_average = (weights.to(images.dtype) for weights in _get_weights(images.device))
    blocks = view_blocks(images, BLOCK_SIDE).flatten(2, 3)
    means = blocks.mean((3, 4))
    blocks = blocks - blocks[..., :1, :1]  # so that a constant block is exactly 0
    cosines = apply_block_dct(blocks).flatten(3)
    variance = cosines.square() @ fine_average
    is_variable = variance > 0
    sigma = variance.where(is_variable, 1).sqrt()
    unit = _compute_quantile(sigma.flatten(1), is_variable.flatten(1), _UNIT_QUANTILE)[..., None, None]
    black = _compute_quantile(means, is_variable | ~is_variable.any(2, keepdim=True), _BLACK_QUANTILE)[..., None]
    gain = invert_unit(unit)
    brightness = compress_brightness((means - black[..., 0]) * gain[..., 0])
    cosines = (cosines * gain).clamp_(-_MAX_DEVIATION, _MAX_DEVIATION)
    luma = cosines.mean(1, keepdim=True)
    power = cosines.square()
    spectra = (power, luma.square(), (cosines - luma).square())
    log_bands = [(spectrum @ bands + POWER_FLOOR).log().expand(-1, 3, -1, -1) / 3 for spectrum in spectra]
    log_sigma = (power @ fine_average + POWER_FLOOR).log() / 2
    scalars = [
        log_sigma,
        (power + POWER_FLOOR).log() @ fine_average / 3,  # a periodic pattern hardly changes it
        brightness / 2,
        brightness.mean(1, keepdim=True).expand_as(brightness) / 2,
        *_measure_distribution((blocks * gain[..., None]).clamp_(-_MAX_DEVIATION, _MAX_DEVIATION)),
    ]
    values = torch.cat([*log_bands, torch.stack(scalars, dim=3)], dim=3).clamp_(-6, 6)
    return BlockFeatures(black, unit, brightness, log_sigma, is_variable, values)
