"""`fastdenoise train`."""

import contextlib
import enum
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import fastdenoise
from fastdenoise._atomic import check_writable
from fastdenoise._messages import escape_controls
from fastdenoise.cli.errors import report_errors
from fastdenoise.images.formats import SUFFIXES
from fastdenoise.images.planning import check_replaceable
from fastdenoise.training.config import Training

app = typer.Typer(help="Train a denoiser. Ctrl-C saves a checkpoint, and --resume continues.", no_args_is_help=True)


class Noise(enum.StrEnum):
    gaussian = "gaussian"
    poisson = "poisson"
    poisson_gaussian = "poisson-gaussian"
    sensor = "sensor"
    bernoulli = "bernoulli"
    impulse = "impulse"
    text = "text"


_RUN = "The run"
Directory = Annotated[Path, typer.Argument(metavar="DIR", help="A directory of images.", show_default=False)]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The model file.", rich_help_panel=_RUN)]
Steps = Annotated[int | None, typer.Option(help="Train for this many steps.", rich_help_panel=_RUN)]
Minutes = Annotated[float | None, typer.Option(help="Or for this long.", rich_help_panel=_RUN)]
LearningRate = Annotated[float | None, typer.Option(help="The peak of the schedule.", rich_help_panel=_RUN)]
Validation = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Held-out images; keeps the best weights.", rich_help_panel=_RUN)
]
LogDirectory = Annotated[
    Path | None,
    typer.Option("--log-dir", metavar="DIR", help="Write TensorBoard curves and samples.", rich_help_panel=_RUN),
]
Seed = Annotated[int, typer.Option(help="Determines the initial weights, crops and noise.", rich_help_panel=_RUN)]
Device = Annotated[str | None, typer.Option(help="The default is the GPU, if there is one.", rich_help_panel=_RUN)]
Resume = Annotated[bool, typer.Option("--resume", help="Continue from FILE.checkpoint.", rich_help_panel=_RUN)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace FILE and its checkpoint.", rich_help_panel=_RUN)]
_TRAINING_OPTIONS = "steps", "minutes", "learning_rate", "log_directory", "seed", "device", "resume"


def _check_output(output: Path, checkpoint: Path, options: dict[str, Any]) -> None:
    if output.suffix.lower() in SUFFIXES:
        raise ValueError(f"{output} is named like an image; use a name such as {output.stem}.safetensors")
    start = options.get("model")
    if start and any(path.exists() and os.path.exists(start) and path.samefile(start) for path in (output, checkpoint)):
        raise ValueError(f"writing {output} would replace the input {start}; choose another path")
    check_replaceable(output, options["overwrite"])
    if checkpoint.exists() and not (options["resume"] or options["overwrite"]):
        raise ValueError(f"{checkpoint} is an unfinished run; pass --resume to continue it or --overwrite")
    check_replaceable(checkpoint, overwrite=True)


def _get_validation_images(options: dict[str, Any]) -> Any:
    directory, pair_directory = options.get("validation"), options.get("validation_pairs")
    if pair_directory is None:
        return directory
    if directory is None:
        raise ValueError("--validation-pairs requires --validation")
    from fastdenoise.data.loading import list_groups

    return list_groups(directory, pair_directory)


def _run_training(context: typer.Context, train_model: Callable[[Training], Any]) -> None:
    """Checks that the result can be saved, trains with the command's shared options, and saves it."""
    options = context.params
    output = Path(options["output"])
    checkpoint = Path(f"{output}.checkpoint")
    with report_errors(), contextlib.ExitStack() as stack:
        shared = {name: options[name] for name in _TRAINING_OPTIONS}
        training = Training(checkpoint=checkpoint, validation=_get_validation_images(options), **shared)
        _check_output(output, checkpoint, options)
        output.parent.mkdir(parents=True, exist_ok=True)
        check_writable(output)

        from fastdenoise.models.serialization import save_model
        from fastdenoise.training.distributed import get_rank
        from fastdenoise.training.locking import lock_output

        if get_rank() == 0:
            stack.enter_context(lock_output(output))
            _check_output(output, checkpoint, options)  # another run may have ended since the first check
        try:
            model = train_model(training)
        except KeyboardInterrupt:
            if checkpoint.exists() and get_rank() == 0:
                typer.echo(escape_controls(f"stopped; add --resume to continue from {checkpoint}"), err=True)
            raise typer.Exit(130) from None
        if get_rank() == 0:
            if os.path.lexists(output) and not options["overwrite"]:
                save_model(model, checkpoint)
                raise ValueError(f"{output} was created during training, so the model is in {checkpoint}")
            save_model(model, output)
            checkpoint.unlink(missing_ok=True)
            typer.echo(escape_controls(f"wrote {output}"))


def _parse_level(text: str | None) -> float | tuple[float, float] | None:
    if text is None:
        return None
    low, colon, high = text.partition(":")
    try:
        return (float(low), float(high)) if colon else float(low)
    except ValueError:
        raise typer.BadParameter(f"expected a number or LOW:HIGH, got {text!r}", param_hint="--level") from None


@app.command()
def noise2noise(
    context: typer.Context,
    directory: Directory,
    output: Output,
    pairs: Annotated[Path | None, typer.Option(metavar="DIR2", help="Second noisy shots, matched by name.")] = None,
    noise: Annotated[Noise | None, typer.Option(help="Or corrupt the images in DIR with this.")] = None,
    level: Annotated[str | None, typer.Option(metavar="X|LOW:HIGH", help="Of --noise; the default is a range.")] = None,
    network: Annotated[Literal["fast", "paper"], typer.Option(help="The paper's U-Net needs a GPU.")] = "fast",
    norm: Annotated[Literal["none", "switch"], typer.Option(help="Add SwitchNorm2d layers.")] = "none",
    ohem: Annotated[float | None, typer.Option(metavar="RATIO", help="Train on only the hardest patches.")] = None,
    batch: Annotated[int, typer.Option(help="Crops in each step.")] = 16,
    crop: Annotated[int, typer.Option(help="Their side.")] = 64,
    mosaic: Annotated[str, typer.Option(metavar="PATTERN", help="A Bayer pattern such as RGGB, or none.")] = "auto",
    validation: Validation = None,
    validation_pairs: Annotated[
        Path | None, typer.Option(metavar="DIR2", help="Second shots for --validation.", rich_help_panel=_RUN)
    ] = None,
    steps: Steps = None,
    minutes: Minutes = None,
    learning_rate: LearningRate = None,
    log_directory: LogDirectory = None,
    seed: Seed = 0,
    device: Device = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train on noisy targets, by default for 10 minutes.

    With neither --pairs nor --noise, DIR holds single shots whose noise is independent from pixel to pixel.
    For camera JPEGs, whose noise is not, use `train adapt`.
    """
    options: dict[str, Any] = {"network": network, "norm": norm, "ohem": ohem, "batch": batch, "crop": crop}
    options |= {"pairs": pairs, "noise": noise and noise.value, "level": _parse_level(level), "mosaic": mosaic}
    _run_training(context, lambda training: fastdenoise.train_noise2noise(directory, training, **options))


@app.command()
def smsda(
    context: typer.Context,
    directory: Directory,
    output: Output,
    level: Annotated[float, typer.Option(help="The Gaussian noise's sigma, out of 255.")] = 25.0,
    sampled: Annotated[bool, typer.Option("--sampled", help="Sample the noise (SSDA), not marginalize it.")] = False,
    validation: Validation = None,
    steps: Steps = None,
    minutes: Minutes = None,
    learning_rate: LearningRate = None,
    log_directory: LogDirectory = None,
    seed: Seed = 0,
    device: Device = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train stacked marginalized sparse denoising auto-encoders, by default for 2 minutes."""
    _run_training(context, lambda training: fastdenoise.train_smsda(directory, training, level=level, sampled=sampled))


@app.command()
def adapt(
    context: typer.Context,
    directory: Annotated[Path, typer.Argument(metavar="NOISY_DIR", help="Photos from the camera.", show_default=False)],
    output: Output,
    model: Annotated[Path | None, typer.Option(metavar="START", help="The default is the built-in model.")] = None,
    clean: Annotated[Path | None, typer.Option(metavar="DIR", help="Clean images, from any camera.")] = None,
    steps: Steps = None,
    minutes: Minutes = None,
    learning_rate: LearningRate = None,
    log_directory: LogDirectory = None,
    seed: Seed = 0,
    device: Device = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Adapt a denoiser to the noise of your photos or micrographs, by default for 10 minutes."""
    _run_training(context, lambda training: fastdenoise.adapt(directory, training, model=model, clean=clean))


@app.command()
def built_in(
    context: typer.Context,
    output: Output,
    steps: Steps = None,
    minutes: Minutes = None,
    learning_rate: LearningRate = None,
    log_directory: LogDirectory = None,
    seed: Seed = 0,
    device: Device = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train the built-in model anew from generated images, by default for 60 minutes."""
    _run_training(context, lambda training: fastdenoise.train_built_in(training).half())
