"""Generated files, compared through other readers. Strength 0 must change nothing, and strength 1 only the colors."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.images import oracle, samples
from tests.images.samples import denoise_file, write_file
from tests.images.support import compute_blur, create_pixels

sizes = st.tuples(st.integers(1, 37), st.integers(2, 37))
seeded = settings(max_examples=30, derandomize=True, deadline=None)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("round_trip")


def check_round_trip(path, read_pixels, read_metadata, color_count, atol=0.5):
    """`read_pixels` returns a list of (H, W, C), whose first `color_count` channels are denoised."""
    for strength in 0, 1:
        outcome = denoise_file(path, strength=strength, mosaic="none")
        assert (read_metadata(outcome.target), outcome.notes) == (read_metadata(path), ())
        for actual, original in zip(read_pixels(outcome.target), read_pixels(path), strict=True):
            assert (actual.shape, actual.dtype) == (original.shape, original.dtype)
            expected = compute_blur(original) if strength else original
            np.testing.assert_allclose(actual[..., :color_count], expected[..., :color_count], 0, atol * strength)
            np.testing.assert_array_equal(actual[..., color_count:], original[..., color_count:])


def read_oiio_pixels(path):
    return [pixels for _, pixels in oracle.read_with_oiio(path)]


def read_oiio_attributes(path):
    return [attributes for attributes, _ in oracle.read_with_oiio(path)]


def read_pillow_pixels(path):
    return [np.atleast_3d(oracle.read_with_pillow(path))]


@settings(seeded, max_examples=80)
@given(
    size=sizes,
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
    layout=st.sampled_from(
        [
            ("minisblack", [], 1),
            ("miniswhite", [], 1),
            ("minisblack", ["unassalpha"], 1),
            ("minisblack", ["unspecified"] * 4, 5),
            ("rgb", [], 3),
            ("rgb", ["assocalpha"], 3),
            ("rgb", ["unspecified", "unassalpha"], 4),
        ]
    ),
    is_planar=st.booleans(),
    segments=st.sampled_from([{}, {"rowsperstrip": 5}, {"tile": (16, 32)}]),
    compression=st.sampled_from([None, "lzw", "zlib", "deflate", "packbits", "zstd", "lzma"]),
    has_predictor=st.booleans(),
    file_options=st.fixed_dictionaries({"byteorder": st.sampled_from("<>"), "bigtiff": st.booleans()}),
    page_count=st.integers(1, 3),
    private_values=st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=4),
)
def test_tiff(
    directory,
    size,
    dtype,
    layout,
    is_planar,
    segments,
    compression,
    has_predictor,
    file_options,
    page_count,
    private_values,
):
    photometric, extra_samples, color_count = layout
    channel_count = len(extra_samples) + (3 if photometric == "rgb" else 1)
    is_planar = is_planar and channel_count > 1
    tags = [(65000, "I", len(private_values), private_values), (33550, "d", 3, (0.5, 0.25, 0)), (274, "H", 1, 6)]
    with tifffile.TiffWriter(path := directory / "a.tif", **file_options) as writer:
        for seed in range(page_count):
            pixels = create_pixels(*size, channel_count, dtype=dtype, white=120, seed=seed)
            writer.write(
                np.moveaxis(pixels, -1, 0) if is_planar else pixels[..., 0] if channel_count == 1 else pixels,
                photometric=photometric,
                planarconfig="separate" if is_planar else "contig" if channel_count > 1 else None,
                extrasamples=extra_samples,
                compression=compression,
                predictor=has_predictor and compression not in (None, "packbits"),
                iccprofile=samples.ICC_PROFILE,
                resolution=(2.5, 3),
                extratags=tags,
                **segments,
            )

    def read_pixels(path):
        pages = [oracle.read_with_libtiff(path, index) for index in range(page_count)]
        return [np.moveaxis(page, 0, -1) if is_planar else page.reshape(*size, -1) for page in pages]

    check_round_trip(path, read_pixels, oracle.read_tiff_tags, color_count, 0.07 if "f" in dtype else 0.5)


@seeded
@given(
    size=sizes,
    header=st.sampled_from([(2, 0), (4, 0), (8, 0), (16, 0), (8, 2), (16, 2), (8, 4), (16, 4), (8, 6), (16, 6)]),
    is_interlaced=st.booleans(),
    chunk_types=st.lists(st.sampled_from([b"prVt", b"prIV", b"sTER", b"tEXt"]), max_size=3),
    trailer=st.binary(max_size=5),
)
def test_png(directory, size, header, is_interlaced, chunk_types, trailer):
    bit_depth, color_type = header
    channel_count = {0: 1, 2: 3, 4: 2, 6: 4}[color_type]
    pixels = create_pixels(*size, channel_count, dtype=int, white=min(2**bit_depth, 1023))
    chunks = b"".join(samples.pack_png_chunk(type, b"Title\0text") for type in chunk_types)
    path = write_file(directory / "a.png", samples.encode_png(pixels, *header, is_interlaced, chunks) + trailer)
    step = 255 / (2**bit_depth - 1) if bit_depth < 8 else 1
    reader = read_oiio_pixels if bit_depth == 16 else read_pillow_pixels
    check_round_trip(path, reader, oracle.read_png_chunks, 3 if channel_count > 2 else 1, step / 2)


@seeded
@given(
    size=sizes,
    format=st.sampled_from([("WEBP", 3), ("WEBP", 4), ("BMP", 1), ("BMP", 3), ("BMP", 4)]),
    names=st.sets(st.sampled_from(["exif", "xmp", "icc_profile", "dpi"])),
)
def test_webp_and_bmp(directory, size, format, names):
    name, channel_count = format
    pixels = create_pixels(*size, channel_count)
    pixels[:2, :, 3:] = 0
    metadata = {
        "exif": samples.create_exif(),
        "xmp": samples.XMP,
        "icc_profile": samples.ICC_PROFILE,
        "dpi": (300, 150),
    }
    options = {"lossless": True, "exact": True} | {name: metadata[name] for name in names}
    data = samples.encode_with_pillow(pixels[..., 0] if channel_count == 1 else pixels, name, **options)
    check_round_trip(write_file(directory / f"a.{name}", data), read_pillow_pixels, oracle.read_pillow_metadata, 3)


@settings(seeded, max_examples=15)
@given(size=sizes, channel_count=st.sampled_from([1, 3, 4]), has_profile=st.booleans())
def test_lossless_avif(directory, size, channel_count, has_profile):
    pixels = create_pixels(*size, channel_count)
    profile = samples.ICC_PROFILE if has_profile else None
    data = imagecodecs.avif_encode(pixels[..., 0] if channel_count == 1 else pixels, 100, speed=10, iccprofile=profile)
    check_round_trip(write_file(directory / "a.avif", data), read_pillow_pixels, oracle.read_pillow_metadata, 3)


@seeded
@given(
    size=st.tuples(st.integers(12, 37), st.integers(12, 37)),  # OpenImageIO rejects files under 128 bytes
    dtype=st.sampled_from(["u1", "u2", "f4"]),
    channel_count=st.integers(1, 4),
    has_container=st.booleans(),
    color=st.sampled_from([{}, {"transfer": 16}, {"gamma": 0.4}]),
)
def test_lossless_jpeg_xl(directory, size, dtype, channel_count, has_container, color):
    pixels = create_pixels(*size, channel_count, dtype=dtype, white=1 if dtype == "f4" else 255)
    options = {
        "photometric": "rgb" if channel_count > 2 else "gray",
        "usecontainer": has_container,
        "frames": False,
    } | color
    data = imagecodecs.jpegxl_encode(pixels[..., 0] if channel_count == 1 else pixels, effort=1, **options)
    path, atol = write_file(directory / "a.jxl", data), 1e-6 if dtype == "f4" else 0.5
    check_round_trip(path, read_oiio_pixels, read_oiio_attributes, 3 if channel_count > 2 else 1, atol)


@seeded
@given(
    size=sizes,
    names=st.sampled_from([("Y",), ("Y", "A"), ("R", "G", "B"), ("R", "G", "B", "A", "Z")]),
    formats=st.lists(st.sampled_from(["half", "float"]), min_size=5, max_size=5),
    compression=st.sampled_from(["none", "rle", "zips", "zip", "piz"]),
    tile_side=st.sampled_from([0, 16]),
    origin=st.tuples(st.integers(-9, 9), st.integers(-9, 9)),
    part_count=st.integers(1, 2),
)
def test_exr(directory, size, names, formats, compression, tile_side, origin, part_count):
    spec = samples.create_exr_spec(*names, formats=formats[: len(names)], size=size, compression=compression, shot="s1")
    spec.x, spec.y, spec.full_width, spec.tile_width, spec.tile_height = *origin, 64, tile_side, tile_side
    parts = [(spec, create_pixels(*size, len(names), dtype="f4", white=1, seed=seed)) for seed in range(part_count)]
    path = samples.write_exr(directory / "a.exr", *parts)
    check_round_trip(path, read_oiio_pixels, read_oiio_attributes, 3 if "R" in names else 1, 1e-3)


@settings(seeded, max_examples=20)
@given(
    size=sizes,
    format=st.sampled_from(["JPEG", "WEBP", "AVIF"]),
    mode=st.sampled_from(["L", "RGB"]),
    options=st.sampled_from([{}, {"progressive": True}, {"keep_rgb": True}, {"restart_marker_blocks": 1}]),
    orientation=st.integers(1, 8),
)
def test_lossy_formats(directory, size, format, mode, options, orientation):
    image = Image.fromarray(compute_blur(create_pixels(*size, 1).repeat(3, 2) * [1, 0.8, 0.6]).astype("u1")).convert(
        mode
    )
    metadata = {"exif": samples.create_exif(orientation), "xmp": samples.XMP, "icc_profile": samples.ICC_PROFILE}
    data = samples.encode_with_pillow(image, format, quality=90, comment=b"text", **metadata, **options)
    path = write_file(directory / f"a.{format}", data)
    original = oracle.read_with_pillow(path)
    for strength, expected in enumerate([original, compute_blur(original)]):
        target = denoise_file(path, strength=strength, mosaic="none").target
        assert oracle.read_pillow_metadata(target) == oracle.read_pillow_metadata(path)
        assert np.sqrt(np.mean((oracle.read_with_pillow(target) - expected.astype(float)) ** 2)) < 2
