"""The architecture of the models that `adapt` and `train built-in` saved in release 0.3.0."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fastdenoise.models.bases import apply_block_dct, get_opponent_basis, mix_channels, view_blocks
from fastdenoise.models.block_features import BAND_COUNT, BLOCK_SIDE, create_band_averages
from fastdenoise.models.denoiser import Denoiser
from fastdenoise.models.unet import FastUNet, Modulation

_HEADS, _HEAD_WIDTH, _WIDTH = 8, 16, 128
# Keeps the survey from switching the U-Net off before that has been trained.
_OUTPUT_SCALE = 0.1


class NoiseSurvey(nn.Module):
    """Pools the DCT band powers of 16×16 blocks by attention, into a noise embedding of shape (N, `outputs`)."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.bands: Tensor
        self.register_buffer("bands", create_band_averages(), persistent=False)
        self.describe = nn.Sequential(
            nn.Linear(3 * BAND_COUNT + 3, _WIDTH),
            nn.SiLU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.SiLU(),
            nn.Linear(_WIDTH, _HEADS * (_HEAD_WIDTH + 1)),
        )
        last = nn.Linear(_WIDTH, outputs)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.conclude = nn.Sequential(
            nn.Linear(_HEADS * _HEAD_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), last
        )

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            blocks = view_blocks(
                mix_channels(get_opponent_basis(3, images.device), images.to(self.bands.dtype)), BLOCK_SIDE
            )
            cosines = apply_block_dct(blocks).flatten(2, 3).flatten(3).transpose(1, 2)  # (N, blocks, 3, BLOCK_SIDE²)
            log_power = (cosines.square() @ self.bands + 1e-7).log().flatten(2)
            features = torch.cat([(log_power + 9) / 3, cosines[..., 0] * (2 / BLOCK_SIDE)], dim=2)
            heads = self.describe(features).unflatten(2, (_HEADS, -1))
            # Bounded, so that a few outlier blocks in a large photo cannot dominate.
            attention = (4 * heads[..., :1].tanh()).softmax(dim=1)
            return _OUTPUT_SCALE * self.conclude((attention * heads[..., 1:]).sum(1).flatten(1))


class BlindUNet(Denoiser):
    """A color `FastUNet` that first surveys the noise of the whole image.

    Texture and noise often look alike up close; the flat parts of the same image tell them apart. An image
    under 16 pixels on a side shows too little to tell, and comes back as it is.
    """

    channels = 3

    def __init__(self, widths: Sequence[int] = (48, 64, 96, 128)) -> None:
        super().__init__()
        self.unet = FastUNet(3, widths)
        self.settings = {"widths": self.unet.settings["widths"]}
        self.period, self.reach = self.unet.period, self.unet.reach
        self.sections = [1, widths[0], 4 * self.channels, *widths]
        self.survey = NoiseSurvey(sum(self.sections))

    def compute_modulation(self, images: Tensor) -> Modulation:
        gain_logit, first, last, *shifts = self.survey(images)[..., None, None].split(self.sections, dim=1)
        # Enlarging the input and shrinking the output alike lets one set of weights serve every noise level.
        gain = (1 + 2.5 * (2 * gain_logit).tanh()).exp()
        return Modulation(gain * first.tanh().exp(), shifts, 2 * last.sigmoid() / gain)

    def forward(self, noisy: Tensor) -> Tensor:
        return noisy.clone() if min(noisy.shape[-2:]) < BLOCK_SIDE else self.unet(noisy, self.compute_modulation(noisy))

    def for_image(self, sample: Tensor) -> Callable[[Tensor], Tensor]:
        if min(sample.shape[2:]) < BLOCK_SIDE:
            return torch.clone
        return functools.partial(self.unet, modulation=self.compute_modulation(torch.cat(sample.unbind(), dim=1)[None]))
