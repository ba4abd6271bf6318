"""How every command reports what it cannot do."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from fastdenoise._messages import describe_error, escape_controls


def print_error(message: str) -> None:
    typer.echo(escape_controls(f"error: {message}"), err=True)


@contextmanager
def report_errors() -> Iterator[None]:
    """Turns bad input, a refusing file system or a missing extra into one line and exit status 1."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print_error(describe_error(error))
        raise typer.Exit(1) from None
