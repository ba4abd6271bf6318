"""A `Denoiser` around a user's module, whose channel count, stride and receptive field are measured by running it."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdenoise.images.errors import is_out_of_memory
from fastdenoise.models.denoiser import Denoiser

# For each candidate stride, in ascending order, a probe size that is a multiple of no larger candidate.
_PROBE_SIDES = {1: 67, 2: 74, 3: 69, 4: 68, 6: 66, 8: 88, 12: 60, 16: 80, 24: 120, 32: 160, 48: 48, 64: 64}
_PROBE_SIDES |= {96: 96, 128: 128, 256: 256}
_MAX_PERIOD = 64
_MAX_RADIUS = 384

type _Function = Callable[[Tensor], Tensor]


class ModuleAdapter(Denoiser):
    """Pads the input of `module` to a multiple of `stride`. `reach` and `period` are set by `measure_tiling`."""

    bytes_per_pixel = 1500  # six float32 activations of 64 channels

    def __init__(self, module: nn.Module, channel_count: int, stride: int) -> None:
        super().__init__()
        self.module, self.channels, self.stride = module, channel_count, stride
        self._is_tileable: bool | None = None

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        padding = 0, -width % self.stride, 0, -height % self.stride
        # The module may rely on the default memory format.
        padded = (F.pad(images, padding, "replicate") if any(padding) else images).contiguous()
        output = self.module(padded)
        if not isinstance(output, Tensor) or output.shape != padded.shape:
            actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(f"model must return a tensor of its input's shape {tuple(padded.shape)}, got {actual}")
        return output[..., :height, :width]

    def measure_tiling(self, device: torch.device) -> bool:
        """Returns whether tiles give the result of the whole image: the module is local and shift-equivariant."""
        if self._is_tileable is None:
            horizontal = self._measure_axis(lambda strip: self(strip.clone()), device)
            vertical = horizontal and self._measure_axis(lambda strip: self(strip.mT.clone()).mT, device)
            self._is_tileable = vertical is not None
            if horizontal and vertical:
                self.reach, self.period = max(horizontal[0], vertical[0]), math.lcm(horizontal[1], vertical[1])
        return self._is_tileable

    def _measure_axis(self, run: _Function, device: torch.device) -> tuple[int, int] | None:
        """Returns (radius, period) along the last axis, or None if either exceeds its maximum."""
        side = math.lcm(self.stride, _MAX_PERIOD)
        start = side * (_MAX_RADIUS // side + 1)
        strip = _create_probe((1, self.channels, side, 2 * start + side), device)
        perturbed = strip.clone()
        perturbed[..., start : start + side] = 2 - 3 * strip[..., start : start + side]
        try:
            expected = run(strip)
            is_changed = (run(perturbed) != expected).flatten(0, 2).any(dim=0).cpu()
            changed = [start, start + side - 1, *is_changed.nonzero().flatten().tolist()]
            radius = max(start - min(changed), max(changed) - (start + side - 1))
            interior = slice(radius, -radius or None)
            for period in range(self.stride, side + 1, self.stride) if radius <= _MAX_RADIUS else ():
                if side % period == 0 and torch.allclose(
                    run(strip[..., period:])[..., interior], expected[..., period:][..., interior], 1e-5, 1e-5
                ):
                    return radius, period
        except Exception as error:  # a module for one fixed size rejects the strip with an error of its own
            if is_out_of_memory(error):
                raise
        return None


def adapt_module(module: nn.Module, channel_count: int, device: torch.device) -> ModuleAdapter | None:
    """Returns an adapter with the smallest stride at which `module` accepts `channel_count` channels, or None."""
    unpadded = ModuleAdapter(module, channel_count, 1)
    for stride, side in _PROBE_SIDES.items():
        try:
            unpadded(_create_probe((1, channel_count, side, side), device))
        except Exception as error:  # modules reject a shape with any exception type
            if is_out_of_memory(error):
                raise
        else:
            return ModuleAdapter(module, channel_count, stride)
    return None


def _create_probe(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(device)
