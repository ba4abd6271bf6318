"""Which channel each page of a multi-page TIFF belongs to."""

import json
import math
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import tifffile


class ChannelLayout(NamedTuple):
    """Pages cycle through `channel_count` channels, with `stride` consecutive pages of each."""

    channel_count: int = 1
    stride: int = 1

    def get_channel(self, page_index: int) -> int:
        """`page_index` does not count previews."""
        return page_index // self.stride % self.channel_count


def read_channel_layout(path: Path) -> ChannelLayout:
    """Reads OME's, ImageJ's or tifffile's description. Without a valid one, all pages are one channel."""
    try:
        with tifffile.TiffFile(path, is_scanimage=False) as file:
            sizes = _read_axis_sizes(file)
        axes = list(sizes)
        stride = math.prod(sizes[axis] for axis in axes[axes.index("C") + 1 :])
        return ChannelLayout(max(sizes["C"], 1), max(stride, 1))
    except (ValueError, LookupError, TypeError, ElementTree.ParseError):
        return ChannelLayout()


def _read_axis_sizes(file: tifffile.TiffFile) -> dict[str, int]:
    """Returns the axes along which pages are stored, from slowest to fastest."""
    if file.ome_metadata:
        pixels = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")[0]
        sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in reversed(pixels.attrib["DimensionOrder"][2:])}
        return sizes | {"C": sizes["C"] // file.pages.first.samplesperpixel}
    if file.imagej_metadata:
        return {"C": int(file.imagej_metadata["channels"])}
    description = json.loads(file.pages.first.shaped_description or "{}")
    page_axis_count = len(description["shape"]) - file.pages.first.ndim
    return dict(zip(description["axes"][:page_axis_count], map(int, description["shape"]), strict=False))
