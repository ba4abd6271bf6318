"""WebP, AVIF and JPEG XL."""

import struct

import imagecodecs
import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageOps

from fastdenoise.images.codecs.jpegxl_header import has_premultiplied_alpha
from tests.images import samples
from tests.images.oracle import read_with_oiio, read_with_pillow
from tests.images.samples import denoise_file, encode_with_pillow, pack_box, write_file
from tests.images.support import assert_blurred, compute_blur, create_pixels

PHOTO = np.ascontiguousarray(skimage.data.astronaut()[:64, 200:300])


def compute_rmse(actual, expected):
    return np.sqrt(np.mean((actual.astype(float) - expected) ** 2))


def encode_avif_grid(pixels):
    """Returns a lossless 1×2 grid of 64×64 tiles, whose descriptor is in the idat box."""
    tiles = [imagecodecs.avif_encode(np.ascontiguousarray(tile), 100, speed=10) for tile in np.split(pixels, 2, axis=1)]
    bitstreams = [tile[tile.index(b"mdat") + 4 :] for tile in tiles]
    av1_config, color = (tiles[0][tiles[0].index(type) - 4 :][:size] for type, size in ((b"av1C", 12), (b"colr", 19)))
    sizes = [pack_box(b"ispe", struct.pack(">4xII", width, 64)) for width in (100, 64)]
    entries = [
        pack_box(b"infe", struct.pack(">B3xH2x4sx", 2, *item)) for item in enumerate([b"grid", b"av01", b"av01"], 1)
    ]
    associations = struct.pack(">4xIHB2B", 3, 1, 2, 1, 4) + b"".join(
        struct.pack(">HB3B", item, 3, 2, 0x83, 4) for item in (2, 3)
    )

    def pack_header(offset):
        locations = [(1, 1, 0, 1, 0, 8), (2, 0, 0, 1, offset, len(bitstreams[0]))]
        locations.append((3, 0, 0, 1, offset + len(bitstreams[0]), len(bitstreams[1])))
        boxes = {
            b"hdlr": bytes(8) + b"pict" + bytes(13),
            b"pitm": struct.pack(">4xH", 1),
            b"iloc": struct.pack(">B3xBxH", 1, 0x44, 3) + b"".join(struct.pack(">4H2I", *entry) for entry in locations),
            b"iinf": struct.pack(">4xH", 3) + b"".join(entries),
            b"iref": bytes(4) + pack_box(b"dimg", struct.pack(">4H", 1, 2, 2, 3)),
            b"iprp": pack_box(b"ipco", b"".join([*sizes, av1_config, color])) + pack_box(b"ipma", associations),
            b"idat": struct.pack(">4B2H", 0, 0, 0, 1, 100, 64),
        }
        meta = bytes(4) + b"".join(pack_box(*box) for box in boxes.items())
        return pack_box(b"ftyp", b"avif\0\0\0\0avifmif1miaf") + pack_box(b"meta", meta)

    return pack_header(len(pack_header(0)) + 8) + pack_box(b"mdat", b"".join(bitstreams))


