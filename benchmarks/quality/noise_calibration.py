"""Scores `raw.estimate_noise_levels` on unprocessed photos with known noise.

python -m benchmarks.quality.noise_calibration DIRECTORY      of clean color photos
"""

import itertools
import math
import warnings
from pathlib import Path

import torch
import typer
from torch import Tensor

from benchmarks.quality.scoring import load_images
from fastdenoise import raw
from fastdenoise.noise import poisson_gaussian_noise

LEVELS = [(1e-3, 1e-5), (4e-3, 5e-5), (1e-2, 2e-4)]  # (shot, read_var)
TOLERANCES = {4: (0.05, 0.1), 1: (0.2, 0.2)}  # by frame count


def measure_errors(scene: Tensor, frame_count: int, levels: tuple[float, float]) -> list[float]:
    """The relative errors of both levels, and whether there was a warning or an error."""
    frames = poisson_gaussian_noise(scene.expand(frame_count, *scene.shape), *levels)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            estimates = raw.estimate_noise_levels(frames)
        except ValueError:
            return [math.inf, math.inf, True]
    return [*(abs(estimate / true - 1) for estimate, true in zip(estimates, levels, strict=True)), bool(caught)]


def main(directory: Path) -> None:
    torch.manual_seed(0)
    photos = [photo[:, : photo.shape[1] // 2 * 2, : photo.shape[2] // 2 * 2] for photo in load_images(directory)]
    scenes = [raw.unprocess_srgb(photo)[0] for photo in photos]
    for (frame_count, tolerances), levels in itertools.product(TOLERANCES.items(), LEVELS):
        results = torch.tensor([measure_errors(scene, frame_count, levels) for scene in scenes])
        errors, has_warning = results[:, :2], results[:, 2].bool()
        is_within = errors <= torch.tensor(tolerances)
        (shot_error, read_error), (shot_count, read_count) = errors.median(0).values, is_within.sum(0)
        print(
            f"{frame_count} frames, levels {levels}: median errors {shot_error:.1%} and {read_error:.1%}; "
            f"within {tolerances} on {shot_count} and {read_count} of {len(scenes)}; "
            f"{has_warning.sum()} warnings or errors; {(~is_within.all(1) & ~has_warning).sum()} outside without either"
        )


if __name__ == "__main__":
    typer.run(main)
