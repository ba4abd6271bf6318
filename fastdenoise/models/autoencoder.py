"""Stacked sparse denoising auto-encoders over overlapping patches."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdenoise._checks import validate_integer
from fastdenoise.models.denoiser import Denoiser

# Brings a patch's contrast to where the sigmoid bends.
CONTRAST = 8.0
ACTIVITY = 0.05
_CODE_GAIN = 4.0


def compute_activity(code: Tensor) -> Tensor:
    """The sigmoid's outputs."""
    return code / _CODE_GAIN + ACTIVITY


class AutoEncoderLayer(nn.Module):
    """A sigmoid encoder and a linear decoder.

    The code is the sigmoid's output, centered on the target activity and enlarged. The next weights could absorb
    both, but Adam would spend thousands of steps on that.
    """

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(inputs, hidden), nn.Linear(hidden, inputs)
        nn.init.normal_(self.encoder.weight, std=inputs**-0.5)
        nn.init.constant_(self.encoder.bias, math.log(ACTIVITY / (1 - ACTIVITY)))

    def encode(self, x: Tensor) -> Tensor:
        return _CODE_GAIN * (self.encoder(x).sigmoid() - ACTIVITY)

    def compute_error(self, source: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Half the squared error of each reconstruction, averaged over the rows; and the code."""
        code = self.encode(source)
        return (self.decoder(code) - clean).square().sum() / (2 * len(clean)), code

    def propagate_covariance(self, code: Tensor, covariance: Tensor) -> Tensor:
        """The covariance of the code's noise, to first order, for input noise of the given covariance."""
        activity = compute_activity(code)
        slopes = _CODE_GAIN * activity * (1 - activity)
        return (slopes.T @ slopes) / len(slopes) * (self.encoder.weight @ covariance @ self.encoder.weight.T)

    def compute_marginalized_error(self, clean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """What `compute_error` would average to over noisy copies of `clean`, to first order, without drawing any."""
        error, code = self.compute_error(clean, clean)
        from_noise = self.propagate_covariance(code, covariance) * (self.decoder.weight.T @ self.decoder.weight)
        return error + from_noise.sum() / 2, code


class StackedAutoEncoder(Denoiser):
    """Denoises each `patch`×`patch` square of a gray image at multiples of `stride`, and averages them."""

    channels = 1

    def __init__(self, patch: int = 8, widths: Sequence[int] = (320, 320), stride: int = 2) -> None:
        super().__init__()
        self.patch = validate_integer("patch", patch, 2, 64)
        self.period = validate_integer("stride", stride, 1, patch)
        self.reach = patch - 1
        validate_integer("the number of widths", len(widths), 1, 8)
        widths = [validate_integer("a width", width) for width in widths]
        self.settings = {"patch": self.patch, "widths": widths, "stride": self.period}
        layers = (AutoEncoderLayer(*sizes) for sizes in itertools.pairwise([patch**2, *widths]))
        self.layers = cast(Sequence[AutoEncoderLayer], nn.ModuleList(layers))
        self.bytes_per_pixel = 16 * (max(widths) + patch**2) // self.period**2

    @staticmethod
    def center_patches(patches: Tensor) -> Tensor:
        """Rows of pixels as the first layer takes them."""
        return CONTRAST * (patches - patches.mean(-1, keepdim=True))

    def denoise_patches(self, patches: Tensor) -> Tensor:
        x = self.center_patches(patches)
        for layer in self.layers:
            x = layer.encode(x)
        # The decoders are linear, so they are one matrix.
        weight: Tensor = self.layers[0].decoder.weight
        bias: Tensor = self.layers[0].decoder.bias
        for layer in self.layers[1:]:
            weight, bias = weight @ layer.decoder.weight, bias + weight @ layer.decoder.bias
        return F.linear(x, weight, bias) / CONTRAST + patches.mean(-1, keepdim=True)

    def forward(self, noisy: Tensor) -> Tensor:
        height, width = noisy.shape[2:]
        below, right = (max(self.patch - size, (self.patch - size) % self.period) for size in (height, width))
        padded = F.pad(noisy, (0, right, 0, below), "replicate")
        patches = self.denoise_patches(F.unfold(padded, self.patch, stride=self.period).mT).mT
        total, count = (
            F.fold(values, padded.shape[2:], self.patch, stride=self.period)
            for values in (patches, torch.ones_like(patches[:1]))
        )
        return (total / count)[..., :height, :width]
