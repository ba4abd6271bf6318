"""What inference and storage need to know about a denoising network."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn


class Denoiser(nn.Module):
    """Maps noisy images (N, channels, H, W) of any size, with white at 1, to clean ones."""

    channels: int
    """An RGB model also serves grayscale, given as three equal channels. One of 4 also serves Bayer mosaics, packed."""
    reach: int
    """No output pixel depends on input that lies further away than this, along either axis."""
    period: int
    """Shifting the input by a multiple of this shifts the output alike."""
    bytes_per_pixel: int = 300
    """The peak memory of inference for each pixel of input, which sets the size of tiles."""
    settings: dict[str, Any]
    """The constructor's arguments."""

    def for_image(self, sample: Tensor) -> Callable[[Tensor], Tensor]:
        """The function to run on each tile of one image, with all that depends on the whole image fixed.

        `sample` is (N, channels, h, w): the image itself, or patches spread over a large one.
        """
        return self


@contextlib.contextmanager
def use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each submodule has its own mode again."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
