import struct

import numpy as np
import pytest
import tifffile
from PIL import Image

from fastdenoise.images.reading import read_frames
from tests.images import samples
from tests.images.oracle import read_tiff_tags, read_with_libtiff, read_with_pillow
from tests.images.samples import RGB, denoise_file, get_refusal, write_file
from tests.images.support import Blur, assert_blurred, compute_blur, create_pixels

STACK = create_pixels(5, 20, 30, dtype="u2", white=4095)
NODATA_TAG = 42113


def assert_stack_blurred(actual, original, atol=0.5):
    assert_blurred(np.moveaxis(actual, 0, -1), np.moveaxis(original, 0, -1), atol)


def pack_tiff(pixel_data, tags):
    """Returns a file with one strip at offset 8. `tags` maps a code to (type, count, field)."""
    tags = {273: (4, 1, 8), 279: (4, 1, len(pixel_data))} | tags
    entries = b"".join(struct.pack("<HHII", code, *tags[code]) for code in sorted(tags))
    return (
        struct.pack("<2sHI", b"II", 42, 8 + len(pixel_data))
        + pixel_data
        + struct.pack("<H", len(tags))
        + entries
        + bytes(4)
    )


def create_short_tags(values):
    return {code: (3, 1, value) for code, value in values.items()}


def write_stack(path, kind):
    if kind == "stk":
        tables = np.array([[1, 1, 2459000, 0, 2459000, 0]] * 5, "<u4").tobytes() + struct.pack("<4I", 0, 1, 0, 1)
        tags = create_short_tags({256: 30, 257: 20, 258: 16, 262: 1, 278: 20}) | {279: (4, 1, STACK[0].nbytes)}
        tags |= {33628: (4, 2, 8 + STACK.nbytes + 120), 33629: (5, 5, 8 + STACK.nbytes)}
        return write_file(path, pack_tiff(STACK.astype("<u2").tobytes() + tables, tags))
    options = {
        "imagej": {"imagej": True, "byteorder": ">", "metadata": {"axes": "ZYX", "Labels": list("abcde")}},
        "truncated imagej": {"imagej": True, "truncate": True},
        "truncated": {"truncate": True},
        "ome": {"ome": True, "metadata": {"axes": "TYX", "SignificantBits": 12}},
    }
    tifffile.imwrite(path, STACK, **options[kind])
    return path


@pytest.mark.parametrize("kind", ["stk", "imagej", "truncated imagej", "truncated", "ome"])
def test_uncompressed_stacks_differ_only_in_their_pixels(tmp_path, kind):
    path = write_stack(tmp_path / "a.tif", kind)
    target = denoise_file(path).target
    assert_stack_blurred(tifffile.imread(target), STACK)
    with tifffile.TiffFile(path) as file:
        start = file.pages[0].dataoffsets[0]
    original, result = path.read_bytes(), target.read_bytes()
    assert (result[:start], result[start + STACK.nbytes :]) == (original[:start], original[start + STACK.nbytes :])
    assert len(read_frames(path)) == 5
    assert "truncated" in get_refusal(write_file(path, original[: start + STACK.nbytes - 1]))


@pytest.mark.parametrize("kind", ["stk", "imagej", "truncated imagej", "truncated", "ome"])
def test_stacks_converted_to_float_keep_their_axes(tmp_path, kind):
    path = write_stack(tmp_path / "a.tif", kind)
    with tifffile.TiffFile(path) as original, tifffile.TiffFile(denoise_file(path, dtype="float32").target) as result:
        before, after = original.series[0], result.series[0]
        assert (after.kind, after.axes, after.dtype) == (before.kind, before.axes, "float32")
        assert after.dataoffset, "the planes are not adjacent"
        assert_stack_blurred(result.asarray(), STACK, atol=0.01)
        assert kind != "ome" or ('Type="float"' in result.ome_metadata and 'Bits="32"' in result.ome_metadata)


def test_micro_manager_keeps_both_descriptions_and_its_private_header(tmp_path):
    tifffile.imwrite(
        path := tmp_path / "a.tif", STACK, ome=True, extratags=[(271, "s", 0, "ImageJ=1.54f\nimages=5", True)]
    )
    data = path.read_bytes().replace(struct.pack("<HH", 271, 2), struct.pack("<HH", 270, 2), 1) + b"index map"
    with (
        tifffile.TiffFile(write_file(path, data)) as original,
        tifffile.TiffFile(target := denoise_file(path).target) as result,
    ):
        assert (result.pages[0].description, result.pages[0].description1) == (
            original.ome_metadata,
            "ImageJ=1.54f\nimages=5",
        )
        assert [page.offset for page in result.pages] == [page.offset for page in original.pages]
        assert_stack_blurred(result.asarray(), STACK)
    assert target.read_bytes().endswith(b"index map")


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("images", [(RGB, RGB[::2, ::2], RGB[::4, ::4]), (RGB[::4, ::4], RGB, RGB[::2, ::2])])
def test_pyramids_and_main_images_in_sub_directories_are_denoised(tmp_path, images, dtype):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        for index, pixels in enumerate(images):
            options = {"subifds": None if index else 2, "subfiletype": int(pixels is not RGB), "metadata": None}
            writer.write(pixels, tile=(16, 16), compression="zlib", **options)
    with tifffile.TiffFile(denoise_file(path, dtype=dtype).target) as result:
        for page, pixels in zip([result.pages[0], *result.pages[0].pages], images, strict=True):
            assert_blurred(page.asarray(), pixels, 0.001 if dtype else 0.5)
    assert [frame.shape for frame in read_frames(path)] == [(3, 20, 30)]


