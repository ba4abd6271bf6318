"""Conversions of uint8 and uint16 images in plain torch, as in csrc/noise/core/integers.h."""

import torch
from torch import Tensor

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise.noise.constants import INTEGER_DTYPES


def convert_from_storage(images: Tensor) -> Tensor:
    """Returns float32 or float64 values with white at 1."""
    values = images.to(get_accumulation_dtype(images.dtype))
    return values * (1 / torch.iinfo(images.dtype).max) if images.dtype in INTEGER_DTYPES else values


def convert_to_storage(values: Tensor, dtype: torch.dtype) -> Tensor:
    """An integer is clamped and rounded to nearest, and is 0 for NaN."""
    if dtype in INTEGER_DTYPES:
        white = torch.iinfo(dtype).max
        values = (values * white + 0.5).nan_to_num(0.0).clamp(0, white)
    return values.to(dtype)
