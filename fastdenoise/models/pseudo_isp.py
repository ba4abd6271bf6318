"""Pseudo-ISP (Cao et al. 2021): a camera's noise, learnt from its photos."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdenoise.functional as FD
from fastdenoise._checks import validate_integer
from fastdenoise.conv import Conv3x3
from fastdenoise.devices import use_full_precision
from fastdenoise.models import spectra
from fastdenoise.models.noise_power import MAX_NOISE_PER_REMOVED, rank_by_flatness
from fastdenoise.noise.checks import check_image
from fastdenoise.noise.integers import convert_from_storage, convert_to_storage
from fastdenoise.noise.samples import transform_sample

Size = Literal["cpu", "paper"]
# The hidden widths of the networks to raw, to sRGB, and for the noise level.
_WIDTHS = {"cpu": ([16], [24, 24], [16, 16]), "paper": ([128] * 5, [128] * 5, [128] * 4)}
_LEVEL_WEIGHT = 0.1 / 3
_TYPICAL_LEVEL = 0.02
_GAINS = 0.9, 1.11
_UNMOSAICED_WEIGHT = 0.3


class _Correction(nn.ModuleList):
    """3×3 convolutions with ReLUs between them, which start by giving 0."""

    def __init__(self, *widths: int) -> None:
        super().__init__(Conv3x3(*pair) for pair in itertools.pairwise(widths))
        for parameter in self[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        x = x - 0.5
        for depth, conv in enumerate(self, 1):
            x = conv(x, relu=depth < len(self))
        return x


def _upsample(planes: Tensor) -> Tensor:
    return F.interpolate(planes, scale_factor=2.0, mode="bilinear")


class PseudoISP(nn.Module):
    """Adds one camera's noise to clean images (..., C, H, W) in [0, 1], with 1 or 3 channels and of any size.

    Create one with `fit_pseudo_isp`. Every call, and every image in it, gets a fresh draw. It also takes uint8,
    uint16 and torchvision samples.

    Args:
        size: "paper" for the paper's networks, or "cpu" for narrow ones that are fitted in seconds.
        draws: the number of independent results. Above 1, they lie along a new first axis.

    Raises:
        ValueError: if `size` is unknown, or from a call whose images have another number of channels.
    """

    def __init__(self, size: Size = "cpu", *, draws: int = 1) -> None:
        super().__init__()
        if size not in _WIDTHS:
            raise ValueError(f"size must be 'cpu' or 'paper', got {size!r}")
        self.settings: dict[str, Any] = {"size": size}
        self.draws = draws
        to_raw, to_srgb, level = _WIDTHS[size]
        self.to_raw_net, self.to_srgb_net = _Correction(3, *to_raw, 3), _Correction(4, *to_srgb, 12)
        layers = [nn.Linear(*pair) for pair in itertools.pairwise([4, *level, 4])]  # 1×1 convolutions
        self.level_net = nn.Sequential(*(part for layer in layers[:-1] for part in (layer, nn.ReLU())), layers[-1])
        self.shaping: Tensor
        self.register_buffer("shaping", torch.zeros(3, 3, spectra.PATCH_SIZE, spectra.PATCH_SIZE))
        self.shaping[..., spectra.PATCH_SIZE // 2, spectra.PATCH_SIZE // 2] = torch.eye(3)

    @property
    def draws(self) -> int:
        return self.settings.get("draws", 1)

    @draws.setter
    def draws(self, count: int) -> None:
        """Model files and checkpoints hold `settings`, and omit the default."""
        count = validate_integer("draws", count)
        self.settings = {"size": self.settings["size"], **({"draws": count} if count > 1 else {})}

    def to_raw(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) with even sides, as the four planes of an RGGB mosaic."""
        planes = F.pixel_unshuffle(images + self.to_raw_net(images), 2)
        return torch.cat([planes[:, :1], planes[:, 5:7], planes[:, 11:]], dim=1)

    def to_srgb(self, raw: Tensor) -> Tensor:
        red, green, other_green, blue = raw.unbind(1)
        interpolated = _upsample(torch.stack([red, (green + other_green) / 2, blue], dim=1))
        return interpolated + F.pixel_shuffle(self.to_srgb_net(raw), 2)

    def noise_level(self, raw: Tensor) -> Tensor:
        return _TYPICAL_LEVEL * F.softplus(self.level_net(4 * raw.movedim(1, -1) - 2)).movedim(-1, 1)

    def loss(self, noisy: Tensor, estimate: Tensor) -> Tensor:
        """The paper's loss on crops (N, 3, H, W), with even sides, of a photo and of a denoiser's estimate of it."""
        both = torch.cat([noisy, estimate])
        raw = self.to_raw(both)
        raw_noisy, raw_estimate = raw.chunk(2)
        level = math.sqrt(math.pi / 2) * (raw_noisy - raw_estimate).abs()
        return 2 * F.mse_loss(self.to_srgb(raw), both) + _LEVEL_WEIGHT * F.mse_loss(
            self.noise_level(raw_estimate), level
        )

    def paper_synthesis(self, clean: Tensor) -> Tensor:
        """The noisy images as the paper makes them, for (N, 3, H, W) with even sides."""
        with use_full_precision(clean.device):
            raw = self.to_raw(clean)
            return self.to_srgb(FD.gaussian_noise(raw, self.noise_level(raw) * self._draw_gains(clean)))

    def _draw_gains(self, clean: Tensor) -> Tensor:
        return clean.new_empty(len(clean), 1, 1, 1).uniform_(*_GAINS)

    def _draw_unshaped_noise(self, clean: Tensor, draws: int = 1) -> Tensor:
        """(draws * N, 3, H, W). Only the network to sRGB runs once for each draw."""
        raw = self.to_raw(clean)
        level = self.noise_level(raw)
        noisy = self.to_srgb(FD.gaussian_noise(raw, level, draws=draws).flatten(0, -4))
        # The difference leaves out what the mosaic does to the image itself.
        noise = noisy.unflatten(0, (draws, -1)) - self.to_srgb(raw)
        # A mosaic holds a third of the values, too few for noise that is fine in every color.
        return FD.gaussian_noise(noise, _UNMOSAICED_WEIGHT * _upsample(level.mean(1, keepdim=True))).flatten(0, 1)

    @torch.no_grad()
    def match_spectrum(self, pairs: Sequence[Tensor]) -> None:
        """Sets the last filter so that, on the photos' flat regions, our noise has their spectrum and colors.

        That is measured on the photos themselves, so it includes what the denoiser missed. Each pair is a photo and
        its estimate, (2, 3, H, W), with even sides of at least 32.
        """
        flat_patches, residuals, synthetic = [], [], []
        for pair in pairs:
            noisy, estimate = map(spectra.extract_detrended_patches, pair)
            indices = rank_by_flatness(noisy, estimate)[0]
            flat_patches.append(noisy[indices])
            residuals.append((noisy[indices] - estimate[indices]).square().mean((1, 2, 3)))
            draws = self._draw_unshaped_noise(pair[1].expand(2, -1, -1, -1))
            synthetic += [spectra.extract_detrended_patches(noise)[indices] for noise in draws]
        flat = torch.cat(flat_patches)
        # Where even the flattest regions have far more power than was removed, they are texture.
        max_ratio = MAX_NOISE_PER_REMOVED**2 * torch.cat(residuals).mean() / (flat.square().mean() + 1e-20)
        target = spectra.compute_spectrum(flat) * max_ratio.clamp_max(1)
        self.shaping.copy_(spectra.compute_matching_filter(spectra.compute_spectrum(torch.cat(synthetic)), target))

    @torch.no_grad()
    def draw_unit_gain_noise(self, clean: Tensor, draws: int = 1) -> Tensor:
        """(draws * N, 3, H, W), for (N, 3, H, W) with even sides of at least 32."""
        return spectra.apply_filter(self.shaping, self._draw_unshaped_noise(clean.clamp(0, 1), draws))

    def noise(self, clean: Tensor, *, draws: int | None = None) -> Tensor:
        """The noise that `forward` adds. For an integer image it is float32, with white at 1."""
        check_image("clean", clean)
        if clean.dim() < 3 or clean.shape[-3] not in (1, 3):
            raise ValueError(f"clean must have shape (..., 1 or 3, H, W), got {tuple(clean.shape)}")
        draws = self.draws if draws is None else validate_integer("draws", draws)
        clean = clean if clean.is_floating_point() else convert_from_storage(clean)
        shape = (draws, *clean.shape) if draws > 1 else clean.shape
        if not clean.numel():
            return clean.new_zeros(shape)
        channel_count, height, width = clean.shape[-3:]
        images = clean.detach().reshape(-1, channel_count, height, width).expand(-1, 3, -1, -1).to(self.shaping.dtype)
        bottom, right = (max(spectra.PATCH_SIZE - size, size % 2) for size in (height, width))
        with torch.no_grad(), use_full_precision(clean.device):
            images = F.pad(images, (0, right, 0, bottom), "replicate")
            noise = self.draw_unit_gain_noise(images, draws)
            noise = noise.unflatten(0, (draws, -1)) * self._draw_gains(images)  # an image's draws share its gain
        noise = noise[..., :height, :width]
        return (noise if channel_count == 3 else noise.mean(-3)).reshape(shape).to(clean.dtype)

    def forward(self, clean: Any, *others: Any, draws: int | None = None) -> Any:
        """Adds noise to the images of a sample. `draws` overrides the module's for this call."""

        def add_noise(images: Tensor, is_video: bool) -> Tensor:
            noise = self.noise(images, draws=draws)
            if images.is_floating_point():
                return images + noise
            return convert_to_storage(convert_from_storage(images) + noise, images.dtype)

        return transform_sample(add_noise, clean, others)
