"""The `fastdenoise` command. Each subcommand imports torch itself, so that --help does not wait for it."""

import typer

from fastdenoise.cli import train
from fastdenoise.cli.bench import bench
from fastdenoise.cli.denoise import denoise
from fastdenoise.cli.evaluate import evaluate
from fastdenoise.cli.info import info

app = typer.Typer(help="Fused PyTorch ops for training denoisers.", no_args_is_help=True, add_completion=False)
app.command()(denoise)
app.add_typer(train.app, name="train")
app.command()(evaluate)
app.command()(info)
app.command()(bench)