def test_exif_and_maker_notes_stay_at_their_offsets(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.tif", exif=samples.create_exif())
    for dtype in None, "float32":
        target = denoise_file(path, dtype=dtype).target
        assert target.read_bytes().index(b"notes\0\1") == path.read_bytes().index(b"notes\0\1")
        with tifffile.TiffFile(target) as result:
            assert result.pages[0].tags["ExifTag"].value["ISOSpeedRatings"] == 800


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True, "photometric": "palette"}, {}])
def test_lookup_table_indices_of_a_stack_are_intensities(tmp_path, options):
    stack, table = create_pixels(5, 20, 30), create_pixels(3, 256, dtype="u2", white=65535)
    tifffile.imwrite(path := tmp_path / "a.tif", stack, colormap=table, metadata={"axes": "ZYX"}, **options)
    target = denoise_file(path).target
    assert_stack_blurred(tifffile.imread(target), stack)
    assert read_tiff_tags(target) == read_tiff_tags(path)
    assert "lookup table" in denoise_file(path, dtype="float32").notes[0]


@pytest.mark.parametrize("is_indexed_color", [False, True])
def test_one_imagej_plane_is_indexed_color_only_if_its_table_is_irregular(tmp_path, is_indexed_color):
    smooth = (32767 * (1 + np.sin(np.arange(256) / 40 + np.arange(3)[:, None]))).astype("u2")
    table = create_pixels(3, 256, dtype="u2", white=65535) if is_indexed_color else smooth
    tifffile.imwrite(path := tmp_path / "a.tif", RGB[..., 0], colormap=table, imagej=True)
    original = (table.T >> 8)[RGB[..., 0]] if is_indexed_color else RGB[..., 0]
    assert_blurred(read_with_libtiff(denoise_file(path).target), original)


@pytest.mark.parametrize("orientation", [1, 2, 3, 8])
@pytest.mark.parametrize(("mode", "compression"), [("RGB", "jpeg"), ("YCbCr", "jpeg"), ("YCbCr", "tiff_lzw")])
def test_jpeg_and_ycbcr_become_lossless_rgb_in_their_stored_order(tmp_path, mode, compression, orientation):
    image = Image.fromarray(RGB).convert(mode)
    image.save(upright := tmp_path / "upright.tif", compression=compression)
    image.save(path := tmp_path / "a.tif", compression=compression, tiffinfo={samples.ORIENTATION: orientation})
    outcome = denoise_file(path)
    with tifffile.TiffFile(outcome.target) as result:
        assert (result.pages[0].tags.valueof("Orientation"), result.pages[0].photometric) == (orientation, 2)
        assert_blurred(result.asarray(), read_with_pillow(upright, "RGB"))
    assert outcome.notes


@pytest.mark.parametrize(("mode", "compression"), [("RGBA", "jpeg"), ("LA", "jpeg"), ("PA", None)])
def test_jpeg_and_palette_pages_keep_alpha(tmp_path, mode, compression):
    image = Image.fromarray(RGB).quantize(64).convert(mode)
    image.putalpha(Image.fromarray(create_pixels(20, 30, seed=1)))
    image.save(path := tmp_path / "a.tif", compression=compression)
    original, result = (read_with_pillow(file, "RGBA") for file in (path, denoise_file(path).target))
    assert_blurred(result[..., :3], original[..., :3])
    np.testing.assert_array_equal(result[..., 3], original[..., 3])


@pytest.mark.parametrize(("bit_depth", "fill_order"), [(2, 1), (4, 2), (12, 1)])
def test_packed_samples_keep_their_depth(tmp_path, bit_depth, fill_order):
    pixels = create_pixels(9, 7, dtype=int, white=2**bit_depth)
    bits = (pixels[..., None] >> np.arange(bit_depth)[::-1] & 1).reshape(9, -1)
    data = np.packbits(bits, axis=1, bitorder="big" if fill_order == 1 else "little").tobytes()
    tags = create_short_tags({256: 7, 257: 9, 258: bit_depth, 262: 1, 266: fill_order, 278: 9})
    path = write_file(tmp_path / "a.tif", pack_tiff(data + bytes(len(data) % 2), tags))
    target = denoise_file(path).target
    assert_blurred(tifffile.imread(target), pixels)
    assert read_tiff_tags(target) == read_tiff_tags(path)


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("f4", -9999), ("f4", "-3.40282e+38"), ("i2", -32768), ("u2", 65535), ("u1", 0)]
)
def test_nodata_samples_stay_and_do_not_affect_their_neighbors(tmp_path, dtype, nodata):
    pixels = np.full((20, 30), 100, dtype)
    pixels[:, :9] = pixels[12, 20] = np.finfo("f4").min if isinstance(nodata, str) else nodata
    expected, pixels[5, 25] = pixels.copy(), 109
    expected[4:7, 24:27] = 101
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, extratags=[(NODATA_TAG, "s", 0, str(nodata))])
    for output_dtype in None, "float32":
        np.testing.assert_allclose(tifffile.imread(denoise_file(path, dtype=output_dtype).target), expected, 0, 1e-3)