@pytest.mark.parametrize(("format", "options"), [("WEBP", {"exact": True}), ("AVIF", {"range": "limited"})])
def test_lossy_files_keep_exact_alpha(tmp_path, format, options):
    data = encode_with_pillow(np.dstack([PHOTO, create_pixels(64, 100) // 2 * 2]), format, **options)
    path = write_file(tmp_path / f"a.{format}", data)
    original, result = read_with_pillow(path), read_with_pillow(denoise_file(path).target)
    np.testing.assert_array_equal(result[..., 3], original[..., 3])
    assert compute_rmse(result[..., :3], compute_blur(original[..., :3])) < 2


def test_webp_keeps_unknown_chunks_but_not_its_signature(tmp_path):
    data = encode_with_pillow(PHOTO, "WEBP", xmp=samples.XMP) + b"C2PA\2\0\0\0ab" + (private := b"PRIV\1\0\0\0c\0")
    outcome = denoise_file(write_file(tmp_path / "a.webp", b"RIFF" + struct.pack("<I", len(data) - 8) + data[8:]))
    assert outcome.target.read_bytes().endswith(private)
    assert b"C2PA" not in outcome.target.read_bytes()
    assert "signature" in outcome.notes[0]


def test_avif_grid_is_denoised_across_its_tiles_and_keeps_other_boxes(tmp_path):
    clip, signature = pack_box(b"mpvd", b"video"), pack_box(b"uuid", bytes.fromhex("d8fec3d61b0e483c92975828877ec481"))
    data = encode_avif_grid(np.pad(PHOTO, ((0, 0), (0, 28), (0, 0)))) + signature + clip
    outcome = denoise_file(write_file(tmp_path / "a.avif", data))
    assert_blurred(read_with_pillow(outcome.target), PHOTO)
    assert outcome.target.read_bytes().endswith(clip)
    assert signature not in outcome.target.read_bytes()


@pytest.mark.parametrize(
    ("suffix", "codec", "options"),
    [
        ("avif", "avif", {"level": 90, "speed": 10, "primaries": 9, "transfer": 16, "matrix": 9}),
        ("jxl", "jpegxl", {"distance": 1, "primaries": 9, "transfer": 16}),
    ],
)
def test_ten_bit_hdr_keeps_its_depth_and_color_encoding(tmp_path, suffix, codec, options):
    encode, decode, read_info = (getattr(imagecodecs, f"{codec}_{verb}") for verb in ("encode", "decode", "info"))
    data = encode(PHOTO.astype("u2") * 3, bitspersample=10, **options)
    result = denoise_file(write_file(tmp_path / f"a.{suffix}", data)).target.read_bytes()
    assert read_info(result) | {"xyb": None} == read_info(data) | {"xyb": None}
    assert compute_rmse(decode(result), compute_blur(decode(data))) < 4


@pytest.mark.parametrize("options", [{"lossless": True}, {"distance": 1}])
def test_jpeg_xl_keeps_a_wide_gamut_profile(tmp_path, options):
    data = imagecodecs.jpegxl_encode(PHOTO, iccprofile=imagecodecs.cms_profile("adobergb"), **options)
    result = denoise_file(write_file(tmp_path / "a.jxl", data)).target.read_bytes()
    actual, expected = (
        imagecodecs.cms_transform(pixels, imagecodecs.jpegxl_info(file)["iccprofile"], samples.ICC_PROFILE)
        for pixels, file in (
            (imagecodecs.jpegxl_decode(result), result),
            (compute_blur(imagecodecs.jpegxl_decode(data)).round().astype("u1"), data),
        )
    )
    assert compute_rmse(actual, expected) < 1.5


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_recompressed_jpeg_displays_the_same_and_keeps_its_metadata(tmp_path, orientation):
    jpeg = write_file(tmp_path / "a.jpg", encode_with_pillow(PHOTO, "JPEG", exif=samples.create_exif(orientation)))
    data = imagecodecs.jpegxl_encode_jpeg(jpeg.read_bytes()) + (private := pack_box(b"priv", b"kept"))
    outcome = denoise_file(write_file(tmp_path / "a.jxl", data))
    result = outcome.target.read_bytes()
    with Image.open(jpeg) as image:
        assert compute_rmse(read_with_oiio(outcome.target)[0][1], compute_blur(ImageOps.exif_transpose(image))) < 1.5
    assert (result.endswith(private), b"jbrd" in result, len(outcome.notes)) == (True, False, 1 + (orientation > 1))
    start = result.index(b"Exif") + 4
    exif = Image.Exif()
    is_compressed = result[start - 8 : start - 4] == b"brob"
    body = (
        result[start : start - 12 + int.from_bytes(result[start - 12 : start - 8])] if is_compressed else result[start:]
    )
    exif.load((imagecodecs.brotli_decode(body) if is_compressed else body)[4:])
    assert (exif[samples.ORIENTATION], exif.get_ifd(samples.EXIF_IFD)[samples.MAKER_NOTE]) == (1, b"notes\0\1")


@pytest.mark.parametrize("is_premultiplied", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((16, 16, 4), "u1"), ((9, 600, 2), "u2"), ((8, 40, 4), "f4")])
def test_jpeg_xl_keeps_the_kind_of_its_alpha(tmp_path, is_premultiplied, shape, dtype):
    data = imagecodecs.jpegxl_encode(create_pixels(*shape, dtype=dtype), extrasample=2 - is_premultiplied, effort=1)
    result = denoise_file(write_file(tmp_path / "a.jxl", data)).target.read_bytes()
    assert has_premultiplied_alpha(result[result.index(b"\xff\x0a") :]) == is_premultiplied
