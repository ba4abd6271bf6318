"""OpenEXR: the chunks of each part and level are replaced. Headers are kept, and parts without colors are copied."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import OpenEXR

from fastdenoise.images.codecs.base import ImageFile
from fastdenoise.images.codecs.exr_parts import ExrStructure, Header, Level, Part, replace_level
from fastdenoise.images.page import Page, check_pixel_limit

_UINT, _FLOAT = 0, 2
_ZIP, _ZIP_ROWS_PER_CHUNK = 3, 16
_LOSSY_COMPRESSIONS = {5: "PXR24", 6: "B44", 7: "B44A", 8: "DWAA", 9: "DWAB", 12: "LJ2K"}
_PIXEL_DERIVED_ATTRIBUTES = b"oiio:SHA-1", b"oiio:ConstantColor"
_NON_COLOR_NAMES = b"a", b"alpha", b"z", b"depth", b"zback"


@dataclass(kw_only=True)
class _ExrPage(Page):
    """One group of channels of a level."""

    part_index: int
    level: Level
    names: list[bytes]
    decoded: Any
    """The level's `OpenEXR.File`, shared by its pages."""


class ExrFile(ImageFile):
    def __init__(self, path: Path, as_float: bool) -> None:
        super().__init__(path, as_float)
        with path.open("rb") as file:
            self._structure = ExrStructure(file)
        self._parts = self._structure.parts
        for part in self._parts:
            _, _, width, height = part.get_window()
            check_pixel_limit(height, width, len(part.parse_channels()))
        self._groups = [_select_color_groups(part) for part in self._parts]
        self.page_count = sum(
            len(groups) * len(part.levels) for part, groups in zip(self._parts, self._groups, strict=True)
        )
        if not self.page_count:
            names = b", ".join(name for part in self._parts for name in part.parse_channels())
            raise ValueError(f"no color or grayscale channels, only {names.decode(errors='replace')}")
        self._chunk_offsets: list[list[int]] = [[] for _ in self._parts]

    def _decode_pages(self, previews: bool) -> Iterator[Page]:
        with self.path.open("rb") as file:
            structure = ExrStructure(file)
            for index, (part, groups) in enumerate(zip(structure.parts, self._groups, strict=True)):
                for level in (level for level in part.levels if groups and (previews or level == (0, 0))):
                    decoded = OpenEXR.File(structure.extract_level(part, level), separate_channels=True)
                    if not decoded.parts:
                        raise ValueError(f"corrupt pixel data in part {index}")
                    for names in groups:
                        yield _ExrPage(
                            pixels=np.dstack([decoded.channels()[name.decode()].pixels for name in names]),
                            color_slices=[slice(0, len(names))],
                            is_linear=True,
                            is_preview=level != (0, 0),
                            part_index=index,
                            level=level,
                            names=names,
                            decoded=decoded,
                        )

    def write_page(self, output: BinaryIO, page: Page) -> None:
        assert isinstance(page, _ExrPage)
        if not output.tell():
            self._write_headers(output)
        channels, part = page.decoded.channels(), self._parts[page.part_index]
        for index, name in enumerate(map(bytes.decode, page.names)):
            old = channels[name]
            pixels = page.pixels[..., index].astype(np.float32 if self.as_float else old.pixels.dtype)
            channels[name] = OpenEXR.Channel(name, pixels, old.xSampling, old.ySampling, old.pLinear)
        if page.names != self._groups[page.part_index][-1]:
            return
        if _get_compression(part) in _LOSSY_COMPRESSIONS:
            page.decoded.header()["compression"] = OpenEXR.ZIP_COMPRESSION
        page.decoded.write(encoded := io.BytesIO())
        self._copy_level(output, ExrStructure(encoded), 0, (0, 0), page.part_index, page.level)

    def finish_writing(self, output: BinaryIO) -> None:
        with self.path.open("rb") as file:
            structure = ExrStructure(file)
            for index, part in enumerate(self._parts):
                for level in () if self._groups[index] else part.levels:
                    self._copy_level(output, structure, index, level, index, level)
        output.seek(self._table_offset)
        output.writelines(struct.pack(f"<{len(offsets)}Q", *offsets) for offsets in self._chunk_offsets)

    def _write_headers(self, output: BinaryIO) -> None:
        """Leaves room for the offset tables."""
        headers, chunk_counts = zip(*map(self._create_header, self._parts, self._groups), strict=True)
        self._table_offset = output.write(self._structure.pack_headers(list(headers)))
        output.write(bytes(8 * sum(chunk_counts)))

    def _create_header(self, part: Part, groups: list[list[bytes]]) -> tuple[Header, int]:
        header, chunk_count = dict(part.header), sum(map(len, part.levels.values()))
        if not groups:
            return header, chunk_count
        for name in _PIXEL_DERIVED_ATTRIBUTES:
            if header.pop(name, None):
                self.add_note(f"removed the attribute {name.decode()}, which does not match the new pixels")
        if compression := _LOSSY_COMPRESSIONS.get(_get_compression(part)):
            self.add_note(f"replaced {compression} compression by ZIP, which is lossless")
            header[b"compression"] = b"compression", bytes([_ZIP])
            chunk_count = chunk_count if part.is_tiled else -(-part.get_window()[3] // _ZIP_ROWS_PER_CHUNK)
            if b"chunkCount" in header:
                header[b"chunkCount"] = b"int", struct.pack("<i", chunk_count)
        if self.as_float:
            channel_list, channels = bytearray(header[b"channels"][1]), part.parse_channels()
            for name in (name for names in groups for name in names):
                channel_list[channels[name].type_offset] = _FLOAT
            header[b"channels"] = b"chlist", bytes(channel_list)
        return header, chunk_count

    def _copy_level(
        self, output: BinaryIO, source: ExrStructure, source_index: int, source_level: Level, index: int, level: Level
    ) -> None:
        """Appends the chunks of a level in their order in `source`, which is the header's line order."""
        chunks, offsets = source.parts[source_index].levels[source_level], {}
        for chunk in sorted(chunks):
            offsets[chunk] = output.tell()
            output.write(struct.pack("<i", index) * self._structure.is_multipart)
            output.write(replace_level(source.read_chunk(chunk), self._parts[index], level))
        self._chunk_offsets[index] += [offsets[chunk] for chunk in chunks]


def _get_compression(part: Part) -> int:
    return part.header[b"compression"][1][0]


def _select_color_groups(part: Part) -> list[list[bytes]]:
    """Returns the main RGB or luminance and chroma channels; or else every RGB layer; or else a single channel."""
    channels = part.parse_channels()
    names = {name.lower(): name for name, channel in channels.items() if channel.pixel_type != _UINT}
    layers = [
        [names[prefix + suffix] for suffix in suffixes]
        for suffixes in ((b"r", b"g", b"b"), (b"red", b"green", b"blue"))
        for prefix in sorted({name[: name.rfind(b".") + 1] for name in names})
        if all(prefix + suffix in names for suffix in suffixes)
    ]
    if main_layers := [layer for layer in layers if b"." not in layer[0]]:
        return main_layers
    if b"y" in names and b"x" not in names:
        return [[names[name]] for name in (b"y", b"ry", b"by") if name in names]
    if len(channels) == len(names) == 1 and next(iter(names)).rpartition(b".")[2] not in _NON_COLOR_NAMES:
        return [list(channels)]
    return layers
