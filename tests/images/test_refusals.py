import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from fastdenoise.images.reading import ImageError, read_frames
from tests.images import samples
from tests.images.samples import RGB, create_exr_spec, encode_with_pillow, get_refusal, write_exr, write_file
from tests.images.support import create_pixels

IMAGE = Image.fromarray(RGB)
ANIMATION = {"append_images": [IMAGE.rotate(9)], "save_all": True}
WRITERS = {
    **dict.fromkeys(["a.png", "a.jpg", "a.webp", "a.avif", "a.bmp", "a.tif"], IMAGE.save),
    "progressive.jpg": lambda path: IMAGE.save(path, progressive=True),
    "lzw.tif": lambda path: IMAGE.save(path, compression="tiff_lzw"),
    "jpeg.tif": lambda path: IMAGE.save(path, compression="jpeg"),
    "tiled.tif": lambda path: tifffile.imwrite(path, RGB, tile=(16, 16), compression="zstd"),
    "ome.tif": lambda path: tifffile.imwrite(path, create_pixels(5, 20, 30), ome=True),
    "imagej.tif": lambda path: tifffile.imwrite(path, create_pixels(5, 20, 30), imagej=True),
    "a.jxl": lambda path: path.write_bytes(imagecodecs.jpegxl_encode(RGB)),
    "lossy.jxl": lambda path: path.write_bytes(imagecodecs.jpegxl_encode(RGB, distance=1, usecontainer=True)),
    "a.exr": lambda path: write_exr(path, (create_exr_spec("R", "G", "B"), RGB)),
    "parts.exr": lambda path: write_exr(
        path, (create_exr_spec("R", "G", "B"), RGB), (create_exr_spec("Z"), RGB[..., :1])
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_files_are_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    read_frames(path)
    data = path.read_bytes()
    end = len(data) - 16 * (name == "imagej.tif")  # tifffile ends this file with 16 unused bytes
    for size in {*range(0, end, end // 40), end - 1}:
        with pytest.raises(ImageError, match=name):
            read_frames(write_file(path, data[:size]))
    assert get_refusal(write_file(path, data[: end // 2]))


def test_a_truncated_second_picture_is_refused(tmp_path):
    data = encode_with_pillow(RGB, "MPO", **ANIMATION)
    assert "truncated" in get_refusal(write_file(tmp_path / "a.jpg", data[:-50]))


def test_a_strip_with_too_few_samples_is_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, compression="packbits")
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["StripByteCounts"].overwrite(91)
    assert "strip" in get_refusal(path)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.jpg", IMAGE.convert("CMYK").save, "CMYK color is not supported"),
        ("a.tif", IMAGE.convert("CMYK").save, "CMYK color is not supported"),
        ("a.tif", lambda path: tifffile.imwrite(path, RGB[..., 0].astype("c8")), "SampleFormat"),
        ("a.tif", lambda path: tifffile.imwrite(path, create_pixels(5, 16, 16), volumetric=True), "volume"),
        *(
            (f"a.{suffix}", lambda path: IMAGE.save(path, **ANIMATION), "animations")
            for suffix in ("png", "webp", "avif")
        ),
        ("a.jxl", lambda path: path.write_bytes(imagecodecs.jpegxl_encode(np.stack([RGB] * 2))), "animations"),
        ("a.png", lambda path: IMAGE.save(path, "GIF"), "GIF format is not supported"),
        ("a.jpg", lambda path: path.write_bytes(samples.pack_box(b"ftyp", b"heic\0\0\0\0mif1")), "HEIC"),
        ("a.png", lambda path: path.write_text("<html>"), "not a PNG, JPEG"),
        ("a.exr", lambda path: write_exr(path, (create_exr_spec("Z"), RGB[..., :1])), "only Z"),
    ],
)
def test_unsupported_content_is_refused_with_its_cause(tmp_path, name, write, cause):
    write(tmp_path / name)
    assert cause in get_refusal(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.avif", "a.bmp", "a.tif", "a.jxl", "a.exr"])
def test_the_pixel_limit_applies_to_every_format(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path / name)
    monkeypatch.setattr("fastdenoise.images.page.MAX_PIXELS", 599)
    assert "30×20 pixels" in get_refusal(tmp_path / name)


def test_the_pixel_limit_is_judged_from_the_header(tmp_path):
    data = encode_with_pillow(RGB, "PNG")
    header = samples.pack_png_chunk(b"IHDR", struct.pack(">II", 20_000, 15_000) + data[24:29])
    assert "limit of 250 megapixels" in get_refusal(write_file(tmp_path / "a.png", data[:8] + header + data[33:]))
