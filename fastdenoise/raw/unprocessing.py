"""Unprocessing (Brooks et al. 2019): sRGB images to plausible raw data through a random camera, and back."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from fastdenoise._checks import check_broadcasts, check_device, check_float_tensor
from fastdenoise.noise.checks import check_image
from fastdenoise.noise.integers import convert_from_storage
from fastdenoise.raw.bayer import PLANE_COLORS, check_channel_count, check_even_sides, demosaic_bayer, sample_bayer

# The paper's four cameras, and the sRGB primaries under D65.
_XYZ_TO_CAMERA = (
    ((1.0234, -0.2969, -0.2266), (-0.5625, 1.6328, -0.0469), (-0.0703, 0.2188, 0.6406)),
    ((0.4913, -0.0541, -0.0202), (-0.6130, 1.3513, 0.2906), (-0.1564, 0.2151, 0.7183)),
    ((0.8380, -0.2630, -0.0639), (-0.2887, 1.0725, 0.2496), (-0.0627, 0.1427, 0.5438)),
    ((0.6596, -0.2079, -0.0562), (-0.4782, 1.3016, 0.1933), (-0.0970, 0.1581, 0.5181)),
)
_SRGB_TO_XYZ = ((0.4124564, 0.3575761, 0.1804375), (0.2126729, 0.7151522, 0.0721750), (0.0193339, 0.1191920, 0.9503041))
_MIN_WHITE_BALANCE, _MAX_WHITE_BALANCE = (1.9, 1.0, 1.5), (2.4, 1.0, 1.9)
_EXPOSURE_MEAN, _EXPOSURE_STD = 0.8, 0.1  # the reciprocal of the digital gain
_GAMMA = 2.2
_HIGHLIGHT_THRESHOLD = 0.9
_MIN_LINEAR_VALUE = 1e-8  # the gamma curve has an infinite slope at 0


class CameraParameters(NamedTuple):
    """One camera for each image. The leading axes broadcast to those of the images."""

    color_matrix: Tensor
    """(..., 3, 3), from white-balanced camera RGB to linear sRGB. Each row sums to 1."""
    gains: Tensor
    """(..., 3), for red, green and blue: the white balance times the digital gain."""


def _apply_matrix(matrix: Tensor, images: Tensor) -> Tensor:
    """Elementwise, so that neither autocast nor TF32 lowers the precision."""
    red, green, blue = (matrix[..., color, None, None] * images[..., color, None, :, :] for color in range(3))
    return red + green + blue


def _draw_cameras(images: Tensor, generator: Generator | None) -> CameraParameters:
    leading = images.shape[:-3]
    weights = 1 - images.new_empty((*leading, len(_XYZ_TO_CAMERA), 1, 1)).uniform_(generator=generator)
    xyz_to_camera = (weights * images.new_tensor(_XYZ_TO_CAMERA)).sum(-3)
    srgb_to_camera = (xyz_to_camera[..., None] * images.new_tensor(_SRGB_TO_XYZ)).sum(-2)
    color_matrix = torch.linalg.inv(srgb_to_camera / srgb_to_camera.sum(-1, keepdim=True))

    fractions = images.new_empty((*leading, 3)).uniform_(generator=generator)
    white_balance = images.new_tensor(_MIN_WHITE_BALANCE).lerp(images.new_tensor(_MAX_WHITE_BALANCE), fractions)
    # An exposure above 1 would clip green, which process_raw could not undo.
    exposure = images.new_empty((*leading, 1)).normal_(_EXPOSURE_MEAN, _EXPOSURE_STD, generator=generator)
    return CameraParameters(color_matrix, white_balance / exposure.clamp(0.4, 1))


def unprocess_srgb(
    images: Tensor, pattern: str = "RGGB", *, generator: Generator | None = None
) -> tuple[Tensor, CameraParameters]:
    """Turns sRGB images into packed raw data in [0, 1], each through a random camera.

    Args:
        images: (..., 3, H, W) with even sides: uint8, uint16, or floating-point values that are clamped to [0, 1].
        pattern: the Bayer pattern that is sampled.
        generator: replaces torch's global one.

    Returns:
        The planes (..., 4, H/2, W/2), as `pack_bayer` orders them, and the cameras. Both are float32, or float64 for
        such input.

    Raises:
        TypeError: if `images` has another dtype.
        ValueError: if the shape or `pattern` is invalid.
    """
    check_image("images", images)
    check_channel_count("images", images, 3)
    check_even_sides("images", images)
    images = convert_from_storage(images).clamp(0, 1)
    cameras = _draw_cameras(images, generator)
    linear = (0.5 - torch.sin(torch.asin(1 - 2 * images) / 3)).clamp_min(0) ** _GAMMA  # inverts 3x² − 2x³ first
    balanced = _apply_matrix(torch.linalg.inv(cameras.color_matrix), linear)
    # Near white the gains fade out, so that a saturated pixel is saturated in the raw data too.
    saturation = (balanced.mean(-3, keepdim=True) - _HIGHLIGHT_THRESHOLD) / (1 - _HIGHLIGHT_THRESHOLD)
    exposed = torch.lerp(balanced / cameras.gains[..., None, None], balanced, saturation.clamp(0, 1).square())
    return sample_bayer(exposed, pattern).clamp(0, 1), cameras


def process_raw(packed: Tensor, cameras: CameraParameters, pattern: str = "RGGB") -> Tensor:
    """The inverse of `unprocess_srgb`, up to demosaicing: planes (..., 4, H, W) to sRGB (..., 3, 2H, 2W) in [0, 1].

    It is differentiable, for a loss in sRGB. The result is float32, or float64 for such input.

    Args:
        packed: (..., 4, H, W), as `pack_bayer` orders the planes.
        cameras: as `unprocess_srgb` returns them.
        pattern: the Bayer pattern that was sampled.

    Raises:
        TypeError: if `cameras` is not a `CameraParameters`.
        ValueError: if a shape or `pattern` is invalid.
    """
    check_image("packed", packed)
    check_channel_count("packed", packed, 4)
    if not isinstance(cameras, (tuple, list)) or len(cameras) != len(CameraParameters._fields):
        raise TypeError(f"cameras must be CameraParameters(color_matrix, gains), got {type(cameras).__name__}")
    for name, tensor, shape in zip(CameraParameters._fields, cameras, [(3, 3), (3,)], strict=True):
        check_float_tensor(name, tensor)
        check_device(name, tensor, packed.device)
        if tensor.shape[-len(shape) :] != shape:
            raise ValueError(f"{name} must have the trailing shape {shape}, got {tuple(tensor.shape)}")
        check_broadcasts(name, tensor, (*packed.shape[:-3], *shape))
    packed = convert_from_storage(packed)
    color_matrix, gains = (tensor.to(packed.dtype) for tensor in cameras)
    balanced = demosaic_bayer((packed * gains[..., PLANE_COLORS, None, None]).clamp(0, 1), pattern)
    encoded = _apply_matrix(color_matrix, balanced).clamp(_MIN_LINEAR_VALUE, 1) ** (1 / _GAMMA)
    return encoded.square() * (3 - 2 * encoded)
