"""What the quality benchmarks share: loading, scoring and timing."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from fastdenoise import denoise
from fastdenoise.data.corruptions import Corruption
from fastdenoise.images.discovery import find_images
from fastdenoise.images.metrics import psnr
from fastdenoise.images.reading import read_frames


def load_images(directory: Path) -> list[Tensor]:
    """8-bit images as (C, H, W)."""
    return [read_frames(path)[0] for path in find_images(directory).values()]


def compute_scores(results: Iterable[Tensor], truths: Iterable[Tensor]) -> Tensor:
    """The PSNR of each 8-bit result."""
    return torch.tensor([psnr(result, truth, 255) for result, truth in zip(results, truths, strict=True)])


def score_with_corruption(kind: str, level: float, model: nn.Module, truths: list[Tensor], check: bool = True) -> float:
    """The mean PSNR after a seeded, unclipped corruption. The result is clipped, as in the papers."""
    torch.manual_seed(0)
    corruption = Corruption(kind, level, max(max(truth.shape) for truth in truths))
    cleans = [truth[None] / 255 for truth in truths]
    return fmean(psnr(denoise(corruption(clean)[0][0], model, check=check).clamp(0, 1), clean) for clean in cleans)


def run_timed[Result](work: Callable[[], Result]) -> tuple[Result, str]:
    """Returns the result and the formatted duration."""
    start, cpu_start = time.perf_counter(), time.process_time()
    result = work()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return result, f"{seconds:.0f} s ({cpu_seconds:.0f} s of CPU, {torch.get_num_threads()} threads)"
