"""`fastdenoise evaluate`."""

import math
import statistics
from pathlib import Path
from typing import Annotated

import typer

from fastdenoise._messages import escape_controls
from fastdenoise.cli.errors import print_error, report_errors


def evaluate(
    results: Annotated[Path, typer.Argument(metavar="RESULT_DIR", help="The images to score.")],
    truths: Annotated[Path, typer.Argument(metavar="TRUTH_DIR", help="Clean images with the same names.")],
    data_range: Annotated[
        float | None, typer.Option(help="The peak, such as 4095 for 12-bit data. The default follows the truth's type.")
    ] = None,
) -> None:
    """Print the PSNR and SSIM of each image, and their means."""
    with report_errors():
        from fastdenoise.recipes.evaluation import evaluate_folders

        scores = evaluate_folders(results, truths, data_range=data_range)
        typer.echo("PSNR dB    SSIM  file")
        for score in scores:
            if score.error:
                print_error(score.error)
            else:
                _print_row(score.psnr, score.ssim, score.name)
        if failed := sum(score.error is not None for score in scores):
            raise ValueError(f"{failed} of {len(scores)} images not scored, so there is no mean")
        similarities = [score.ssim for score in scores if not math.isnan(score.ssim)] or [math.nan]
        _print_row(statistics.fmean(score.psnr for score in scores), statistics.fmean(similarities), "mean")


def _print_row(psnr: float, ssim: float, name: str) -> None:
    similarity = "-" if math.isnan(ssim) else f"{ssim:.4f}"
    typer.echo(f"{psnr:7.2f} {similarity:>7}  {escape_controls(name)}")
