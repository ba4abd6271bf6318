"""Errors that concern one file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fastdenoise._messages import describe_error


class ImageError(ValueError):
    """A file that cannot be read or written as an image."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    is_torch_cpu_error = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_torch_cpu_error or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def create_image_error(path: Path, error: Exception, prefix: str = "") -> ImageError:
    if isinstance(error, ImageError):
        return error
    if is_out_of_memory(error):
        cause = "out of memory"
    elif isinstance(error, OSError):
        cause = error.strerror or describe_error(error)
    elif isinstance(error, (ValueError, RuntimeError)):
        cause = str(error).strip().partition("\n")[0]
    else:
        cause = f"malformed file: {error!r}"
    return ImageError(path, prefix + cause)


@contextmanager
def attribute_errors_to(path: Path, prefix: str = "") -> Iterator[None]:
    """Converts any exception to an `ImageError`, because decoders raise many types on malformed input."""
    try:
        yield
    except Exception as error:
        raise create_image_error(path, error, prefix) from error
