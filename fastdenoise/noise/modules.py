"""Noise as modules, for `torchvision.transforms.v2.Compose`, DataLoader workers and batches on any device.

They take images (..., C, H, W) or (H, W), volumes with `spatial_dims=3`, or a torchvision sample that contains them.
They add noise in training and evaluation mode alike, and hold no state. A level is a number, or a (low, high) range
from which each image, volume or video draws its own.
"""

import math
from typing import Any

from torch import Tensor, nn

from fastdenoise._checks import get_accumulation_dtype, validate_integer
from fastdenoise._runtime.entry_points import overridable
from fastdenoise.noise import checks
from fastdenoise.noise.constants import Level
from fastdenoise.noise.ops import bernoulli_noise, gaussian_noise, impulse_noise, poisson_gaussian_noise, sensor_noise
from fastdenoise.noise.samples import transform_sample

LevelRange = float | tuple[float, float]

# Real cameras, as measured by Brooks et al. 2019: ln read_var is normal about a line in ln shot.
CAMERA_SHOT_RANGE = (1e-4, 0.012)
_READ_SLOPE, _READ_INTERCEPT, _READ_SPREAD = 2.18, 1.20, 0.26


def _validate_range(name: str, level: LevelRange) -> LevelRange:
    if not isinstance(level, (tuple, list)):
        checks.check_level_number(name, level)
        return level
    bounds = checks.validate_interval(name, level)
    for bound in bounds:
        checks.check_level_number(name, bound)
    if name == "shot" and bounds[0] == 0:
        raise ValueError(f"a range of shot is drawn on a log scale and must start above 0, got {level!r}")
    return bounds


def _allocate_levels(x: Tensor, spatial_dims: int | None) -> Tensor:
    """One value for each image or volume, in a shape that broadcasts to `x`."""
    checks.check_image("x", x)
    rank = checks.resolve_spatial_dims(x, spatial_dims) + 1
    return x.new_empty((*x.shape[:-rank], *(1,) * min(rank, x.dim())), dtype=get_accumulation_dtype(x.dtype))


@overridable
def draw_level(x: Tensor, level: LevelRange, log_scale: bool = False, spatial_dims: int | None = None) -> Level:
    if not isinstance(level, tuple):
        return level
    if log_scale:
        return _allocate_levels(x, spatial_dims).uniform_(math.log(level[0]), math.log(level[1])).exp_()
    return _allocate_levels(x, spatial_dims).uniform_(*level)


@overridable
def draw_camera_read_var(x: Tensor, shot: Level, spatial_dims: int | None = None) -> Tensor:
    return _allocate_levels(x, spatial_dims).normal_(_READ_INTERCEPT, _READ_SPREAD).exp_() * shot**_READ_SLOPE


class _Noise(nn.Module):
    spatial_dims: int | None = 2  # of a module that version 0.3.0 pickled

    def __init__(self, draws: int, spatial_dims: int | None) -> None:
        super().__init__()
        self.draws = validate_integer("draws", draws)
        self.spatial_dims = checks.validate_spatial_dims(spatial_dims)

    def extra_repr(self) -> str:
        settings = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "training"}
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    def forward(self, x: Any, *others: Any) -> Any:
        """Adds noise to images (..., C, H, W), or to those of a torchvision sample, whose other entries are unchanged.

        Raises:
            TypeError: if there is no tensor image of a supported dtype.
            ValueError: if an image has five or more axes, and a level range or the channel axis needs `spatial_dims`.
        """
        return transform_sample(self._transform_image, x, others)

    def _transform_image(self, x: Tensor, is_video: bool) -> Any:
        # A video (T, C, H, W) has one level, as a volume does, and its frames are images.
        level_dims, spatial_dims = (3, 2) if is_video else (self.spatial_dims, self.spatial_dims)
        return self._add_noise(x, self._draw_levels(x, level_dims), spatial_dims)

    def sample_levels(self, x: Tensor) -> tuple[Level, ...]:
        """Returns fresh levels for the images of `x`, in the order in which the module's function takes them."""
        return self._draw_levels(x, self.spatial_dims)

    def _draw_levels(self, x: Tensor, spatial_dims: int | None) -> tuple[Level, ...]:
        raise NotImplementedError

    def _add_noise(self, x: Tensor, levels: tuple[Level, ...], spatial_dims: int | None) -> Any:
        raise NotImplementedError


