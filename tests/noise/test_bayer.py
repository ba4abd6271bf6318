import pytest
import torch

from fastdenoise import raw

parametrize_patterns = pytest.mark.parametrize("pattern", ["RGGB", "BGGR", "GRBG", "GBRG"])


@parametrize_patterns
def test_planes_are_ordered_by_color_and_row(pattern):
    mosaic = torch.arange(24).view(1, 4, 6)
    labels = [color + ("r" if "R" in row else "b") for row in (pattern[:2], pattern[2:]) for color in row]
    for plane, label in zip(raw.pack_bayer(mosaic, pattern), ["Rr", "Gr", "Gb", "Bb"], strict=True):
        row, column = divmod(labels.index(label), 2)
        assert plane.tolist() == [[6 * (row + y) + column + x for x in (0, 2, 4)] for y in (0, 2)]


@parametrize_patterns
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 3, 1, 6, 10), (0, 1, 4, 4), (1, 0, 4)])
def test_unpack_inverts_pack(pattern, dtype, shape):
    mosaic = torch.randint(256, shape).to(dtype)
    restored = raw.unpack_bayer(raw.pack_bayer(mosaic, pattern), pattern)
    assert restored.dtype == dtype
    assert torch.equal(restored, mosaic)


def test_packing_is_differentiable():
    mosaic, weight = torch.rand(1, 4, 4, requires_grad=True), torch.rand(1, 4, 4)
    raw.unpack_bayer(raw.pack_bayer(mosaic, "GBRG"), "GBRG").backward(weight)
    assert torch.equal(mosaic.grad, weight)


@pytest.mark.parametrize(
    ("function", "shape", "pattern", "message"),
    [
        (raw.pack_bayer, (1, 5, 4), "RGGB", "height=5, width=4"),
        (raw.pack_bayer, (1, 4, 7), "RGGB", "height=4, width=7"),
        (raw.pack_bayer, (4, 4), "RGGB", r"mosaic .* got \(4, 4\)"),
        (raw.pack_bayer, (3, 4, 4), "RGGB", r"mosaic .* got \(3, 4, 4\)"),
        (raw.pack_bayer, (1, 4, 4), "RGBG", "pattern .* got 'RGBG'"),
        (raw.unpack_bayer, (3, 4, 4), "RGGB", r"packed .* got \(3, 4, 4\)"),
        (raw.unpack_bayer, (4, 4, 4), None, "pattern .* got None"),
    ],
)
def test_invalid_argument_is_named(function, shape, pattern, message):
    with pytest.raises(ValueError, match=message):
        function(torch.zeros(shape), pattern)
