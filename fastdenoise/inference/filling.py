"""Detection of models that fill in dropped, impulse or text pixels. Model files do not record their training."""

import torch
from torch import Tensor

from fastdenoise.models.denoiser import Denoiser

_PROBE_SIDE = 48
_BACKGROUNDS = 0.3, 0.7
_SCATTERED_RATIOS, _STROKE_RATIO = (0.2, 0.5), 0.2
_MAX_REMAINING_BIAS = 0.85


def is_filling_model(network: Denoiser, device: torch.device) -> bool:
    """Whether `network` replaces outliers by the background. A model for zero-mean noise keeps their mean instead."""
    generator = torch.Generator().manual_seed(0)

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    ranks = sample_uniform(_PROBE_SIDE, _PROBE_SIDE)
    is_start = sample_uniform(_PROBE_SIDE, _PROBE_SIDE) < _STROKE_RATIO / 9
    is_stroke = torch.stack([is_start.roll(step, axis) for step in range(5) for axis in (0, 1)]).any(dim=0)
    colors = sample_uniform(network.channels, _PROBE_SIDE, _PROBE_SIDE)

    def restores_background(background: float, is_corrupted: Tensor, replacement: Tensor) -> bool:
        probe = torch.where(is_corrupted, replacement, background)[None].to(device)
        corruption = probe - background
        output = network(probe)
        # The second comparison rules out a model that merely shifts every value. Random colors need none, since they
        # bias the two backgrounds in opposite directions, and an impulse model may be poor on a clean image.
        baseline = background if replacement is colors else network(torch.full_like(probe, background))
        errors = torch.cat([output - background, output - baseline, corruption])
        *biases, input_bias = errors.mean((2, 3)).norm(dim=1).tolist()
        is_closer = bool(errors[0].square().mean() < corruption.square().mean())
        return is_closer and max(biases) < _MAX_REMAINING_BIAS * input_bias

    probes = [(ranks < ratio, [values] * 2) for ratio in _SCATTERED_RATIOS for values in (0 * colors, colors)]
    probes.append((is_stroke, [torch.full_like(colors, float(background < 0.5)) for background in _BACKGROUNDS]))
    saturated = (torch.arange(network.channels, device="cpu") % 2)[:, None, None] * torch.ones_like(colors)
    probes.append((is_stroke, [saturated] * 2))
    return any(all(map(restores_background, _BACKGROUNDS, [mask] * 2, replacements)) for mask, replacements in probes)
