"""Checks of the arguments that the noise functions and modules share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdenoise._checks import (
    FLOAT_DTYPES,
    check_broadcasts,
    check_device,
    check_float_tensor,
    check_no_gradient,
    check_number,
    check_tensor,
    validate_integer,
)
from fastdenoise.noise.constants import INTEGER_DTYPES, MAX_LEVELS, Level, Model, get_level_bounds, get_pixel_shape

MAX_COUNT = 2**31 - 1


def check_image(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in FLOAT_DTYPES and value.dtype not in INTEGER_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16, float64, uint8 or uint16, got {value.dtype}")


def validate_spatial_dims(spatial_dims: int | None) -> int | None:
    return None if spatial_dims is None else validate_integer("spatial_dims", spatial_dims, 2, 3)


def resolve_spatial_dims(x: Tensor, spatial_dims: int | None) -> int:
    """For a call whose result depends on the channel axis. None stands for 2 where `x` has at most four axes."""
    if spatial_dims is None and x.dim() > 4:
        raise ValueError(
            f"spatial_dims is required for an input of shape {tuple(x.shape)}: "
            "pass spatial_dims=3 for volumes (..., C, D, H, W), or spatial_dims=2 for images (..., C, H, W)"
        )
    if spatial_dims == 3 and x.dim() < 3:
        raise ValueError(f"spatial_dims=3 requires shape (..., C, D, H, W) or (D, H, W), got {tuple(x.shape)}")
    return spatial_dims or 2


def check_level_number(name: str, value: float) -> None:
    check_number(name, value, *get_level_bounds(name))


def split_levels(model: Model, levels: Sequence[Level]) -> tuple[list[float], list[Any]]:
    """Each level's checked number, and each level's tensor or None."""
    numbers: list[float] = [0.0] * MAX_LEVELS
    tensors: list[Tensor | None] = [None] * MAX_LEVELS
    for index, level in enumerate(levels):
        if type(level) is float and 0 <= level <= 1:  # right for every level, and quick to tell
            numbers[index] = level
        elif isinstance(level, Tensor):
            tensors[index] = level
        else:
            check_level_number(model.levels[index], level)
            numbers[index] = level + 0.0
    return numbers, tensors


def check_level_tensor(model: Model, name: str, level: Tensor, x: Tensor, spatial_dims: int) -> None:
    check_float_tensor(name, level)
    check_device(name, level, x.device)
    check_broadcasts(name, level, get_pixel_shape(x.shape, spatial_dims) if model.per_pixel else x.shape)
    if not model.differentiable or x.dtype in INTEGER_DTYPES:
        check_no_gradient(name, level)


def check_level_values(model: Model, tensors: Sequence[Tensor | None]) -> None:
    """Reads the tensors on the host. For an integer result, which cannot report an invalid level as NaN."""
    for name, level in zip(model.levels, tensors, strict=False):
        if level is not None and level.numel():
            for extreme in level.aminmax():
                check_level_number(name, extreme.item())


def validate_interval(name: str, interval: Sequence[float]) -> tuple[float, float]:
    is_pair = isinstance(interval, (tuple, list)) and len(interval) == 2
    if not is_pair or not all(isinstance(bound, (int, float, torch.SymFloat, torch.SymInt)) for bound in interval):
        raise TypeError(f"{name} must be a pair of numbers (low, high), got {interval!r}")
    low, high = interval
    if not (low <= high and low < math.inf and high > -math.inf):
        raise ValueError(f"{name} must be (low, high) with low <= high, got {interval!r}")
    return float(low), float(high)


def check_generator(x: Tensor, generator: torch.Generator, seed: int | None) -> None:
    if seed is not None:
        raise ValueError(f"pass either generator or seed, got both (seed={seed!r})")
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {generator!r}")
    if generator.device.type != x.device.type:
        raise ValueError(f"generator must be on the input's device, {x.device}, got {generator.device}")


def check_planes_per_row(x: Tensor, planes_per_row: int, spatial_dims: int) -> None:
    if planes_per_row > 1 and (x.dim() <= spatial_dims or x.shape[-spatial_dims - 1] % planes_per_row):
        layout = "(..., C, H, W)" if spatial_dims == 2 else "(..., C, D, H, W)"
        raise ValueError(f"planes_per_row must divide C in {layout}, got {planes_per_row} for shape {tuple(x.shape)}")
