"""AVIF: the coded data of the primary image is replaced. Alpha, gain maps, thumbnails and metadata items are kept."""

import struct

import imagecodecs
import numpy as np

from fastdenoise.images.codecs.base import SIGNATURE_NOTE
from fastdenoise.images.codecs.boxes import Box, find_body, strip_exif_offset
from fastdenoise.images.codecs.heif_items import HeifContainer
from fastdenoise.images.codecs.single_page import SinglePageFile
from fastdenoise.images.page import Page, check_pixel_limit, create_page

_LOSSY_QUALITY, _LOSSLESS_QUALITY, _SPEED = 98, 100, 9
_IDENTITY_MATRIX, _UNSPECIFIED_MATRIX = 0, 2
_BITSTREAM_PROPERTIES = b"av1C", b"pixi"
_LAYER_PROPERTIES = b"a1op", b"a1lx", b"lsel"
# EXIF's code for 0 to 3 anticlockwise quarter turns, by the axis of the mirror that follows them.
_ORIENTATIONS = {b"": (1, 8, 3, 6), b"\0": (4, 5, 2, 7), b"\1": (2, 7, 4, 5)}


class AvifFile(SinglePageFile):
    def _parse_container(self) -> None:
        container = self._container = HeifContainer(self.data)
        primary = container.primary_item
        if find_body(container.boxes, b"moov"):
            raise ValueError("animations are not supported")
        if (b"prem", primary) in container.references:
            raise ValueError("premultiplied alpha is not supported in AVIF")
        if b"sato" in container.item_types.values():
            raise ValueError("sample transforms (16-bit AVIF) are not supported")
        check_pixel_limit(*self._get_size(primary))
        self._info = imagecodecs.avif_info(self.data)
        self.icc_profile = self._info["iccprofile"]
        for item, type in container.item_types.items():
            if primary in container.references.get((b"cdsc", item), ()):
                if type == b"Exif":
                    self.exif = strip_exif_offset(container.item_data[item])
                elif type == b"mime" and container.item_data[item].lstrip().startswith(b"<"):
                    self.xmp = container.item_data[item]
        rotation, mirror = (find_body(container.get_properties(primary), type) for type in (b"irot", b"imir"))
        self.orientation = _ORIENTATIONS[bytes(axis % 2 for axis in mirror)][int.from_bytes(rotation) % 4]

    def _decode_page(self) -> Page:
        return create_page(imagecodecs.avif_decode(self.data), self._info["bitspersample"])

    def _encode_file(self, page: Page) -> bytes:
        container, pixels = self._container, page.pixels[..., page.color_slices[0]]
        primary = container.primary_item
        tiles = container.references[b"dimg", primary] if container.item_types[primary] == b"grid" else [primary]
        if len(set(tiles)) < len(tiles):
            raise ValueError("a grid that repeats a tile is not supported")
        height, width = self._get_size(tiles[0])
        for index, item in enumerate(tiles):
            row, column = divmod(index, -(-pixels.shape[1] // width))
            tile = pixels[row * height : (row + 1) * height, column * width : (column + 1) * width]
            encoded = self._encode_tile(
                np.pad(tile, ((0, height - len(tile)), (0, width - tile.shape[1]), (0, 0)), "edge")
            )
            container.item_data[item] = encoded.item_data[encoded.primary_item]
            for described in {item, primary}:
                self._update_properties(described, encoded.get_properties(encoded.primary_item))
        if any(box.is_content_signature() for box in container.boxes):
            self.add_note(SIGNATURE_NOTE)
        container.boxes = [_remove_profile_brands(box) for box in container.boxes if not box.is_content_signature()]
        return container.pack_file()

    def _encode_tile(self, pixels: np.ndarray) -> HeifContainer:
        info, is_gray = self._info, pixels.shape[2] == 1
        # Lossless AVIF is RGB with the identity matrix. For grayscale the header does not tell.
        is_lossless = is_gray or info["matrix"] == _IDENTITY_MATRIX
        encoded = imagecodecs.avif_encode(
            pixels[..., 0] if is_gray else pixels,
            _LOSSLESS_QUALITY if is_lossless else _LOSSY_QUALITY,
            speed=_SPEED,
            bitspersample=info["bitspersample"],
            primaries=info["primaries"],
            transfer=info["transfer"],
            matrix=None if is_gray or info["matrix"] == _UNSPECIFIED_MATRIX else info["matrix"],
        )
        return HeifContainer(memoryview(encoded))

    def _update_properties(self, item: int, encoded: list[Box]) -> None:
        """Replaces the properties of `item` that describe the old bitstream by those in `encoded`."""
        properties = []
        for box, is_essential in self._container.item_properties[item]:
            if box.type in _BITSTREAM_PROPERTIES:
                box = Box(box.type, find_body(encoded, box.type))
            elif box.type == b"colr" and box.body.startswith(b"nclx"):  # the matrix and the range flag are last
                box = Box(box.type, box.body[:8] + find_body(encoded, box.type)[8:])
            if box.type not in _LAYER_PROPERTIES:
                properties.append((box, is_essential))
        self._container.item_properties[item] = properties

    def _get_size(self, item: int) -> tuple[int, int]:
        width, height = struct.unpack(">4xII", find_body(self._container.get_properties(item), b"ispe"))
        return height, width


def _remove_profile_brands(box: Box) -> Box:
    """The baseline and advanced profile brands restrict the bitstream's chroma format and level."""
    if box.type != b"ftyp":
        return box
    brands = (box.body[offset : offset + 4] for offset in range(8, len(box.body), 4))
    return Box(box.type, box.body[:8] + b"".join(brand for brand in brands if brand not in (b"MA1B", b"MA1A")))
