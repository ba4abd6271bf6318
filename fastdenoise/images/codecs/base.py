"""The interface of an open image file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fastdenoise.images.errors import attribute_errors_to
from fastdenoise.images.page import Page

SIGNATURE_NOTE = "removed the content signature, which does not match the new pixels"
PALETTE_NOTE = "converted the palette to RGB, because it lacks the new colors"


class ImageFile(ABC):
    """A file whose headers have been validated.

    To write a copy with new pixels, pass each page of `read_pages` to `write_page`, in order, and then call
    `finish_writing`. Reading and writing may run on two threads.
    """

    page_count = 1

    def __init__(self, path: Path, as_float: bool) -> None:
        """If `as_float`, the pages given to `write_page` hold float32 in place of integers and float16."""
        self.path, self.as_float = path, as_float
        self.notes: list[str] = []
        """What differs in the written copy, other than its pixel values."""

    def read_pages(self, *, previews: bool = True) -> Iterator[Page]:
        """Decodes one page at a time. `previews` includes thumbnails and pyramid levels. Raises `ImageError`."""
        with attribute_errors_to(self.path):
            yield from self._decode_pages(previews)

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    @abstractmethod
    def _decode_pages(self, previews: bool) -> Iterator[Page]: ...

    @abstractmethod
    def write_page(self, output: BinaryIO, page: Page) -> None: ...

    def finish_writing(self, output: BinaryIO) -> None:  # noqa: B027
        """Writes what depends on every page."""

    def close(self) -> None:  # noqa: B027
        """Closes the input."""


def check_range(offset: int, size: int, file_size: int) -> None:
    if size < 0:
        raise ValueError(f"malformed file: negative size {size} at offset {offset}")
    if offset + size > file_size:
        raise ValueError(f"truncated file: expected {size} bytes at offset {offset}, file size is {file_size}")


def read_range(file: BinaryIO, offset: int, size: int) -> bytes:
    check_range(offset, size, file.seek(0, 2))
    file.seek(offset)
    return file.read(size)


def slice_range(data: memoryview, offset: int, size: int) -> memoryview:
    check_range(offset, size, len(data))
    return data[offset : offset + size]
