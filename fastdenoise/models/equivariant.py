"""The built-in model's architecture: a U-Net that sees only local differences, in multiples of the local noise."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdenoise.conv import Conv3x3, conv3x3, pixel_shuffle
from fastdenoise.models.block_features import BLOCK_SIDE, POWER_FLOOR, invert_unit, measure_blocks
from fastdenoise.models.noise_profile import EMBEDDING_WIDTH, NoiseProfile, NoiseProfiler
from fastdenoise.models.pyramid import Band, apply_binomial_filter, average_cells, build_pyramid, copy_cells
from fastdenoise.models.unet import ResidualUNet, validate_widths

_INPUT_GAIN, _OUTPUT_GAIN = 0.25, 2.0
_MAX_CONTRAST = 4.0  # the root mean square of the input, in multiples of the noise
_MAX_DETAIL = 1e9  # in units; its square is finite
_LOCAL_WIDTH, _LOCAL_LEVEL_COUNT = 16, 3
_MODULATION_GAIN = 0.2  # Adam would otherwise change the modulation faster than the U-Net can follow


class Prediction(NamedTuple):
    denoised: Tensor
    log_sigma: Tensor
    """(N, 3, H / 2, W / 2): the logarithm of the estimated noise level, in the profile's units."""


def _normalize_band(band: Band, variance: Tensor) -> Tensor:
    """Returns (N, 16, h, w): the detail and the noise level, divided by that level or else by a high contrast."""
    mean_variance = variance.mean(1, keepdim=True)
    contrast = apply_binomial_filter(band.power.mean(1, keepdim=True))
    gain = torch.add(mean_variance, contrast, alpha=_MAX_CONTRAST**-2).rsqrt()
    inputs = torch.cat([band.detail.flatten(1, 2), variance.sqrt(), mean_variance.sqrt()], dim=1)
    return inputs.mul_(gain)


