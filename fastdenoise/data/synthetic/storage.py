"""What storing a batch of images does to it: clipping, quantization and JPEG compression."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.data.synthetic.parameters import ParameterSampler
from fastdenoise.models.bases import apply_block_dct, mix_channels, view_blocks


def quantize_to_8_bits(images: Tensor) -> Tensor:
    return (images.clamp(0, 1) * 255).round() / 255


def convert_to_gray(is_gray: Tensor, images: Tensor) -> Tensor:
    return torch.where(is_gray, images.mean(1, keepdim=True), images)


def compute_clipping_bias(distance: Tensor, sigma: Tensor) -> Tensor:
    """Returns how far a limit at `distance` shifts the mean of Gaussian noise."""
    z = (distance / sigma).clamp_max(5)
    return sigma * ((-z.square() / 2).exp() / math.sqrt(2 * math.pi) - z * torch.special.ndtr(-z))


def compute_clipped_mean(clean: Tensor, sigma: Tensor) -> Tensor:
    """Returns the mean of many shots clipped to [0, 1]. With `clean` as the target, shadows would come out darker."""
    return (clean + compute_clipping_bias(clean, sigma) - compute_clipping_bias(1 - clean, sigma)).clamp(0, 1)


@functools.cache
def _get_ycbcr_matrices(device: torch.device) -> tuple[Tensor, Tensor]:
    """To YCbCr and back."""
    luma, (red, _, blue) = torch.tensor([0.299, 0.587, 0.114]), torch.eye(3)
    matrix = torch.stack([luma, (blue - luma) / 1.772, (red - luma) / 1.402])
    return matrix.to(device), matrix.inverse().to(device)


def _quantize_blocks(planes: Tensor, steps: Tensor) -> Tensor:
    cosines = apply_block_dct(view_blocks(planes, 8))
    steps = steps.round().clamp_min(1)[:, :, None, None] / 255
    return apply_block_dct((cosines / steps).round() * steps, inverse=True).transpose(3, 4).reshape(planes.shape)


def simulate_jpeg(images: Tensor, quantization_scale: Tensor, probability: float) -> Tensor:
    """Compresses each image with `probability`, with random tables. Sides are multiples of 16.

    A `quantization_scale` of 0.1 is about quality 95, and 0.5 about quality 75.
    """
    sampler, (forward, backward) = ParameterSampler.for_batch(images), _get_ycbcr_matrices(images.device)
    index = torch.arange(8, device=images.device)
    frequency = index + index[:, None]
    luma, chroma = mix_channels(forward, images).split([1, 2], dim=1)
    luma = _quantize_blocks(luma, quantization_scale * (10 + sampler.uniform(2.5, 5) * frequency**1.3).clamp_max(110))
    chroma_steps = quantization_scale * (15 + sampler.uniform(3, 8) * frequency**1.6).clamp_max(99)
    # Cameras halve the chroma across, and most software in both directions; an editor may keep all of it.
    subsampling = ((1, 2), (2, 2), (2, 1), (1, 1))[int(torch.randint(4, ()))]
    small = _quantize_blocks(F.avg_pool2d(chroma, subsampling), chroma_steps)
    decoded = mix_channels(backward, torch.cat([luma, F.interpolate(small, luma.shape[2:], mode="bilinear")], dim=1))
    return torch.where(sampler.bernoulli(probability), decoded, images)
