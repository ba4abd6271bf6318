"""JPEG XL: the codestream is replaced, with the same color encoding, and the other boxes are kept in order."""

import io
from typing import Any

import imagecodecs

from fastdenoise.images.codecs import tiff_directories as tiff
from fastdenoise.images.codecs.base import SIGNATURE_NOTE
from fastdenoise.images.codecs.boxes import Box, find_body, pack_boxes, parse_boxes, strip_exif_offset
from fastdenoise.images.codecs.jpegxl_header import has_premultiplied_alpha
from fastdenoise.images.codecs.single_page import SinglePageFile
from fastdenoise.images.page import Page, check_pixel_limit, create_page

_LOSSY_DISTANCE, _EFFORT = 0.1, 3
_CODESTREAM_SIGNATURE = b"\xff\x0a"
_CODESTREAM_BOXES = b"jxlc", b"jxlp"
_JPEG_RECONSTRUCTION_BOX = b"jbrd"
_CODESTREAM_METADATA_BOXES = b"jxll", b"jxli", _JPEG_RECONSTRUCTION_BOX
# Lossy coding of PQ has an error of 1% of the range at any distance, so HDR is written losslessly.
_HDR_TRANSFER_FUNCTIONS = imagecodecs.JPEGXL.TRANSFER_FUNCTION.PQ, imagecodecs.JPEGXL.TRANSFER_FUNCTION.HLG
_CUSTOM = 2  # primaries or a white point given as coordinates, which only the ICC profile exposes


class JpegXlFile(SinglePageFile):
    def _parse_container(self) -> None:
        self._boxes = [] if self.data[:2] == _CODESTREAM_SIGNATURE else parse_boxes(self.data)
        info = self._info = imagecodecs.jpegxl_info(self.data, keeporientation=True)
        if info["animation"] or info["frames"] > 1:
            raise ValueError("animations are not supported")
        if info["extrachannels"] not in ((), (imagecodecs.JPEGXL.CHANNEL.ALPHA,)):
            raise ValueError("extra channels other than alpha are not supported in JPEG XL")
        if info["orientation"] != 1 and find_body(self._boxes, b"jhgm"):
            raise ValueError(f"a gain map with orientation {info['orientation']} is not supported in JPEG XL")
        check_pixel_limit(*info["shape"])
        self.icc_profile = info["iccprofile"]
        # The encoder cannot store an orientation, so only a TIFF gets the pixels in their stored order.
        self.orientation = info["orientation"] if self.as_float else 1
        if self.as_float:
            boxes = list(map(_decompress_box, self._boxes))
            self.exif, self.xmp = strip_exif_offset(find_body(boxes, b"Exif")), find_body(boxes, b"xml ")

    def _decode_page(self) -> Page:
        page = create_page(imagecodecs.jpegxl_decode(self.data, keeporientation=self.as_float))
        page.bit_depth = self._info["bitspersample"]
        page.is_linear = self._info["transfer"] == imagecodecs.JPEGXL.TRANSFER_FUNCTION.LINEAR
        return page

    def _encode_file(self, page: Page) -> bytes:
        encoded = self._encode_pixels(page)
        if self._info["orientation"] != 1:
            self.add_note(f"applied orientation {self._info['orientation']} to the pixels")
        if not self._boxes:
            return encoded
        # The level box, if the encoder wrote one, must be the third.
        encoded_boxes = parse_boxes(encoded)
        boxes = [*self._boxes[:2], *(box for box in encoded_boxes if box.type == b"jxll")]
        codestream = [box for box in encoded_boxes if box.type in _CODESTREAM_BOXES]
        for box in self._boxes[2:]:
            if box.type in _CODESTREAM_BOXES:
                boxes, codestream = boxes + codestream, []
            elif box.type == _JPEG_RECONSTRUCTION_BOX:
                self.add_note("removed the data that reconstructs the original JPEG")
            elif box.is_content_signature():
                self.add_note(SIGNATURE_NOTE)
            elif box.type not in _CODESTREAM_METADATA_BOXES:
                boxes.append(box if self._info["orientation"] == 1 else _reset_exif_orientation(box))
        return pack_boxes(boxes)

    def _encode_pixels(self, page: Page) -> bytes:
        info, channel_count = self._info, page.pixels.shape[2]
        options: dict[str, Any] = {name: info[name] for name in ("primaries", "transfer", "whitepoint", "gamma")}
        if info["transfer"] is None or _CUSTOM in (info["primaries"], info["whitepoint"]):
            options = {"iccprofile": info["iccprofile"]}
        is_lossy = info["xyb"] or find_body(self._boxes, _JPEG_RECONSTRUCTION_BOX)
        if is_lossy and info["transfer"] not in _HDR_TRANSFER_FUNCTIONS:
            options |= {"lossless": False, "distance": _LOSSY_DISTANCE, "extradistance": 0}
        else:
            options |= {"lossless": True}
        if channel_count % 2 == 0:
            codestream = find_body(self._boxes, b"jxlc") or find_body(self._boxes, b"jxlp")[4:] or self.data
            extra = imagecodecs.JPEGXL.EXTRA
            options["extrasample"] = extra.ASSOCALPHA if has_premultiplied_alpha(codestream) else extra.UNASSALPHA
        encoded = imagecodecs.jpegxl_encode(
            page.pixels[..., 0] if channel_count == 1 else page.pixels,
            effort=_EFFORT,
            planar=False,
            frames=False,
            photometric="rgb" if channel_count > 2 else "gray",
            bitspersample=None if page.pixels.dtype.kind == "f" else info["bitspersample"],
            usecontainer=bool(self._boxes),
            **options,
        )
        return bytes(encoded)


def _decompress_box(box: Box) -> Box:
    return Box(box.body[:4], bytes(imagecodecs.brotli_decode(box.body[4:]))) if box.type == b"brob" else box


def _reset_exif_orientation(box: Box) -> Box:
    if box.type != b"Exif" and not (box.type == b"brob" and box.body.startswith(b"Exif")):
        return box
    if (parsed := tiff.parse_exif(strip_exif_offset(_decompress_box(box).body))) is None:
        return box
    structure, directory = parsed
    if directory.find_entry(tiff.ORIENTATION):
        structure.rewrite_directory(directory, {tiff.ORIENTATION: (tiff.SHORT, [1])}, directory.next_offset)
    assert isinstance(structure.file, io.BytesIO)
    return Box(b"Exif", bytes(4) + structure.file.getvalue())