class EquivariantUNet(ResidualUNet):
    """A blind color denoiser for which `model(a * x + b)` is `a * model(x) + b`, for `a > 0`.

    It estimates the noise level of each pixel from a profile of the whole image and from the pixel's surroundings.
    Its input is bounded in multiples of that level, so the correction is too, at any contrast. An image under 16
    pixels on a side comes back as it is.

    Args:
        widths: the number of features at each level; each level has half the resolution of the one before.
    """

    bytes_per_pixel = 200

    def __init__(self, widths: Sequence[int] = (32, 64, 80, 96)) -> None:
        super().__init__(3, "none")
        widths = validate_widths(widths)
        self.settings = {"widths": widths}
        self.period = max(2 ** len(widths), BLOCK_SIDE)
        self.reach = 7 * self.period + 32
        self.profiler = NoiseProfiler()
        self._modulation_sizes = [_LOCAL_WIDTH, 12, *widths, *widths]
        self.modulator = nn.Linear(EMBEDDING_WIDTH, sum(self._modulation_sizes))
        self.local_hidden, self.local_output = Conv3x3(12, _LOCAL_WIDTH), Conv3x3(_LOCAL_WIDTH, 3)
        for parameter in *self.modulator.parameters(), *self.local_output.parameters():
            nn.init.zeros_(parameter)
        self.head = nn.Conv2d(12, widths[0], 3, padding=1)
        self.level_head = nn.Conv2d(4, widths[0], 3, padding=1, bias=False)
        self.coarse_heads = nn.ModuleList(nn.Conv2d(16, width, 3, padding=1, bias=False) for width in widths[1:])
        self._add_levels(widths, "none", gated=True)
        self._add_tail_and_bases(widths[0])

    def measure_profile(self, images: Tensor) -> NoiseProfile:
        with torch.autocast(images.device.type, enabled=False):
            return self.profiler(measure_blocks(images))

    def forward(self, noisy: Tensor, profile: NoiseProfile | None = None) -> Tensor:
        """`profile` is by default that of `noisy`."""
        self._check_input(noisy)
        if min(noisy.shape[2:]) < BLOCK_SIDE:
            return noisy.clone()
        return self.predict(noisy, profile or self.measure_profile(noisy)).denoised

    def for_image(self, sample: Tensor) -> Callable[[Tensor], Tensor]:
        if min(sample.shape[2:]) < BLOCK_SIDE:
            return torch.clone
        return functools.partial(self, profile=self.measure_profile(torch.cat(sample.unbind(), dim=1)[None]))

    def predict(self, noisy: Tensor, profile: NoiseProfile) -> Prediction:
        height, width = noisy.shape[2:]
        padding = 0, -width % self.period, 0, -height % self.period
        cells = copy_cells(F.pad(noisy, padding, "reflect") if any(padding) else noisy)
        cells.sub_(profile.black[..., None]).mul_(invert_unit(profile.unit)[..., None]).clamp_(
            -_MAX_DETAIL, _MAX_DETAIL
        )
        level_count = len(self.descent)
        bands = build_pyramid(cells, max(level_count, _LOCAL_LEVEL_COUNT))
        modulation = (_MODULATION_GAIN * self.modulator(profile.embedding)).tanh()[..., None, None]
        local_shift, last_gain, *terms = modulation.split(self._modulation_sizes, dim=1)
        gains, shifts = terms[:level_count], terms[level_count:]
        log_sigma = self._estimate_log_sigma(bands, profile, local_shift)
        sigma, (weights, tail) = log_sigma.exp(), self._fold_all_bases()
        variances = [sigma.square()]
        while len(variances) < level_count:
            variances.append(average_cells(variances[-1]))

        def add_input(level: int, features: Tensor | None) -> Tensor:
            input = _normalize_band(bands[level], variances[level])
            shift = shifts[level] if level else shifts[0] + cast(Tensor, self.head.bias)[:, None, None]
            return _convolve_modulated(input, weights[level], gains[level].exp(), shift, features)

        features = self._run_levels(add_input(0, None), add_input)
        # Padded to 16 outputs, because the kernel stages pixels narrower than a vector in a copy.
        gain = F.pad(_OUTPUT_GAIN * profile.unit * last_gain.exp(), (0, 0, 0, 0, 0, 4))
        noise = _convolve_modulated(features, F.pad(tail, (0, 0, 0, 0, 0, 0, 0, 4)), gain, torch.zeros_like(gain))
        noise = noise[:, :12].to(sigma.dtype, memory_format=torch.contiguous_format, copy=True).unflatten(1, (3, 4))
        noise = pixel_shuffle(noise.mul_(sigma[:, :, None]).flatten(1, 2))
        return Prediction(noisy - noise[..., :height, :width], log_sigma)

    def _fold_all_bases(self) -> tuple[list[Tensor], Tensor]:
        """Returns the weight for the input of each level, and that of `tail`."""
        head, tail = self._fold_bases()
        mixing = torch.block_diag(2 * _INPUT_GAIN * self.tail_basis, torch.eye(4, device=tail.device))
        coarse = [torch.einsum("oihw,ij->ojhw", layer.weight, mixing) for layer in self.coarse_heads]
        return [torch.cat([_INPUT_GAIN * head, self.level_head.weight], dim=1), *coarse], tail

    def _estimate_log_sigma(self, bands: Sequence[Band], profile: NoiseProfile, shift: Tensor) -> Tensor:
        """Returns the profile's level for each brightness, corrected by the power in the 8×8 cells around it."""
        log_sigma = profile.look_up_log_sigma(bands[0].background)
        # In training, the curve must not learn to serve as a mere input of the correction.
        expected = log_sigma.detach() if self.training else log_sigma
        top_left, top_right, bottom_left, bottom_right = bands[0].detail.unbind(2)
        diagonal_power = (top_left + bottom_right).sub_(top_right).sub_(bottom_left).square_().div_(4)
        diagonal_power, fine_power, expected = (
            average_cells(average_cells(values)) for values in (diagonal_power, bands[0].power, expected)
        )
        powers = torch.cat([diagonal_power, fine_power, average_cells(bands[1].power), bands[2].power], dim=1)
        ratios = ((powers + POWER_FLOOR).log() / 2 - expected.repeat(1, 4, 1, 1)).clamp(-3, 5) / 2
        correction = self.local_output(F.silu(self.local_hidden(ratios) + shift)).contiguous()
        return log_sigma + F.interpolate(3 * (correction / 3).tanh(), scale_factor=4.0, mode="bilinear")


def _convolve_modulated(
    input: Tensor, weight: Tensor, gain: Tensor, shift: Tensor, residual: Tensor | None = None
) -> Tensor:
    """Returns `conv3x3(input, weight) * gain + shift + residual`, for `gain` and `shift` (N, outputs, 1, 1)."""
    if len(gain) == 1:  # saves two passes over the output
        return conv3x3(input, weight * gain[0, :, None], shift.flatten(), residual=residual)
    return torch.addcmul(shift if residual is None else shift + residual, conv3x3(input, weight), gain)
