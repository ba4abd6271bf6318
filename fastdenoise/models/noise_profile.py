"""The network that describes an image's noise: its level as a curve of brightness, and an embedding of the rest."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastdenoise.models.block_features import FEATURE_COUNT, BlockFeatures, compress_brightness

EMBEDDING_WIDTH = 96
_WIDTH, _HEAD_COUNT, _HEAD_WIDTH = 96, 4, 12
# The curve's knots are evenly spaced in compressed brightness.
_KNOT_COUNT, _FIRST_KNOT, _KNOT_SPACING = 20, -0.5, 0.4
_BANDWIDTHS = 0.15, 0.3, 0.6, 1.5  # of each head, in compressed brightness
_MAX_LOGIT = 5.0  # so that a few outlier blocks in a large image cannot outweigh the rest
_MAX_LOG_SIGMA = 8.0


class NoiseProfile(NamedTuple):
    """Of N color images. `black` and `unit` are those of `BlockFeatures`."""

    black: Tensor
    unit: Tensor
    curve: Tensor
    """(N, 3, knots): the logarithm of the noise's standard deviation, in units."""
    embedding: Tensor
    """(N, EMBEDDING_WIDTH)."""

    def look_up_log_sigma(self, units_above_black: Tensor) -> Tensor:
        """Interpolates each channel's curve at (N, 3, H, W)."""
        position = compress_brightness(units_above_black).flatten(2).sub(_FIRST_KNOT).div_(_KNOT_SPACING)
        index = position.nan_to_num_().clamp_(0, _KNOT_COUNT - 1.001).long()
        slopes = self.curve.diff(dim=2).gather(2, index)
        return self.curve.gather(2, index).addcmul_(slopes, position.frac_()).view(units_above_black.shape)


def _create_perceptron(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


class NoiseProfiler(nn.Module):
    """Pools the features of an image's blocks by attention. It learns which blocks show noise rather than texture."""

    def __init__(self) -> None:
        super().__init__()
        pooled_width = _HEAD_COUNT * _HEAD_WIDTH
        self.encoder = _create_perceptron(FEATURE_COUNT, _WIDTH, _WIDTH, pooled_width - _HEAD_COUNT)
        self.embedder = _create_perceptron(3 * pooled_width, 128, EMBEDDING_WIDTH)
        self.curve_decoder = _create_perceptron(2 * pooled_width + EMBEDDING_WIDTH, 64, 64, 1)

    def forward(self, blocks: BlockFeatures) -> NoiseProfile:
        # N images, 3 channels, H heads, K knots and B blocks.
        encoded = self.encoder(blocks.values).unflatten(3, (_HEAD_COUNT, -1)).transpose(2, 3)
        log_sigma, brightness = (
            x[:, :, None, :, None].expand_as(encoded[..., :1]) for x in (blocks.log_sigma, blocks.brightness)
        )
        values = torch.cat([log_sigma, brightness, encoded[..., 1:]], dim=4)
        logits = _MAX_LOGIT * (encoded[..., 0] - log_sigma[..., 0] / 3).tanh() - 1e3 * ~blocks.is_variable[:, :, None]
        overall = (logits.softmax(3)[..., None, :] @ values).flatten(2)  # (N, 3, H × width)
        embedding = self.embedder(overall.flatten(1))

        knots = (
            _FIRST_KNOT + _KNOT_SPACING * torch.arange(_KNOT_COUNT, dtype=values.dtype, device=values.device)[:, None]
        )
        distances = (blocks.brightness[:, :, None] - knots).abs()  # (N, 3, K, B)
        penalties = torch.stack([distances / bandwidth for bandwidth in _BANDWIDTHS], dim=2)
        logits = logits[..., None, :] - penalties
        # Subnormal weights would slow a CPU down many times.
        weights = logits.maximum(logits.detach().amax(4, keepdim=True) - 20).softmax(4)
        nearby = (weights @ values).transpose(2, 3)  # (N, 3, K, H, width)
        nearby = torch.cat([nearby[..., :1], (nearby[..., 1:2] - knots[..., None]) / 2, nearby[..., 2:]], dim=4)
        context = torch.cat([overall, embedding[:, None].expand(-1, 3, -1)], dim=2)[:, :, None]
        correction = self.curve_decoder(torch.cat([nearby.flatten(3), context.expand(-1, -1, _KNOT_COUNT, -1)], dim=3))
        curve = _MAX_LOG_SIGMA * ((nearby[..., 0].mean(3) + correction[..., 0]) / _MAX_LOG_SIGMA).tanh()
        is_constant = ~blocks.is_variable.any(2, keepdim=True)
        return NoiseProfile(blocks.black, blocks.unit, curve.masked_fill(is_constant, -_MAX_LOG_SIGMA), embedding)
