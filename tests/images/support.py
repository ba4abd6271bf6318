"""Small denoisers with known results, and images for them."""

import numpy as np
import scipy.ndimage
import torch.nn.functional as F
from typer.testing import CliRunner

from fastdenoise.cli import app
from fastdenoise.models.denoiser import Denoiser


class Blur(Denoiser):
    """A 3×3 mean that records its inputs."""

    reach = period = 1
    inpainting = True  # exempts it from the output check, so that its result is known

    def __init__(self, channels=3):
        super().__init__()
        self.channels = channels
        self.samples, self.shapes = [], []

    def for_image(self, sample):
        self.samples.append(sample)
        return self

    def forward(self, x):
        assert x.shape[1] == self.channels
        self.shapes.append(tuple(x.shape))
        return F.avg_pool2d(F.pad(x, (1, 1, 1, 1), "replicate"), 3, stride=1)


def compute_blur(pixels):
    """Returns the expected result of `Blur` for (H, W) or (H, W, C), before rounding."""
    return scipy.ndimage.uniform_filter(np.asarray(pixels, float), 3, mode="nearest", axes=(0, 1))


def assert_blurred(actual, original, atol=0.5):
    np.testing.assert_allclose(np.asarray(actual), compute_blur(original), atol=atol, rtol=0)


def create_pixels(*shape, dtype=np.uint8, white=255, seed=0):
    return (np.random.default_rng(seed).random(shape) * white).astype(dtype)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
