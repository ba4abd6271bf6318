import numpy as np
import pytest
import tifffile
from PIL import Image

from fastdenoise.recipes.files import denoise_files
from tests.images import samples
from tests.images.oracle import read_with_libtiff, read_with_oiio, read_with_pillow
from tests.images.samples import RGB, denoise_file, encode_with_pillow, write_file
from tests.images.support import Blur, assert_blurred, invoke


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", [3, 5, 6])
def test_integer_formats_become_unrounded_tiffs_with_their_metadata(tmp_path, format, orientation):
    metadata = {"exif": samples.create_exif(orientation), "xmp": samples.XMP, "icc_profile": samples.ICC_PROFILE}
    path = write_file(tmp_path / f"a.{format}", encode_with_pillow(RGB, format, **metadata))
    outcome = denoise_file(path, dtype="float32")
    assert outcome.target.name == "a.tif"
    # AVIF decoders differ in how they upsample chroma.
    assert_blurred(read_with_libtiff(outcome.target), read_with_pillow(path), atol=1 if format == "AVIF" else 1e-3)
    with tifffile.TiffFile(outcome.target) as result:
        tags = {tag.name: tag.value for tag in result.pages[0].tags}
    assert (tags["Orientation"], tags["Make"], tags["ExifTag"]["ISOSpeedRatings"]) == (orientation, "Maker", 800)
    assert tags["InterColorProfile"] == samples.ICC_PROFILE
    assert format == "PNG" or tags["XMP"] == samples.XMP


def test_a_transparent_color_becomes_alpha(tmp_path):
    path = write_file(tmp_path / "a.png", encode_with_pillow(RGB[..., 0], "PNG", transparency=int(RGB[0, 0, 0])))
    result = read_with_libtiff(denoise_file(path, dtype="float32").target)
    np.testing.assert_array_equal(result[..., 1], read_with_pillow(path, "LA")[..., 1])


def test_half_color_channels_of_an_exr_become_float(tmp_path):
    spec = samples.create_exr_spec("R", "G", "B", "A", formats=["half"])
    path = samples.write_exr(tmp_path / "a.exr", (spec, np.dstack([RGB, RGB[..., 0]]).astype("f4") / 255))
    ((attributes, pixels),) = read_with_oiio(denoise_file(path, dtype="float32").target)
    assert attributes["channels"] == {"R": "float", "G": "float", "B": "float", "A": "half"}
    assert_blurred(pixels[..., :3], read_with_oiio(path)[0][1][..., :3], atol=1e-6)


def test_new_names_collide_neither_with_each_other_nor_with_inputs(tmp_path):
    for name in "a.png", "a.jpg", "b.png", "b.tif", "c.bmp":
        Image.fromarray(RGB).save(tmp_path / name)
    outcomes = denoise_files(tmp_path, tmp_path / "out", Blur(), dtype="float32")
    assert [outcome.target.name for outcome in outcomes] == ["a.jpg.tif", "a.png.tif", "b.png.tif", "b.tif", "c.tif"]
    result = invoke("denoise", tmp_path / "c.bmp", "-o", tmp_path, "--dtype", "float32", "--strength", 0)
    assert f"note: {tmp_path / 'c.tif'}: written as a float32 TIFF" in result.stdout
    with pytest.raises(ValueError, match=r"dtype must be .* got 'uint8'"):
        denoise_files(tmp_path, tmp_path / "out", dtype="uint8")