def test_a_valid_sample_never_becomes_nodata(tmp_path):
    pixels = np.tile(np.array([-1, 1], "i2"), (9, 5))
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, extratags=[(NODATA_TAG, "s", 0, "0")])
    assert tifffile.imread(denoise_file(path).target).all()


def test_a_mask_page_marks_nodata_and_sparse_tiles_stay_absent(tmp_path):
    tiles = [np.full((16, 16), 100, "u1"), None]
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(iter(tiles), shape=(16, 32), dtype="u1", tile=(16, 16), compression="zlib", metadata=None)
        writer.write(np.tile(np.arange(32) < 16, (16, 1)), photometric="mask", subfiletype=4, metadata=None)
    with tifffile.TiffFile(denoise_file(path).target) as result:
        assert (result.pages[0].databytecounts[1], len(result.pages)) == (0, 2)
        np.testing.assert_array_equal(result.pages[0].asarray()[:, :16], tiles[0])


@pytest.mark.parametrize("pattern", [[[1, 0], [2, 1]], [[0, 1, 2], [1, 2, 0], [2, 0, 1]], None])
def test_a_tagged_mosaic_is_denoised_by_color_site(tmp_path, pattern):
    period = len(pattern) if pattern else 2
    tags = (
        [(33421, "H", 2, (period, period)), (33422, "B", period**2, bytes(np.ravel(pattern).tolist()))]
        if pattern
        else []
    )
    tifffile.imwrite(path := tmp_path / "a.tif", STACK[0], photometric="cfa", extratags=tags)
    result = tifffile.imread(denoise_file(path).target)
    for row, column in np.ndindex(period, period):
        assert_blurred(result[row::period, column::period], STACK[0, row::period, column::period])


def test_a_model_with_the_band_count_gets_all_bands(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, photometric="minisblack", planarconfig="separate")
    assert_stack_blurred(tifffile.imread(denoise_file(path, model := Blur(5)).target), STACK)
    assert model.shapes == [(1, 5, 20, 30)]


def test_segments_that_two_pages_share_are_not_overwritten(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(STACK[0, :12, :10], metadata=None), writer.write(STACK[1, :10, :12], metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[1].tags["StripOffsets"].overwrite(file.pages[0].dataoffsets)
    target = denoise_file(path).target
    for index in range(2):
        assert_blurred(read_with_libtiff(target, index), read_with_libtiff(path, index))


def test_a_dangling_private_tag_does_not_make_a_file_invalid(tmp_path):
    tags = create_short_tags({256: 30, 257: 20, 258: 8, 262: 1, 278: 20}) | {65000: (7, 50, 10**6)}
    path = write_file(tmp_path / "a.tif", pack_tiff(RGB[..., 0].tobytes(), tags))
    assert_blurred(read_with_libtiff(denoise_file(path).target), RGB[..., 0])


@pytest.mark.parametrize("code", [256, 257, 278])
def test_a_size_of_zero_is_refused(tmp_path, code):
    tags = create_short_tags({256: 30, 257: 20, 258: 8, 262: 1, 278: 20} | {code: 0})
    assert "malformed" in get_refusal(write_file(tmp_path / "a.tif", pack_tiff(RGB[..., 0].tobytes(), tags)))


def test_the_old_pixels_do_not_remain_in_the_file(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, compression="zlib")
    with tifffile.TiffFile(path) as file:
        old_segment = path.read_bytes()[file.pages[2].dataoffsets[0] :][: file.pages[2].databytecounts[0]]
    result = denoise_file(path).target.read_bytes()
    assert old_segment[-16:] not in result
    assert len(result) < path.stat().st_size * 1.05


def test_false_signatures_and_layout_flags_are_removed_with_a_note(tmp_path):
    tags = [(52545, 7, 8, b"manifest"), (65000, "s", 0, "KNOWN_INCOMPATIBLE_EDITION=NO\n end")]
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, extratags=tags)
    outcome = denoise_file(path)
    (result,) = read_tiff_tags(outcome.target)
    assert (52545 in result, "EDITION=YES" in result[65000], len(outcome.notes)) == (False, True, 2)
    np.testing.assert_allclose(read_with_libtiff(outcome.target), compute_blur(RGB), atol=0.5)
