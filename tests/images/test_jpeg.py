import struct

import imagecodecs
import numpy as np
import pytest
import skimage.data
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from tests.images import samples
from tests.images.oracle import read_with_pillow
from tests.images.samples import RGB, denoise_file, encode_with_pillow, get_refusal, write_file
from tests.images.support import assert_blurred, compute_blur, create_pixels

PHOTO = skimage.data.astronaut()[:96, 150:278]


def compute_psnr_against_blur(result, source):
    expected = compute_blur(read_with_pillow(source))
    return peak_signal_noise_ratio(expected, read_with_pillow(result).astype(float), data_range=255)


def pack_segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def encode_stereo_pair():
    return encode_with_pillow(PHOTO, "MPO", save_all=True, append_images=[Image.fromarray(255 - PHOTO)])


@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False)])
def test_jpeg_is_saved_at_high_quality_with_full_chroma(tmp_path, mode, progressive):
    Image.fromarray(PHOTO).convert(mode).save(path := tmp_path / "a.jpg", quality=60, progressive=progressive)
    with Image.open(target := denoise_file(path).target) as result:
        assert (result.mode, "progressive" in result.info) == (mode, progressive)
        assert {layer[1:3] for layer in result.layer} == {(1, 1)}
    assert compute_psnr_against_blur(target, path) > 46


def test_ultra_hdr_is_denoised_as_its_base_image_and_keeps_its_gain_map(tmp_path):
    path = write_file(tmp_path / "a.jpg", data := samples.encode_ultra_hdr(PHOTO))
    target = denoise_file(path).target
    assert compute_psnr_against_blur(target, path) > 46
    assert target.read_bytes().endswith(data[data.rindex(b"\xff\xd8") :])
    unchanged = denoise_file(path, strength=0).target.read_bytes()
    actual, expected = (imagecodecs.ultrahdr_decode(file).astype(float) for file in (unchanged, data))
    assert expected.max() > 2
    assert np.abs(actual - expected).mean() < 0.02


def test_a_second_picture_and_a_motion_clip_are_kept(tmp_path):
    clip = b"\0\0\0\x18ftypmp42\xff\xd9\xff\xd8 video"
    path = write_file(tmp_path / "a.jpg", encode_stereo_pair() + clip)
    target = denoise_file(path).target
    np.testing.assert_array_equal(read_with_pillow(target, frame_index=1), read_with_pillow(path, frame_index=1))
    with Image.open(target) as result:
        assert sum(entry["Size"] for entry in result.mpinfo[0xB002]) + len(clip) == target.stat().st_size
    assert target.read_bytes().endswith(clip)


def test_an_index_of_pictures_that_an_editor_dropped_is_removed(tmp_path):
    data = encode_stereo_pair()
    outcome = denoise_file(write_file(tmp_path / "a.jpg", data[: data.rindex(b"\xff\xd8")]))
    assert b"MPF\0" not in outcome.target.read_bytes()
    assert "multi-picture" in outcome.notes[0]


def test_only_the_signature_segments_are_removed(tmp_path):
    manifest = pack_segment(0xEB, b"JP\0\1\0\0\0\1" + samples.pack_box(b"jumb", samples.C2PA_BOX_BODY))
    manifest += pack_segment(0xEB, b"JP\0\1\0\0\0\2 continued")
    others = pack_segment(0xEB, b"JP\0\2\0\0\0\1 panorama") + pack_segment(0xE4, b"depth \xff\xd9")
    data = encode_with_pillow(RGB, "JPEG")
    outcome = denoise_file(write_file(tmp_path / "a.jpg", data[:2] + manifest + others + data[2:]))
    assert outcome.target.read_bytes().startswith(data[:2] + others + data[2:20])
    assert "signature" in outcome.notes[0]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_scan_that_ends_early_is_refused_despite_its_end_marker(tmp_path, progressive):
    data = encode_with_pillow(PHOTO, "JPEG", progressive=progressive)
    assert "premature end" in get_refusal(write_file(tmp_path / "a.jpg", data[:-200] + data[-2:]))


def test_padding_after_a_scan_is_accepted(tmp_path):
    data = encode_with_pillow(PHOTO, "JPEG")
    path = write_file(tmp_path / "a.jpg", data[:-2] + bytes(40) + b"\xff" + data[-2:])
    assert compute_psnr_against_blur(denoise_file(path).target, path) > 46


@pytest.mark.parametrize(("options", "atol"), [({"lossless": True}, 0.5), ({"level": 99}, 16)])
@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 3)])
def test_twelve_bit_and_lossless_jpegs_keep_their_mode(tmp_path, options, atol, shape):
    data = imagecodecs.jpeg_encode(create_pixels(*shape, dtype="u2", white=4095), bitspersample=12, **options)
    result = denoise_file(write_file(tmp_path / "a.jpg", data)).target.read_bytes()
    assert imagecodecs.jpeg_info(result)["bitspersample"] == 12
    assert_blurred(imagecodecs.jpeg_decode(result), imagecodecs.jpeg_decode(data), atol)
