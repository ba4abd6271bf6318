"""Denoising of arrays and tensors of any size, dtype and value range."""

import numpy as np
import torch
from torch import Tensor

from fastdenoise._checks import FLOAT_DTYPES, check_tensor
from fastdenoise.inference.frames import Device, FrameDenoiser, FrameFormat, Model, create_frame_denoiser
from fastdenoise.inference.stacks import Stack, get_max_reference_count
from fastdenoise.inference.tiling import select_evenly

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.int64)


def denoise[Image: (np.ndarray, Tensor)](
    image: Image,
    model: Model = None,
    *,
    strength: float = 1.0,
    tile: int | None = None,
    alpha: bool | None = None,
    mosaic: str = "auto",
    stack: bool = False,
    check: bool = True,
    device: Device = None,
) -> Image:
    """Returns a denoised copy of `image`, with its type, dtype, shape and device.

    Integers are rounded so that the local mean is kept; floats are not clipped. NaN and infinite values are unchanged.
    The network runs in float32, without autocast or TF32.

    Args:
        image: an array (H, W), (H, W, C) or (N, H, W, C), or a tensor (H, W) or (..., C, H, W).
            C is 1 to 4, or the model's channel count, or any count if `alpha` is given.
        model: an `nn.Module` that maps float32 (1, C, H, W) with white at 1 to the same shape, a model file, or
            None for the built-in model.
        strength: the fraction of the noise to remove, from 0 to 1.
        tile: tiles hold at most `tile * tile` pixels. It changes memory and speed, not the result.
        alpha: whether the last channel is alpha, which is left unchanged. By default it is if C is 2 or 4,
            unless the model requires C channels.
        mosaic: for one channel, its Bayer pattern such as "RGGB", "none" for a grayscale image, or "auto" to detect
            a mosaic. A mosaic is denoised by color site.
        stack: whether the images of a batch are the frames of one z-stack or time series, with one noise estimate.
        check: whether to put back what the model removes if that does not look like noise. A model that fills in
            dropped, impulse or text pixels is never checked.
        device: where the network runs. The default is the tensor's GPU, or else the best available device.

    Raises:
        TypeError: if `image` is not an array or tensor of integers or floats.
        ValueError: if the shape or an option is invalid, `model` is not a denoiser's file, or the model returns
            another shape or values that are not finite.
    """
    if alpha is not None and not isinstance(alpha, bool):
        raise TypeError(f"alpha must be a bool or None, got {alpha!r}")
    result, batch = _copy_with_channels_first_view(image)
    if device is None and batch.device.type != "cpu":
        device = batch.device
    with create_frame_denoiser(
        model, strength=strength, tile=tile, mosaic=mosaic, check=check, device=device
    ) as denoiser:
        color_count = _count_color_channels(batch.shape[-3], alpha, denoiser)
        if color_count < 1:
            raise ValueError(
                f"image must have shape {_get_layouts(image)} with 1 to 4 channels, the model's channel count, or "
                f"any count with alpha=False, got {tuple(image.shape)} and alpha={alpha}"
            )
        frames = [batch[index][:color_count] for index in np.ndindex(*batch.shape[:-3])] if batch.numel() else []
        shared = None
        if stack and frames:
            references = select_evenly(frames, get_max_reference_count(frames[0].numel()))
            shared = Stack([frame.clone() for frame in references])
        for frame in frames:
            denoiser.denoise_in_place(frame, stack=shared)
    return result.astype(image.dtype, copy=False) if isinstance(image, np.ndarray) else result


def denoise_normalized(image: Tensor, model: Model = None, device: Device = None) -> Tensor:
    """The unchecked output for float32 (C, H, W) on training's scale of 0 to 1, with no alpha and no mosaic."""
    result = image.clone()
    with create_frame_denoiser(model, mosaic="none", check=False, device=device) as denoiser:
        denoiser.denoise_in_place(result, FrameFormat(levels=(0.0, 1.0)))
    return result


def _count_color_channels(channel_count: int, alpha: bool | None, denoiser: FrameDenoiser) -> int:
    """Returns the number of leading channels to denoise, or 0 if the channel axis is probably another one."""
    if alpha is not None:
        return channel_count - alpha
    if channel_count in (0, 1, 3):
        return channel_count
    if channel_count in (2, 4):
        return channel_count if denoiser.requires_channel_count(channel_count, channel_count - 1) else channel_count - 1
    return channel_count if denoiser.requires_channel_count(channel_count, 1) else 0


def _get_layouts(image: np.ndarray | Tensor) -> str:
    return "(H, W), (H, W, C) or (N, H, W, C)" if isinstance(image, np.ndarray) else "(H, W) or (..., C, H, W)"


def _copy_with_channels_first_view[Image: (np.ndarray, Tensor)](image: Image) -> tuple[Image, Tensor]:
    if isinstance(image, np.ndarray):
        if image.dtype.kind not in "iuf":
            raise TypeError(f"image must hold integers or floats, got {image.dtype}")
        result = np.array(image, image.dtype.newbyteorder("="), order="C")
        view = torch.from_numpy(result)
        view = view.movedim(-1, -3) if view.dim() > 2 else view
    elif isinstance(image, Tensor):
        check_tensor("image", image)
        result = view = image.detach().clone()
    else:
        raise TypeError(f"image must be a NumPy array or a tensor, got {type(image).__name__}")
    if view.dtype not in (*FLOAT_DTYPES, *_INTEGER_DTYPES):
        raise TypeError(f"image must hold integers or floats, got {image.dtype}")
    if view.dim() < 2:
        raise ValueError(f"image must have shape {_get_layouts(image)}, got {tuple(image.shape)}")
    return result, view[None] if view.dim() == 2 else view