class GaussianNoise(_Noise):
    """`functional.gaussian_noise` with a level drawn for each image.

    Args:
        sigma: a number, or a (low, high) range from which each image draws uniformly. The default is Noise2Noise's.
        spatial_dims: 2 for images (..., C, H, W), or 3 for volumes (..., C, D, H, W).
        draws: the number of independent results, with the same levels. Above 1, they lie along a new first axis.
        clip: (low, high), to which the result is clamped.

    Raises:
        ValueError: if a level is out of range, or a range has low above high.
    """

    def __init__(
        self,
        sigma: LevelRange = (0.0, 50 / 255),
        *,
        spatial_dims: int | None = None,
        draws: int = 1,
        clip: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(draws, spatial_dims)
        self.sigma = _validate_range("sigma", sigma)
        self.clip = None if clip is None else checks.validate_interval("clip", clip)

    def _draw_levels(self, x: Tensor, spatial_dims: int | None) -> tuple[Level, ...]:
        return (draw_level(x, self.sigma, False, spatial_dims),)

    def _add_noise(self, x: Tensor, levels: tuple[Level, ...], spatial_dims: int | None) -> Tensor:
        return gaussian_noise(x, *levels, draws=self.draws, clip=self.clip)


class PoissonGaussianNoise(_Noise):
    """`functional.poisson_gaussian_noise` with levels drawn for each image, by default those of real cameras.

    The other arguments and the errors are those of `GaussianNoise`.

    Args:
        shot: a number, or a log-uniform range that starts above 0.
        read_var: a number or a uniform range. With None it follows `shot`, as in real cameras (Brooks et al. 2019).
        exact: False replaces the Poisson counts by normal values of the same variance.
    """

    def __init__(
        self,
        shot: LevelRange = CAMERA_SHOT_RANGE,
        read_var: LevelRange | None = None,
        *,
        exact: bool = True,
        spatial_dims: int | None = None,
        draws: int = 1,
        clip: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(draws, spatial_dims)
        self.shot = _validate_range("shot", shot)
        self.read_var = None if read_var is None else _validate_range("read_var", read_var)
        self.exact = exact
        self.clip = None if clip is None else checks.validate_interval("clip", clip)

    def _draw_levels(self, x: Tensor, spatial_dims: int | None) -> tuple[Level, ...]:
        shot = draw_level(x, self.shot, True, spatial_dims)
        if self.read_var is None:
            return shot, draw_camera_read_var(x, shot, spatial_dims)
        return shot, draw_level(x, self.read_var, False, spatial_dims)

    def _add_noise(self, x: Tensor, levels: tuple[Level, ...], spatial_dims: int | None) -> Tensor:
        return poisson_gaussian_noise(x, *levels, exact=self.exact, draws=self.draws, clip=self.clip)


class SensorNoise(_Noise):
    """`functional.sensor_noise` with levels drawn for each image, by default for a 12-bit sensor scaled to [0, 1].

    The other arguments and the errors are those of `GaussianNoise`.

    Args:
        shot: a number, or a log-uniform range that starts above 0.
        read_scale, tukey_lambda, row_sigma, quant_step: numbers or uniform ranges.
        planes_per_row: the number of consecutive channels in one sensor row: 2 for packed RGGB.
    """

    def __init__(
        self,
        shot: LevelRange = CAMERA_SHOT_RANGE,
        read_scale: LevelRange = (5e-4, 5e-3),
        tukey_lambda: LevelRange = (-0.24, 0.20),
        row_sigma: LevelRange = (1e-4, 1e-3),
        quant_step: LevelRange = 1 / 4095,
        *,
        planes_per_row: int = 1,
        spatial_dims: int | None = None,
        draws: int = 1,
        clip: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(draws, spatial_dims)
        self.shot = _validate_range("shot", shot)
        self.read_scale = _validate_range("read_scale", read_scale)
        self.tukey_lambda = _validate_range("tukey_lambda", tukey_lambda)
        self.row_sigma = _validate_range("row_sigma", row_sigma)
        self.quant_step = _validate_range("quant_step", quant_step)
        self.planes_per_row = validate_integer("planes_per_row", planes_per_row)
        self.clip = None if clip is None else checks.validate_interval("clip", clip)

    def _draw_levels(self, x: Tensor, spatial_dims: int | None) -> tuple[Level, ...]:
        shot = draw_level(x, self.shot, True, spatial_dims)
        others = (self.read_scale, self.tukey_lambda, self.row_sigma, self.quant_step)
        return shot, *(draw_level(x, level, False, spatial_dims) for level in others)

    def _add_noise(self, x: Tensor, levels: tuple[Level, ...], spatial_dims: int | None) -> Tensor:
        return sensor_noise(
            x, *levels, planes_per_row=self.planes_per_row, spatial_dims=spatial_dims, draws=self.draws, clip=self.clip
        )


class BernoulliNoise(_Noise):
    """`functional.bernoulli_noise` with a probability drawn for each image.

    The other arguments and the errors are those of `GaussianNoise`.

    Args:
        p: a number or a uniform range in [0, 1]. The default is Noise2Noise's.
        return_mask: also return a bool (..., 1, H, W) that is True where the pixel was kept.
    """

    def __init__(
        self, p: LevelRange = (0.0, 0.95), *, return_mask: bool = False, spatial_dims: int | None = None, draws: int = 1
    ) -> None:
        super().__init__(draws, spatial_dims)
        self.p = _validate_range("p", p)
        self.return_mask = return_mask

    def _draw_levels(self, x: Tensor, spatial_dims: int | None) -> tuple[Level, ...]:
        return (draw_level(x, self.p, False, spatial_dims),)

    def _add_noise(self, x: Tensor, levels: tuple[Level, ...], spatial_dims: int | None) -> Any:
        (p,) = levels
        if self.return_mask:
            return bernoulli_noise(x, p, return_mask=True, spatial_dims=spatial_dims, draws=self.draws)
        return bernoulli_noise(x, p, spatial_dims=spatial_dims, draws=self.draws)


class ImpulseNoise(_Noise):
    """`functional.impulse_noise` with a probability drawn for each image.

    It has the arguments and errors of `BernoulliNoise`.
    """

    def __init__(self, p: LevelRange = (0.0, 0.95), *, spatial_dims: int | None = None, draws: int = 1) -> None:
        super().__init__(draws, spatial_dims)
        self.p = _validate_range("p", p)

    def _draw_levels(self, x: Tensor, spatial_dims: int | None) -> tuple[Level, ...]:
        return (draw_level(x, self.p, False, spatial_dims),)

    def _add_noise(self, x: Tensor, levels: tuple[Level, ...], spatial_dims: int | None) -> Tensor:
        return impulse_noise(x, *levels, spatial_dims=spatial_dims, draws=self.draws)
