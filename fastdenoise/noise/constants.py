"""The noise models, and the types of their ops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastdenoise._checks import UNBOUNDED

Level = float | Tensor
MAX_LEVELS = 5
NO_CLIP = (-math.inf, math.inf)
INTEGER_DTYPES = (torch.uint8, torch.uint16)
"""Their largest value is white. Levels and clipping bounds refer to a white of 1."""


@dataclass(frozen=True)
class Model:
    op: str
    levels: tuple[str, ...]
    differentiable: bool = False
    """In its levels. Every model is differentiable in x."""
    per_pixel: bool = False
    """A pixel's channels are corrupted together."""


MODELS = {
    "gaussian": Model("gaussian_noise", ("sigma",), differentiable=True),
    "heteroscedastic": Model("poisson_gaussian_noise", ("shot", "read_var"), differentiable=True),
    "poisson_gaussian": Model("poisson_gaussian_noise", ("shot", "read_var"), differentiable=True),
    "sensor": Model("sensor_noise", ("shot", "read_scale", "tukey_lambda", "row_sigma", "quant_step")),
    "bernoulli": Model("bernoulli_noise", ("p",), per_pixel=True),
    "impulse": Model("impulse_noise", ("p",), per_pixel=True),
}
_BOUNDED_LEVELS = {"p": (0.0, 1.0), "tukey_lambda": (-1.0, 1.0)}


def get_level_bounds(name: str) -> tuple[float, float]:
    return _BOUNDED_LEVELS.get(name, (0.0, UNBOUNDED))


def get_pixel_shape(shape: Sequence[int], spatial_dims: int = 2) -> tuple[int, ...]:
    """(..., C, H, W) or (..., C, D, H, W) with one channel. A shape of only spatial axes has no channel axis."""
    if len(shape) <= spatial_dims:
        return tuple(shape)
    return (*shape[: -spatial_dims - 1], 1, *shape[-spatial_dims:])


class Operands[T](NamedTuple):
    """The ops are pure functions of the key, which is `key_tensor` if there is one."""

    x: T
    level0: T | None
    level1: T | None
    level2: T | None
    level3: T | None
    level4: T | None
    key_tensor: T | None
    key: int
    numbers: list[float]
    """The number of each level that is None, then the two bounds of clipping."""

    def get_levels(self) -> tuple[T | None, ...]:
        return self.level0, self.level1, self.level2, self.level3, self.level4


class Settings(NamedTuple):
    model: str
    backend: str
    draws: int
    planes_per_row: int


class Results[T](NamedTuple):
    output: T


class BackwardOperands[T](NamedTuple):
    grad_output: T
    x: T
    level0: T | None
    level1: T | None
    level2: T | None
    level3: T | None
    level4: T | None
    key_tensor: T | None
    key: int
    numbers: list[float]


class BackwardSettings(NamedTuple):
    model: str
    backend: str
    draws: int
    planes_per_row: int
    needs_x: bool
    needs_level0: bool
    needs_level1: bool


class Gradients[T](NamedTuple):
    """Each has the shape of x, and is None if it is not needed."""

    x: T | None
    level0: T | None
    level1: T | None
