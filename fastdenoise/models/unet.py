"""U-Nets: one sized for a CPU, and that of the Noise2Noise paper."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdenoise._checks import validate_integer
from fastdenoise.conv import Conv3x3, conv3x3, conv3x3_glu, downsample, pixel_shuffle, pixel_unshuffle, upsample
from fastdenoise.conv.reference import apply_glu
from fastdenoise.models.bases import get_cosine_basis, get_opponent_basis
from fastdenoise.models.denoiser import Denoiser
from fastdenoise.models.normalization import Norm, check_norm, freeze_statistics
from fastdenoise.norm import SwitchNorm2d

# Brings the features to about unit size. If they were much smaller, a few steps on the biases would kill the ReLUs.
FEATURE_GAIN = 8.0


class _UNet(Denoiser):
    def __init__(self, channels: int, norm: Norm) -> None:
        super().__init__()
        check_norm(norm)
        self.channels = validate_integer("channels", channels)

    def for_image(self, sample: Tensor) -> Callable[[Tensor], Tensor]:
        return freeze_statistics(sample, self)

    def _check_input(self, noisy: Tensor) -> None:
        if noisy.dim() != 4 or noisy.shape[1] != self.channels:
            raise ValueError(f"input must have shape (N, {self.channels}, H, W), got {tuple(noisy.shape)}")

    def _center_and_pad(self, noisy: Tensor) -> Tensor:
        below, right = (-size % self.period for size in noisy.shape[2:])
        centered = noisy - 0.5
        padded = F.pad(centered, (0, right, 0, below), "replicate") if below or right else centered
        return padded.contiguous(memory_format=torch.channels_last)


class Modulation(NamedTuple):
    """Factors and shifts for each image, all (N, width, 1, 1), that tell a FastUNet about the noise."""

    first_gain: Tensor
    shifts: Sequence[Tensor]  # one for each level
    last_gain: Tensor  # its width is 4 * channels


class _Block(nn.Module):
    """Pickled networks hold this name."""

    def __init__(self, width: int, norm: Norm) -> None:
        super().__init__()
        self.first = Conv3x3(width, width, bias=norm == "none")
        self.norm = SwitchNorm2d(width, activation="relu") if norm == "switch" else None
        self.second = Conv3x3(width, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x, relu=self.norm is None)
        if self.norm is not None:
            hidden = self.norm(hidden)
        return self.second(hidden, residual=x)


class _GatedBlock(nn.Module):
    """Multiplies features by the sigmoid of others, as a Wiener filter scales a coefficient by its local power."""

    def __init__(self, width: int, norm: Norm) -> None:
        super().__init__()
        self.first = Conv3x3(width, 2 * width, bias=norm == "none")
        self.norm = SwitchNorm2d(2 * width) if norm == "switch" else nn.Identity()
        self.second = Conv3x3(width, width)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.norm, nn.Identity):
            hidden = conv3x3_glu(x, self.first.weight, self.first.bias)
        else:
            hidden = apply_glu(self.norm(self.first(x)))
        return self.second(hidden, residual=x)


def create_block(width: int, norm: Norm, gated: bool = False) -> nn.Module:
    """Returns a residual block of two 3×3 convolutions."""
    return _GatedBlock(width, norm) if gated else _Block(width, norm)


def _create_whitening_basis(channels: int) -> Tensor:
    """The filters that the first layer combines: 6×6 cosines in opponent colors, as weights after pixel_unshuffle.

    Images are weak in fine detail, so those filters are made stronger, and Adam learns them as quickly as the rest.
    """
    cosines, index = get_cosine_basis(6, torch.device("cpu")), torch.arange(6, dtype=torch.float32)
    patterns = torch.kron(cosines, cosines) * (0.5 + index.hypot(index[:, None])).view(-1, 1)
    return F.pixel_unshuffle(torch.kron(get_opponent_basis(channels), patterns).view(-1, channels, 6, 6), 2).flatten(1)


class HalfResolutionNetwork(_UNet):
    """Its `head` reads 2×2 cells of pixels and its `tail` writes them, both in opponent colors."""

    head: nn.Conv2d

    def _add_tail_and_bases(self, width: int) -> None:
        """Call it last: checkpoints store optimizer state by the index of each parameter."""
        self.tail = nn.Conv2d(width, 4 * self.channels, 3, padding=1, bias=False)
        nn.init.zeros_(self.tail.weight)  # so the initial network is the identity
        with torch.device("cpu"):  # not stored, so they must be real even while a model file is loaded
            self.head_basis = nn.Buffer(_create_whitening_basis(self.channels), persistent=False)
            self.tail_basis = nn.Buffer(torch.kron(get_opponent_basis(self.channels), torch.eye(4)), persistent=False)

    def _fold_bases(self) -> tuple[Tensor, Tensor]:
        """Returns the weights of `head` and `tail` with the changes of basis, which then take no pass over pixels."""
        head = (self.head.weight.flatten(1) @ self.head_basis).view(self.head.weight.shape)
        return head, torch.einsum("oihw,oj->jihw", self.tail.weight, self.tail_basis)


class ResidualUNet(HalfResolutionNetwork):
    """Has one residual block for each level and direction, and adds the skip connections."""

    def _add_levels(self, widths: Sequence[int], norm: Norm, gated: bool) -> None:
        steps = list(itertools.pairwise(widths))
        self.descent = nn.ModuleList(create_block(width, norm, gated) for width in widths)
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in steps)
        self.up = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1, bias=False) for fine, coarse in steps)
        self.ascent = nn.ModuleList(create_block(width, norm, gated) for width in widths[:-1])

    def _run_levels(self, x: Tensor, add_input: Callable[[int, Tensor], Tensor] | None = None) -> Tensor:
        """`add_input(level, features)` returns the input of each level but the first."""
        skips = []
        for level, block in enumerate(self.descent):
            if level:
                skips.append(x)
                down = cast(nn.Conv2d, self.down[level - 1])
                x = downsample(x, down.weight, down.bias)
                x = add_input(level, x) if add_input else x
            x = block(x)
        for up, block in zip(self.up[::-1], self.ascent[::-1], strict=True):
            x = block(upsample(x, cast(nn.Conv2d, up).weight, skips.pop()))
        return x


def validate_widths(widths: Sequence[int]) -> list[int]:
    validate_integer("the number of widths", len(widths), 1, 6)
    return [validate_integer("a width", width) for width in widths]


class FastUNet(ResidualUNet):
    """A residual U-Net that works at half resolution and below, in opponent colors, and predicts the noise.

    Args:
        channels: the number of image channels.
        widths: the number of features at each level; each level has half the resolution of the one before.
        norm: "switch" puts a `SwitchNorm2d` in each block.
        gated: use gated linear units in place of ReLUs. That takes 1.5 times the arithmetic.
    """

    def __init__(
        self, channels: int = 3, widths: Sequence[int] = (40, 64, 96), norm: Norm = "none", gated: bool = False
    ) -> None:
        super().__init__(channels, norm)
        widths = validate_widths(widths)
        self.settings = {"channels": channels, "widths": widths, "norm": norm} | ({"gated": True} if gated else {})
        self.period = 2 ** len(widths)
        self.reach = 7 * self.period - 5
        self.head = nn.Conv2d(4 * channels, widths[0], 3, padding=1)
        self._add_levels(widths, norm, gated)
        self._add_tail_and_bases(widths[0])

    def forward(self, noisy: Tensor, modulation: Modulation | None = None) -> Tensor:
        self._check_input(noisy)
        head, tail = self._fold_bases()
        if not modulation:
            head, tail = head * FEATURE_GAIN, tail / FEATURE_GAIN
        x = conv3x3(pixel_unshuffle(self._center_and_pad(noisy)), head, self.head.bias)
        if modulation:
            x = torch.addcmul(modulation.shifts[0], x, modulation.first_gain)
        x = self._run_levels(x, modulation and (lambda level, features: features + modulation.shifts[level]))
        noise = conv3x3(x, tail)
        if modulation:
            noise = noise * modulation.last_gain
        return noisy - pixel_shuffle(noise)[..., : noisy.shape[2], : noisy.shape[3]]


class PaperUNet(_UNet):
    """The network of Lehtinen et al. 2018. The arguments are FastUNet's; the paper has no normalization."""

    period = 32
    reach = 158
    bytes_per_pixel = 2000

    def __init__(self, channels: int = 3, norm: Norm = "none") -> None:
        super().__init__(channels, norm)
        self.settings = {"channels": channels, "norm": norm}

        def create_stage(*widths: int) -> nn.Sequential:
            layers: list[nn.Module] = []
            for before, after in itertools.pairwise(widths):
                conv = Conv3x3(before, after)
                nn.init.kaiming_normal_(conv.weight, 0.1)
                layers += [conv, SwitchNorm2d(after)] if norm == "switch" else [conv]
                layers.append(nn.LeakyReLU(0.1))
            return nn.Sequential(*layers)

        self.descent = nn.ModuleList([create_stage(channels, 48, 48), *(create_stage(48, 48) for _ in range(4))])
        self.bottom = create_stage(48, 48)
        self.ascent = nn.ModuleList(
            [*(create_stage(width, 96, 96) for width in (96, 144, 144, 144)), create_stage(96 + channels, 64, 32)]
        )
        self.tail = Conv3x3(32, channels)

    def forward(self, noisy: Tensor) -> Tensor:
        self._check_input(noisy)
        x, skips = self._center_and_pad(noisy), []
        for stage in self.descent:
            skips.append(x)
            x = F.max_pool2d(stage(x), 2)
        x = self.bottom(x)
        for stage in self.ascent:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], dim=1))
        return self.tail(x)[..., : noisy.shape[2], : noisy.shape[3]].to(noisy.dtype) + 0.5
