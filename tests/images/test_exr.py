import numpy as np
import OpenEXR
import OpenImageIO as oiio
import pytest

from tests.images.oracle import read_with_oiio
from tests.images.samples import create_exr_spec, denoise_file, write_exr
from tests.images.support import assert_blurred, create_pixels

COLORS = create_pixels(20, 30, 3, dtype="f4", white=1)


@pytest.mark.parametrize("compression", ["dwaa", "dwab", "b44", "pxr24"])
def test_lossy_color_parts_become_zip_and_other_parts_are_copied(tmp_path, compression):
    parts = [
        (create_exr_spec("Z", compression=compression), COLORS[..., :1]),
        (create_exr_spec("beauty.R", "beauty.G", "beauty.B", compression=compression), COLORS),
        (create_exr_spec("N.X", "N.Y", "N.Z"), COLORS),
    ]
    outcome = denoise_file(path := write_exr(tmp_path / "a.exr", *parts))
    original, result = read_with_oiio(path), read_with_oiio(outcome.target)
    np.testing.assert_equal(result[::2], original[::2])
    assert_blurred(result[1][1], original[1][1], atol=1e-6)
    assert (result[1][0]["compression"], len(outcome.notes)) == ("zip", 1)


def test_every_mip_level_is_denoised(tmp_path):
    config = oiio.ImageSpec(0, 0, 0, "float")
    config.tile_width = config.tile_height = 8
    path = tmp_path / "a.exr"
    assert oiio.ImageBufAlgo.make_texture(oiio.MakeTxTexture, oiio.ImageBuf(COLORS), str(path), config)
    original, result = read_with_oiio(path), read_with_oiio(target := denoise_file(path).target)
    assert len(original) == 5
    assert [b"oiio:SHA-1" in file.read_bytes() for file in (path, target)] == [True, False]
    for (_, actual), (_, pixels) in zip(result, original, strict=True):
        assert_blurred(actual, pixels, atol=1e-6)


def test_integer_channels_and_decreasing_line_order_are_kept(tmp_path):
    ids = create_pixels(20, 30, dtype="u4", white=2**32)
    header = {"lineOrder": OpenEXR.DECREASING_Y, "compression": OpenEXR.ZIPS_COMPRESSION}
    OpenEXR.File(header, {"RGB": COLORS, "id": ids}).write(str(path := tmp_path / "a.exr"))
    result = OpenEXR.File(str(denoise_file(path).target))
    assert result.header()["lineOrder"] == OpenEXR.DECREASING_Y
    assert_blurred(result.channels()["RGB"].pixels, COLORS, atol=1e-6)
    np.testing.assert_array_equal(result.channels()["id"].pixels, ids)


def test_luminance_and_subsampled_chroma_are_denoised(tmp_path):
    file = OpenEXR.File({}, {"Y": COLORS[..., 0].copy()})
    for name, index in ("RY", 1), ("BY", 2):
        file.channels()[name] = OpenEXR.Channel(name, COLORS[::2, ::2, index].copy(), 2, 2)
    file.write(str(path := tmp_path / "a.exr"))
    result = OpenEXR.File(str(denoise_file(path).target)).channels()
    for name, channel in file.channels().items():
        assert_blurred(result[name].pixels, channel.pixels, atol=1e-6)
