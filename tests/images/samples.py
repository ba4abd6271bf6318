"""Input files and metadata, and a function that denoises one file with `Blur`."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import OpenImageIO as oiio
from PIL import Image, ImageCms

from fastdenoise.recipes.files import denoise_files
from tests.images.support import Blur, create_pixels

ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><private>kept</private></x:xmpmeta>'
EXIF_IFD, GPS_IFD, MAKER_NOTE, ORIENTATION = 0x8769, 0x8825, 37500, 274
RGB = create_pixels(20, 30, 3)
C2PA_BOX_BODY = struct.pack(">I4s4s", 30, b"jumd", b"c2pa") + bytes(18)


def denoise_file(path, model=None, **options):
    """Returns the outcome, which must not have an error."""
    (outcome,) = denoise_files(path, path.parent / "out", model or Blur(), overwrite=True, **options)
    assert outcome.error is None, outcome.error
    return outcome


def get_refusal(path, **options):
    (outcome,) = denoise_files(path, path.parent / "refused", Blur(), **options)
    assert str(outcome.error).startswith(f"{path}: ")
    assert not list(path.parent.glob("refused/*"))
    return outcome.error


def create_exif(orientation=6):
    exif = Image.Exif()
    exif.update({271: "Maker", ORIENTATION: orientation, 306: "2020:01:02 03:04:05", 33432: "Somebody"})
    exif.get_ifd(EXIF_IFD).update({34855: 800, 36867: "2019:01:02 03:04:05", MAKER_NOTE: b"notes\0\1"})
    exif.get_ifd(GPS_IFD).update({1: "N", 2: (48.0, 8.0, 3.5)})
    return exif.tobytes()


def encode_with_pillow(pixels, format, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def write_file(path, data):
    path.write_bytes(data)
    return path


def pack_box(type, body):
    return struct.pack(">I4s", 8 + len(body), type) + body


def pack_png_chunk(type, body):
    return len(body).to_bytes(4) + type + body + zlib.crc32(type + body).to_bytes(4)


def encode_png(samples, bit_depth, color_type, is_interlaced=False, chunks=b""):
    """Encodes any valid header for `samples` (H, W, C), with Adam7's passes taken from its 8×8 pattern."""
    pattern = ["16462646", "77777777", "56565656", "77777777", "36463646", "77777777", "56565656", "77777777"]
    height, width, _ = samples.shape
    scanlines = b""
    for pass_name in "1234567" if is_interlaced else ["1234567"]:
        for row in range(height):
            values = samples[row, [x for x in range(width) if pattern[row % 8][x % 8] in pass_name]].ravel()
            if values.size:
                scanlines += b"\0" + np.packbits(values[:, None] >> np.arange(bit_depth)[::-1] & 1).tobytes()
    header = pack_png_chunk(b"IHDR", struct.pack(">IIBBxxB", width, height, bit_depth, color_type, is_interlaced))
    idat = pack_png_chunk(b"IDAT", zlib.compress(scanlines))
    return b"\x89PNG\r\n\x1a\n" + header + chunks + idat + pack_png_chunk(b"IEND", b"")


def encode_ultra_hdr(pixels):
    opaque = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    return imagecodecs.ultrahdr_encode(((opaque / 255) ** 2.2 * [3, 3, 3, 1]).astype("f2"), sdr=opaque, level=95)


def create_exr_spec(*names, formats=("float",), size=(20, 30), **attributes):
    spec = oiio.ImageSpec(size[1], size[0], len(names), formats[-1])
    spec.channelnames = names
    spec.channelformats = tuple(map(oiio.TypeDesc, formats)) if len(formats) > 1 else ()
    for name, value in attributes.items():
        spec.attribute(name, value)
    return spec


def write_exr(path, *parts):
    writer = oiio.ImageOutput.create("exr")
    assert writer.open(str(path), [spec for spec, _ in parts])
    for index, (spec, pixels) in enumerate(parts):
        assert index == 0 or writer.open(str(path), spec, "AppendSubimage")
        assert writer.write_image(pixels)
    assert writer.close()
    return path
