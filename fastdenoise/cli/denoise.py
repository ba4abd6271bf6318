"""`fastdenoise denoise`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fastdenoise._messages import escape_controls
from fastdenoise.cli.errors import print_error, report_errors


def denoise(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", readable=False, help="Image files and directories.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The directory for the results.")],
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="The default is the built-in model.")] = None,
    strength: Annotated[float, typer.Option(min=0, max=1, help="The fraction of the noise to remove.")] = 1.0,
    minutes: Annotated[float | None, typer.Option(help="First adapt the model to the inputs, for this long.")] = None,
    dtype: Annotated[
        Literal["float32"] | None, typer.Option(help="Write unrounded results. Formats without floats become TIFF.")
    ] = None,
    mosaic: Annotated[
        str, typer.Option(help="The Bayer pattern of one-channel images, such as RGGB; none; or auto to detect it.")
    ] = "auto",
    check: Annotated[bool, typer.Option(help="Put back what the model removes if it does not look like noise.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace earlier results, but never inputs.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also show before and after.")] = None,
    device: Annotated[str | None, typer.Option(help="The default is the GPU, if there is one.")] = None,
) -> None:
    """Denoise PNG, JPEG, TIFF, WebP, AVIF, JPEG XL, BMP and EXR files, keeping their names, formats and metadata."""
    with report_errors():
        from fastdenoise.devices import resolve_device
        from fastdenoise.images.planning import plan_outputs
        from fastdenoise.models.serialization import load_denoiser
        from fastdenoise.recipes.files import execute_plan

        target_device = resolve_device(device)
        network = load_denoiser(model)
        plan = plan_outputs(inputs, output, overwrite=overwrite, dtype=dtype, report=report)
        for path, reason in plan.skipped:
            typer.echo(escape_controls(f"skipped {path}: {reason}"), err=True)
        failure_count = 0
        for number, outcome in enumerate(
            execute_plan(
                plan, network, strength=strength, minutes=minutes, mosaic=mosaic, check=check, device=target_device
            ),
            start=1,
        ):
            if outcome.error:
                failure_count += 1
                print_error(outcome.error)
            else:
                typer.echo(escape_controls(f"{number}/{len(plan.jobs)} {outcome.source} -> {outcome.target}"))
            for note in outcome.notes:
                typer.echo(escape_controls(f"note: {outcome.target}: {note}"))
        if report:
            typer.echo(escape_controls(f"report: {report}"))
        if failure_count:
            raise ValueError(f"{failure_count} of {len(plan.jobs)} images not written")
