"""Opening image files by their content, whatever their extension."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastdenoise.images.codecs.avif import AvifFile
from fastdenoise.images.codecs.base import ImageFile
from fastdenoise.images.codecs.bmp import BmpFile
from fastdenoise.images.codecs.exr import ExrFile
from fastdenoise.images.codecs.jpeg import JpegFile
from fastdenoise.images.codecs.jpegxl import JpegXlFile
from fastdenoise.images.codecs.png import PngFile
from fastdenoise.images.codecs.tiff import TiffFile
from fastdenoise.images.codecs.webp import WebpFile
from fastdenoise.images.errors import ImageError, attribute_errors_to
from fastdenoise.images.formats import FORMAT_NAMES, UNSUPPORTED_REASONS, detect_format
from fastdenoise.images.page import Page

__all__ = ["ImageError", "extract_frames", "open_image", "read_frames"]

_FILE_TYPES: dict[str, type[ImageFile]] = {
    "PNG": PngFile,
    "JPEG": JpegFile,
    "TIFF": TiffFile,
    "WebP": WebpFile,
    "AVIF": AvifFile,
    "JPEG XL": JpegXlFile,
    "BMP": BmpFile,
    "EXR": ExrFile,
}


@contextmanager
def open_image(path: Path, *, as_float: bool = False) -> Iterator[ImageFile]:
    """Validates the headers of `path`. `as_float` is that of `ImageFile`. Raises `ImageError`."""
    with attribute_errors_to(path):
        format = detect_format(path)
        if format is None:
            raise ValueError(f"not a {FORMAT_NAMES} image" if path.stat().st_size else "the file is empty")
        if format in UNSUPPORTED_REASONS:
            raise ValueError(UNSUPPORTED_REASONS[format])
        image = _FILE_TYPES[format](path, as_float)
    with closing(image):
        yield image


def read_frames(path: Path) -> list[Tensor]:
    """Returns `extract_frames` of every page that is not a preview. Raises `ImageError`."""
    with open_image(path) as image:
        return [frame for page in image.read_pages(previews=False) for frame in extract_frames(page)]


def extract_frames(page: Page) -> list[Tensor]:
    """Returns each color group as (1, H, W) or (3, H, W). Samples narrower than their dtype are scaled to fill it."""
    pixels = page.pixels
    if max_value := page.get_max_value():
        pixels = np.rint(pixels * (np.iinfo(pixels.dtype).max / max_value)).astype(pixels.dtype)
    slices = page.color_slices or [slice(0, 3 if pixels.shape[2] >= 3 else 1)]  # a 1-bit image has none
    return [torch.from_numpy(pixels[..., channels]).permute(2, 0, 1) for channels in slices]
