import struct

import numpy as np
import pytest
from PIL import Image

from fastdenoise.images.reading import read_frames
from tests.images.oracle import read_png_chunks, read_with_pillow
from tests.images.samples import RGB, denoise_file, encode_png, encode_with_pillow, pack_png_chunk, write_file
from tests.images.support import assert_blurred, create_pixels


@pytest.mark.parametrize(
    ("suffix", "options"), [("png", {"transparency": 3}), ("png", {"bits": 4}), ("tif", {}), ("bmp", {})]
)
def test_a_palette_becomes_rgb_only_if_the_pixels_change(tmp_path, suffix, options):
    Image.fromarray(RGB).quantize(16).save(path := tmp_path / f"a.{suffix}", **options)
    assert denoise_file(path, strength=0).target.read_bytes() == path.read_bytes()
    outcome = denoise_file(path)
    original, result = (read_with_pillow(file, "RGBA") for file in (path, outcome.target))
    assert_blurred(result[..., :3], original[..., :3])
    np.testing.assert_array_equal(result[..., 3], original[..., 3])
    assert len(outcome.notes) == 1


def test_chunks_that_refer_to_the_palette_are_converted_with_it(tmp_path):
    chunks = {b"sBIT": b"\5\6\5", b"PLTE": bytes(range(12)), b"tRNS": b"\x80", b"bKGD": b"\2"}
    packed = b"".join(pack_png_chunk(*chunk) for chunk in chunks.items())
    path = write_file(tmp_path / "a.png", encode_png(create_pixels(9, 9, 1, white=4), 2, 3, chunks=packed))
    result = dict(read_png_chunks(denoise_file(path).target))
    assert (result[b"bKGD"], result[b"sBIT"], b"tRNS" in result) == (struct.pack(">3H", 6, 7, 8), b"\5\6\5\x08", False)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_indices_of_a_ramp_are_intensities(tmp_path, suffix):
    image = Image.fromarray(RGB[..., 0]).convert("P")
    image.putpalette([value for index in range(256) for value in (0, index, index // 2)])
    image.save(path := tmp_path / f"a.{suffix}")
    with Image.open(denoise_file(path).target) as result:
        assert (result.mode, result.getpalette()) == ("P", image.getpalette())
        assert_blurred(result, RGB[..., 0])


def test_a_transparent_color_stays_exactly_where_it_was(tmp_path):
    pixels = np.tile(np.array([99, 101], np.uint8), (12, 10))  # many blurred values round to 100
    pixels[3:6, 3:6] = 100
    result = denoise_file(write_file(tmp_path / "a.png", encode_with_pillow(pixels, "PNG", transparency=100))).target
    np.testing.assert_array_equal(read_with_pillow(result, "LA")[..., 1] == 0, pixels == 100)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_one_bit_images_are_unchanged(tmp_path, suffix):
    Image.fromarray(RGB).convert("1").save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read_with_pillow(denoise_file(path).target), read_with_pillow(path))
    np.testing.assert_array_equal(read_frames(path)[0][0], read_with_pillow(path, "L"))


def test_the_signature_and_offsets_into_the_pixels_are_removed(tmp_path):
    chunks = b"".join(pack_png_chunk(type, b"body") for type in (b"caBX", b"iDOT", b"sCAL"))
    outcome = denoise_file(write_file(tmp_path / "a.png", encode_png(RGB, 8, 2, chunks=chunks)))
    assert list(dict(read_png_chunks(outcome.target))) == [b"IHDR", b"sCAL", b"IDAT", b"IEND", b"trailer"]
    assert "signature" in outcome.notes[0]


def test_the_content_decides_the_format(tmp_path):
    with Image.open(denoise_file(write_file(tmp_path / "a.jpg", encode_with_pillow(RGB, "PNG"))).target) as result:
        assert result.format == "PNG"
        assert_blurred(result, RGB)
