"""Draws the README's picture: NASA's public-domain portrait of Eileen Collins, with simulated noise, then denoised.

python -m benchmarks.figures.denoise examples/photos/portrait.jpg docs/images/before_after.jpg
"""

from pathlib import Path

import numpy as np
import scipy.ndimage
import skimage
import torch
import typer
from PIL import Image

import fastdenoise.functional as FD
from fastdenoise import denoise


def main(noisy_file: Path, output: Path) -> None:
    clean = torch.from_numpy(skimage.data.astronaut()[20:340, 60:400] / 255)
    noise = (FD.poisson_gaussian_noise(clean, 0.008, 4e-3, seed=0) - clean).numpy()
    # Demosaicing spreads a sensor's noise over neighboring pixels and colors.
    noisy = clean.numpy() + scipy.ndimage.gaussian_filter(noise, (0.6, 0.6, 0.5)) * 1.3
    Image.fromarray(skimage.util.img_as_ubyte(noisy.clip(0, 1))).save(noisy_file, quality=92)
    before = np.array(Image.open(noisy_file))
    gap = np.full((len(before), 8, 3), 255, np.uint8)
    Image.fromarray(np.hstack([before, gap, denoise(before)])).save(output, quality=95, subsampling=0)


if __name__ == "__main__":
    typer.run(main)
