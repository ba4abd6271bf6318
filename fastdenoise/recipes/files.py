"""Denoising image files."""

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fastdenoise._atomic import remove_temporary_files_on_termination
from fastdenoise._checks import check_number
from fastdenoise.images.codecs.base import ImageFile
from fastdenoise.images.comparison import Comparison, compare_excerpts, extract_excerpt
from fastdenoise.images.page import Page
from fastdenoise.images.pipeline import Outcome, transform_files
from fastdenoise.images.planning import Plan, plan_outputs
from fastdenoise.images.report import Report
from fastdenoise.inference.file_stacks import MAX_REFERENCE_BYTES, read_stacks
from fastdenoise.inference.frames import Device, FrameDenoiser, Model, create_frame_denoiser
from fastdenoise.inference.mosaics import validate_mosaic_option
from fastdenoise.inference.pages import PageStack, denoise_page, estimate_page_levels, view_as_frame
from fastdenoise.training.config import Training

if TYPE_CHECKING:
    from fastdenoise.recipes.model_comparison import AdaptationResult

type AnyPath = str | os.PathLike[str]

_MIN_REPORTED_BACK_OFF_RATIO = 0.01


@dataclass
class _FileState:
    stacks: Iterator[PageStack | None] = field(default_factory=lambda: iter(()))
    """Of the remaining pages that are not previews."""
    comparison: Comparison | None = None
    backed_off_count: int = 0
    sample_count: int = 0
    is_adapted: bool | None = None
    """Whether the adapted model serves this file. The first page decides, so that a stack does not flicker."""

    def generate_notes(self) -> Iterator[str]:
        if self.is_adapted is False:
            yield "kept the starting model, since adaptation shows no gain here"
        if self.backed_off_count > _MIN_REPORTED_BACK_OFF_RATIO * self.sample_count:
            ratio = self.backed_off_count / self.sample_count
            yield f"backed off at {ratio:.0%} of the samples, where noise could not be distinguished from signal"


def denoise_files(
    inputs: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    model: Model = None,
    *,
    strength: float = 1.0,
    minutes: float | None = None,
    dtype: str | None = None,
    mosaic: str = "auto",
    check: bool = True,
    overwrite: bool = False,
    report: AnyPath | None = None,
    device: Device = None,
) -> list[Outcome]:
    """Denoises image files, as `fastdenoise denoise` does. It needs the `images` extra.

    The other arguments are those of `denoise`.

    Args:
        inputs: one or more files and directories. Directories are searched recursively.
        output: the directory of the results, which keep their names, formats and metadata.
        minutes: first adapt the model to the inputs, for this long. A file that shows no gain keeps the starting model.
        dtype: "float32" writes unrounded results. None keeps each file's sample type.
        overwrite: replace earlier results. An input is never replaced.
        report: also write this HTML file.

    Returns:
        One outcome for each image. A file that fails has an `error`, and the others are still written.

    Raises:
        ValueError, OSError: before any file is written, for a cause that concerns the whole run.
    """
    paths = [Path(inputs)] if isinstance(inputs, (str, os.PathLike)) else map(Path, inputs)
    report_path = None if report is None else Path(report)
    plan = plan_outputs(paths, Path(output), overwrite=overwrite, dtype=dtype, report=report_path)
    return list(
        execute_plan(plan, model, strength=strength, minutes=minutes, mosaic=mosaic, check=check, device=device)
    )


def execute_plan(
    plan: Plan,
    model: Model = None,
    *,
    strength: float = 1.0,
    minutes: float | None = None,
    mosaic: str = "auto",
    check: bool = True,
    device: Device = None,
) -> Iterator[Outcome]:
    """Yields the outcome of each job, and then writes the report."""
    check_number("strength", strength, 0, 1)
    validate_mosaic_option(mosaic)
    adaptation = None if minutes is None else _adapt_to_inputs(plan, model, minutes, device)
    report = Report(strength)
    states: dict[Path, _FileState] = {}

    def transform_page(image: ImageFile, index: int, page: Page) -> None:
        if index == 0:
            for earlier in states.values():
                earlier.stacks = iter(())  # releases its reference pages
            states[image.path] = _FileState()
            if (
                strength
                and denoiser.estimates_noise
                and image.page_count > 1
                and page.pixels.nbytes <= MAX_REFERENCE_BYTES
            ):
                states[image.path].stacks = iter(read_stacks(image.path))
        state = states[image.path]
        stack = None if page.is_preview else next(state.stacks, None)
        if adaptation and not page.is_preview and page.color_slices and state.is_adapted is None:
            state.is_adapted = _is_improved(page, adaptation, device)
        selected = adapted_denoiser if state.is_adapted else denoiser
        is_candidate = state.comparison is None or index == image.page_count // 2
        if plan.report and page.color_slices and not page.is_preview and is_candidate:
            state.comparison, counts = _denoise_and_compare(page, selected, plan.as_float, stack)
        else:
            counts = denoise_page(page, selected, plan.as_float, stack)
        if not page.is_preview:
            state.backed_off_count += counts[0]
            state.sample_count += counts[1]

    create_denoiser = functools.partial(
        create_frame_denoiser, strength=strength, mosaic=mosaic, check=check, device=device
    )
    with (
        remove_temporary_files_on_termination(),
        create_denoiser(adaptation.start if adaptation else model) as denoiser,
        create_denoiser(adaptation.adapted) if adaptation else nullcontext(denoiser) as adapted_denoiser,
        closing(transform_files(plan, transform_page)) as outcomes,
    ):
        for outcome in outcomes:
            state = states.pop(outcome.source, None) or _FileState()
            notes = () if outcome.error else tuple(state.generate_notes())
            if outcome.error:
                report.add_failure(outcome.error)
            else:
                report.add(outcome.source, state.comparison, "; ".join(notes) or None)
            yield replace(outcome, notes=(*outcome.notes, *notes))
        if plan.report:
            report.write(plan.report, plan.overwrite)


def _adapt_to_inputs(plan: Plan, model: Model, minutes: float, device: Device) -> "AdaptationResult":
    from fastdenoise.recipes.adaptation import run_adaptation  # plain denoising does not import the training code

    # Files that cannot be written are reported later, and must not take part of the time.
    jobs = [job for job in plan.jobs if not job.unsupported_reason and (plan.overwrite or not job.target.exists())]
    return run_adaptation([job.source for job in jobs], Training(minutes=minutes, device=device), model, skip_bad=True)


def _is_improved(page: Page, adaptation: "AdaptationResult", device: Device) -> bool:
    from fastdenoise.recipes.photo_samples import sample_photo, tile_color_sites

    channels = page.color_slices[0]
    photo = sample_photo(view_as_frame(page.pixels[..., channels]), estimate_page_levels(page, channels))
    return adaptation.estimate_error_reduction(tile_color_sites(photo), device) > 0


def _denoise_and_compare(
    page: Page, denoiser: FrameDenoiser, as_float: bool, stack: PageStack | None
) -> tuple[Comparison, tuple[int, int]]:
    channels = page.color_slices[0]
    before, levels = extract_excerpt(view_as_frame(page.pixels[..., channels])), estimate_page_levels(page, channels)
    counts = denoise_page(page, denoiser, as_float, stack)
    after = extract_excerpt(view_as_frame(page.pixels[..., channels]))
    return compare_excerpts(before, after, levels, page.orientation, linear=page.is_linear), counts
