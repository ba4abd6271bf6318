"""Scoring a directory of results against the truth."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fastdenoise._checks import check_number
from fastdenoise.images import metrics
from fastdenoise.images.discovery import match_by_name
from fastdenoise.images.reading import ImageError, extract_frames, open_image
from fastdenoise.inference.value_range import estimate_value_range


@dataclass(frozen=True)
class Score:
    """The result of `evaluate_folders` for one pair of images."""

    name: str
    psnr: float = math.nan
    ssim: float = math.nan
    """NaN for an image smaller than 7×7."""
    error: str | None = None
    """Why the pair has no score, naming the file."""


def evaluate_folders(
    results: str | os.PathLike[str], truths: str | os.PathLike[str], *, data_range: float | None = None
) -> list[Score]:
    """Computes PSNR and SSIM, as `fastdenoise evaluate` does. It needs the `images` extra.

    Args:
        results: a directory of images.
        truths: a directory with a reference image of each name.
        data_range: in the truth's units. The default is its integer type's range, or for floats its value range.

    Returns:
        One score for each pair. A pair that cannot be scored has an `error`.

    Raises:
        ValueError: if a directory is missing or has no images, or an image is unmatched.
    """
    if data_range is not None:
        check_number("data_range", data_range, low=1e-30)
    scores = []
    for result, truth in match_by_name(Path(results), Path(truths)):
        name = result.relative_to(results).as_posix()
        try:
            scores.append(Score(name, *_score_pair(result, truth, data_range)))
        except ImageError as error:
            scores.append(Score(name, error=str(error)))
    return scores


def _score_pair(result: Path, truth: Path, data_range: float | None) -> tuple[float, float]:
    """A stack is scored as one image."""
    error = similarity = value_count = 0.0
    for x, y in _read_frame_pairs(result, truth):
        span, scale = data_range or _get_data_range(y), _get_result_scale(x, y)
        error += metrics.mean_squared_error(x, y, result_scale=scale) / span**2 * y.numel()
        if not math.isfinite(error):
            raise ImageError(result, f"it or {truth} holds NaN or infinite values")
        similarity += metrics.ssim(x, y, span, result_scale=scale) * y.numel()
        value_count += y.numel()
    return metrics.convert_to_decibels(error / value_count), similarity / value_count


def _read_frame_pairs(result: Path, truth: Path) -> Iterator[tuple[Tensor, Tensor]]:
    with open_image(result) as first, open_image(truth) as second:
        for pages in itertools.zip_longest(first.read_pages(previews=False), second.read_pages(previews=False)):
            if pages[0] is None or pages[1] is None:
                raise ImageError(result, f"it has {'fewer' if pages[0] is None else 'more'} pages than {truth}")
            frames = [extract_frames(page) for page in pages]
            actual, expected = (" + ".join("{2}×{1}×{0}".format(*frame.shape) for frame in page) for page in frames)
            if actual != expected:
                raise ImageError(result, f"it is {actual}, but {truth} is {expected} (width × height × channels)")
            yield from zip(*frames, strict=True)


def _get_data_range(frame: Tensor) -> float:
    if frame.is_floating_point():
        black, white = estimate_value_range(frame)
        return white - black
    return torch.iinfo(frame.dtype).max - torch.iinfo(frame.dtype).min


def _get_result_scale(result: Tensor, truth: Tensor) -> float:
    """Files of different depths agree on white. Floats have it at 1, unless they plainly hold the other's counts."""
    floats = [frame for frame in (result, truth) if frame.is_floating_point()]
    if len(floats) == 2 or (floats and estimate_value_range(*floats)[1] > 4):
        return 1.0
    result_white, truth_white = (1 if x.is_floating_point() else torch.iinfo(x.dtype).max for x in (result, truth))
    return truth_white / result_white
