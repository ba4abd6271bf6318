"""A network that fills in dropped pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdenoise._checks import validate_integer
from fastdenoise.conv import conv3x3, pixel_shuffle, pixel_unshuffle
from fastdenoise.models.normalization import Norm
from fastdenoise.models.unet import FEATURE_GAIN, HalfResolutionNetwork, create_block

_FILL_RADIUS = 3
_WIDTH = 48
# Of the 12 features for each pixel of a 2×2 cell, this many are zeroed if it is missing, and as many if it is present.
_GATED_FEATURE_COUNT = 3


def _interpolate_missing(images: Tensor, is_missing: Tensor) -> Tensor:
    """Fills missing pixels by inverse distance weighting, and appends a channel that is 1 at the others."""
    planes = torch.cat([images, ~is_missing], dim=1).contiguous(memory_format=torch.channels_last)
    squares = torch.arange(-_FILL_RADIUS, _FILL_RADIUS + 1, dtype=planes.dtype, device=planes.device).square()
    kernel = (squares + squares[:, None]).clamp_min(1).pow(-2.5).expand(planes.shape[1], 1, -1, -1)
    with torch.autocast(planes.device.type, enabled=False):
        sums = F.conv2d(planes, kernel, padding=_FILL_RADIUS, groups=planes.shape[1])
    means = (sums[:, :-1] + 0.5e-6) / (sums[:, -1:] + 1e-6)  # mid-gray where no neighbor is present
    return torch.cat([means.where(is_missing, images), planes[:, -1:]], dim=1)


def _create_gate(is_present: Tensor) -> Tensor:
    """Expands the mask (N, 4, h, w) of each cell's pixels to a factor for each feature."""
    gates = [1 - is_present, is_present] * _GATED_FEATURE_COUNT
    gates += [torch.ones_like(is_present)] * (_WIDTH // 4 - len(gates))
    return torch.cat(gates, dim=1).contiguous(memory_format=torch.channels_last)


class InpaintingNetwork(HalfResolutionNetwork):
    """Treats pixels that are 0 in every channel as missing, and returns all others unchanged.

    Residual blocks refine an interpolation. Their features are multiplied by the mask, because interpolation weights
    depend on which neighbors are present, and ReLU layers learn such products slowly.

    Args:
        channels: the number of image channels.
        depth: the number of residual blocks.
        norm: "switch" puts a `SwitchNorm2d` in each block.
    """

    inpainting = True
    period = 2

    def __init__(self, channels: int = 3, depth: int = 5, norm: Norm = "none") -> None:
        super().__init__(channels, norm)
        self.settings = {"channels": channels, "depth": validate_integer("depth", depth, 1, 64), "norm": norm}
        self.reach = 4 * (depth + 1) + 1 + _FILL_RADIUS
        self.head = nn.Conv2d(4 * channels, _WIDTH, 3, padding=1)
        self.mask_head = nn.Conv2d(4, _WIDTH, 3, padding=1, bias=False)
        self.blocks = nn.ModuleList(create_block(_WIDTH, norm) for _ in range(depth))
        self._add_tail_and_bases(_WIDTH)

    def forward(self, noisy: Tensor) -> Tensor:
        self._check_input(noisy)
        head, tail = self._fold_bases()
        is_missing = (noisy == 0).all(1, keepdim=True)
        planes = _interpolate_missing(noisy, is_missing)
        cells = pixel_unshuffle(self._center_and_pad(planes))
        x = conv3x3(cells, torch.cat([head * FEATURE_GAIN, self.mask_head.weight], dim=1), self.head.bias)
        gate = _create_gate((cells[:, -4:] > 0).to(x.dtype))
        for block in self.blocks:
            x = block(x) * gate
        error = pixel_shuffle(conv3x3(x, tail / FEATURE_GAIN))[..., : noisy.shape[2], : noisy.shape[3]]
        return planes[:, :-1] - error * is_missing
