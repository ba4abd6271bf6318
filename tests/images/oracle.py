"""Readers other than the product's: Pillow for containers, and OpenImageIO or libtiff where Pillow lacks a depth."""

import struct

import imagecodecs
import numpy as np
import OpenImageIO as oiio
from PIL import Image, TiffImagePlugin

TIFF_SEGMENT_TAGS = {273, 279, 324, 325}
SUB_DIRECTORIES_TAG = 330


def read_with_pillow(path, mode=None, frame_index=0):
    with Image.open(path) as image:
        image.seek(frame_index)
        return np.array(image.convert(mode) if mode else image)


def read_with_oiio(path):
    """Returns (attributes, pixels) for every part and level."""
    config = oiio.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)
    reader, results = oiio.ImageInput.open(str(path), config), []
    assert reader, oiio.geterror()
    part = 0
    while reader.seek_subimage(part, 0):
        level = 0
        while reader.seek_subimage(part, level):
            spec = reader.spec()
            attributes = {attribute.name: str(attribute.value) for attribute in spec.extra_attribs}
            attributes |= {"windows": (str(spec.roi), str(spec.roi_full)), "tile": (spec.tile_width, spec.tile_height)}
            attributes["channels"] = {
                name: str(spec.channelformat(index)) for index, name in enumerate(spec.channelnames)
            }
            pixels = reader.read_image(part, level, 0, spec.nchannels, spec.format)
            assert pixels is not None, reader.geterror()
            results.append((attributes, pixels.reshape(spec.height, spec.width, -1)))
            level += 1
        part += 1
    reader.close()
    return results


def read_with_libtiff(path, index=0):
    return imagecodecs.tiff_decode(path.read_bytes(), index=index)


def read_tiff_tags(path):
    """Returns the tags of each page and sub-directory as Pillow parses them, without those that locate the pixels."""
    with path.open("rb") as file:
        header = file.read(16)
        header = header if b"+" in header[:4] else header[:8]
        pending, pages = [TiffImagePlugin.ImageFileDirectory_v2(header).next], []
        while pending:
            if offset := pending.pop():
                file.seek(offset)
                directory = TiffImagePlugin.ImageFileDirectory_v2(header)
                directory.load(file)
                tags = {code: repr(value) for code, value in directory.items()}
                pages.append({code: tags[code] for code in tags.keys() - TIFF_SEGMENT_TAGS - {SUB_DIRECTORIES_TAG}})
                pending += [directory.next, *np.atleast_1d(directory.get(SUB_DIRECTORIES_TAG, ())).tolist()[:1]]
        return pages


def read_png_chunks(path):
    """Returns the (type, body) pairs, with one empty IDAT in place of the pixels."""
    data, offset, chunks = path.read_bytes(), 8, []
    while not chunks or chunks[-1][0] != b"IEND":
        size, type = struct.unpack_from(">I4s", data, offset)
        if type != b"IDAT" or chunks[-1][0] != b"IDAT":
            chunks.append((type, b"" if type == b"IDAT" else data[offset + 8 : offset + 8 + size]))
        offset += size + 12
    return [*chunks, (b"trailer", data[offset:])]


def read_pillow_metadata(path):
    with Image.open(path) as image:
        image.load()
        segments = [segment for segment in getattr(image, "applist", ()) if not segment[1].startswith(b"MPF")]
        info = {name: value for name, value in image.info.items() if name not in ("mp", "mpoffset")}
        return image.format, image.mode, image.size, getattr(image, "n_frames", 1), info, segments
