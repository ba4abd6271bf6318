"""Cameras and microscopes simulated on real photos. They share no code with the built-in model's training data.

python -m benchmarks.quality.simulated_devices BSD OUTPUT      writes OUTPUT/DEVICE/{noisy,gt}
"""

import functools
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import typer
from PIL import Image
from scipy import ndimage

type Capture = Callable[[np.ndarray, np.random.Generator], np.ndarray]

_SIDE, _SHOT_COUNT = 384, 48
_WHITE_BALANCE = np.array([2.0, 1.0, 1.6], np.float32)
_COLOR_MATRIX = np.array([[1.6, -0.5, -0.1], [-0.2, 1.5, -0.3], [0.0, -0.5, 1.5]], np.float32)
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
_SITES = np.eye(3, dtype=np.float32)[np.add.outer(np.arange(_SIDE) % 2, np.arange(_SIDE) % 2)]


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(image, sigma, axes=(0, 1), mode="mirror")


def _interpolate(values: np.ndarray, site: int) -> np.ndarray:
    kernel = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]] if site == 1 else [[1, 2, 1], [2, 4, 2], [1, 2, 1]]) / 4
    return ndimage.convolve(values * _SITES[..., site], kernel, mode="mirror")


def _demosaic(mosaic: np.ndarray) -> np.ndarray:
    """Interpolates green along the smoother axis, then the differences of red and blue from it."""
    estimates = [ndimage.convolve1d(mosaic, [-0.25, 0.5, 0.5, 0.5, -0.25], axis, mode="mirror") for axis in (0, 1)]
    gradients = [_blur(abs(ndimage.convolve1d(mosaic, [1, 0, -1], axis, mode="mirror")), 1) for axis in (0, 1)]
    green = np.where(_SITES[..., 1], mosaic, np.where(gradients[0] < gradients[1], *estimates))
    return np.stack([green + _interpolate(mosaic - green, 0), green, green + _interpolate(mosaic - green, 2)], -1)


def capture_photo(
    scene: np.ndarray, rng: np.random.Generator, *, electron_count: float, reduction: float, quality: int | None
) -> np.ndarray:
    """`reduction` is the strength of the camera's own noise reduction, from 0 to 1."""
    raw = ((scene**2.2 @ np.linalg.inv(_COLOR_MATRIX).T / _WHITE_BALANCE) * _SITES).sum(-1).clip(0) * electron_count
    mosaic = (rng.poisson(raw) + rng.normal(0, 2, raw.shape)).astype(np.float32) / electron_count
    linear = (_demosaic(mosaic * (_SITES @ _WHITE_BALANCE)) @ _COLOR_MATRIX.T).clip(0, 1)
    image = np.where(linear < 0.0031, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    if reduction:
        luma, chroma = np.split(image @ _TO_YCBCR.T, [1], -1)
        smooth, threshold = _blur(luma, 1.2), 0.5 * reduction / electron_count**0.5
        detail = luma - smooth
        luma = smooth + detail * (1 - 0.7 * reduction * np.exp(-_blur(detail**2, 1) / (2 * threshold) ** 2))
        luma = luma + 0.6 * (luma - _blur(luma, 1.3))
        image = np.concatenate([luma, _blur(chroma, 2 * reduction)], -1) @ np.linalg.inv(_TO_YCBCR).T
    stored = (255 * image).round().clip(0, 255).astype(np.uint8)
    if quality is None:
        return stored
    Image.fromarray(stored).save(file := io.BytesIO(), "JPEG", quality=quality, subsampling="4:2:2")
    return np.asarray(Image.open(file))


def capture_micrograph(scene: np.ndarray, rng: np.random.Generator, *, photon_count: float, blur: float) -> np.ndarray:
    """A photomultiplier if `blur` is 0, and otherwise a camera whose pixels are interpolated."""
    green = scene[..., 1]
    photons = rng.poisson(photon_count * (0.02 + (green - 0.8 * _blur(green, 12)).clip(0) * 2.5))
    counts = _blur(photons + rng.normal(0, 1.5, photons.shape), blur) if blur else rng.gamma(3 * photons, 1 / 3)
    return (4 + 200 * counts / photon_count).round().clip(0, 255).astype(np.uint8)


DEVICES: dict[str, Capture] = {
    "camera": functools.partial(capture_photo, electron_count=700, reduction=0.8, quality=96),
    "compact": functools.partial(capture_photo, electron_count=400, reduction=0.4, quality=90),
    "phone": functools.partial(capture_photo, electron_count=150, reduction=0, quality=None),
    "confocal": functools.partial(capture_micrograph, photon_count=25, blur=0),
    "widefield": functools.partial(capture_micrograph, photon_count=20, blur=0.7),
}


def main(photos: Path, output_directory: Path, image_count: int = 6) -> None:
    """The truth is the mean of many shots, as in the public sets."""
    paths, rng = sorted(photos.glob("*.jpg")), np.random.default_rng(0)
    for device_index, (name, capture) in enumerate(DEVICES.items()):
        for path in paths[device_index :: len(DEVICES)][:image_count]:
            # Enlarged, because a sensor's pixels are finer than its optics.
            box = Image.open(path).crop((64, 64, 64 + _SIDE // 2, 64 + _SIDE // 2))
            scene = np.asarray(box.resize((_SIDE, _SIDE), Image.Resampling.LANCZOS), np.float32) / 255
            noisy, *shots = (capture(scene, rng) for _ in range(_SHOT_COUNT + 1))
            for kind, image in ("noisy", noisy), ("gt", np.mean(shots, 0).round().astype(np.uint8)):
                (directory := output_directory / name / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(directory / f"{path.stem}.png")


if __name__ == "__main__":
    typer.run(main)
