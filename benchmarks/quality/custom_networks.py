"""Trains networks from the literature with the default settings for a custom network, and with plain Adam.

python -m benchmarks.quality.custom_networks BSD KODAK --steps 100
"""

import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import torch
import typer
from torch import Tensor, nn

from benchmarks.quality.scoring import load_images, score_with_corruption
from fastdenoise import DivergedError, Training, train_noise2noise

LEVEL, TEST_SIDE = 25, 96
convolution = functools.partial(nn.Conv2d, kernel_size=3, padding=1, bias=False)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def create_blocks(width: int, count: int) -> list[nn.Module]:
    return [Residual(convolution(width, width), nn.ReLU(), convolution(width, width)) for _ in range(count)]


def create_resnet() -> nn.Module:
    """30 layers, with no normalization and no skip connection from the input."""
    return nn.Sequential(convolution(3, 64), *create_blocks(64, 14), convolution(64, 3))


def create_drunet() -> nn.Module:
    """DRUNet's widths (Zhang et al. 2021), with two residual blocks at each level in place of four."""
    level = Residual(*create_blocks(512, 2))
    for coarse, fine in itertools.pairwise((512, 256, 128, 64)):
        down, up = nn.Conv2d(fine, coarse, 2, 2, bias=False), nn.ConvTranspose2d(coarse, fine, 2, 2, bias=False)
        level = Residual(*create_blocks(fine, 2), down, level, up, *create_blocks(fine, 2))
    return nn.Sequential(convolution(3, 64), level, convolution(64, 3))


def create_batchnorm_resnet() -> nn.Module:
    """Eight of SRResNet's blocks (Ledig et al. 2017), with a skip connection from the input."""
    blocks = (
        Residual(convolution(64, 64), nn.BatchNorm2d(64), nn.ReLU(), convolution(64, 64), nn.BatchNorm2d(64))
        for _ in range(8)
    )
    return Residual(convolution(3, 64), *blocks, convolution(64, 3))


def create_dncnn() -> nn.Module:
    """17 layers with BatchNorm (Zhang et al. 2017)."""
    layers = (nn.Sequential(convolution(64, 64), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(15))
    return Residual(convolution(3, 64), nn.ReLU(), *layers, convolution(64, 3))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "resnet": create_resnet,
    "drunet": create_drunet,
    "batchnorm-resnet": create_batchnorm_resnet,
    "dncnn": create_dncnn,
}


def main(
    train: Path, test: Path, steps: int = 100, network: list[str] | None = None, adam: list[float] | None = None
) -> None:
    """Each --adam RATE adds a run with `torch.optim.Adam` at that peak learning rate, without gradient clipping."""
    truths = [image[:, :TEST_SIDE, :TEST_SIDE] for image in load_images(test)]
    create_training = functools.partial(Training, steps=steps, progress_bar=False)
    runs = {"defaults": create_training()}
    for rate in adam or ():
        runs[f"Adam {rate:g}"] = create_training(
            optimizer=torch.optim.Adam, learning_rate=rate, gradient_clip_norm=math.inf
        )
    print(f"input: {score_with_corruption('gaussian', LEVEL, nn.Identity(), truths):.2f} dB")
    for name, (label, training) in itertools.product(network or NETWORKS, runs.items()):
        torch.manual_seed(0)
        try:
            model = train_noise2noise(
                train, training, noise="gaussian", level=LEVEL, network=NETWORKS[name](), batch=4, crop=32
            )
            result = f"{score_with_corruption('gaussian', LEVEL, model, truths):.2f} dB"
        except DivergedError as error:
            result = str(error)
        print(f"{name}, {label}: {result}", flush=True)


if __name__ == "__main__":
    typer.run(main)
