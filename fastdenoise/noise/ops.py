"""The public noise functions, and the path that they share: validate, select a backend, draw a key, sample."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Generator, Tensor

from fastdenoise._checks import create_graph_input, get_accumulation_dtype, validate_integer
from fastdenoise._runtime.entry_points import Bound, create_entry_point, overridable, select_backend
from fastdenoise._torch_internals import requires_reference_backend
from fastdenoise.noise import checks, fused, reference
from fastdenoise.noise.constants import INTEGER_DTYPES, MAX_LEVELS, MODELS, NO_CLIP, Level, Operands, Settings
from fastdenoise.noise.keys import create_key_source
from fastdenoise.noise.layout import MAX_INPUT_RANK

_MAX_TRACED_SIZE = 1 << 9


@overridable
def gaussian_noise(
    x: Tensor,
    sigma: Level,
    *,
    draws: int = 1,
    clip: tuple[float, float] | None = None,
    generator: Generator | None = None,
    seed: int | None = None,
) -> Tensor:
    """Returns x + sigma * n, with n standard normal. It is differentiable in `x` and `sigma`, and stores no noise.

    Args:
        x: any shape; floating-point, uint8 or uint16. For integers, levels and `clip` refer to a white of 1, and the
            result is clamped and rounded.
        sigma: a level: a non-negative number, or a tensor that broadcasts to `x`.
        draws: the number of independent results. Above 1, they lie along a new first axis.
        clip: (low, high), to which the result is clamped. That biases its mean.
        generator: replaces torch's global generator.
        seed: gives the same noise on every call.

    Returns:
        A tensor with the shape, dtype and memory format of `x`, or of shape (draws, ...) for several draws.

    Raises:
        TypeError: if `x` has another dtype.
        ValueError: if a level is out of range or does not broadcast, or both `seed` and `generator` are given.
            An invalid value inside a level tensor gives NaN at that element.
    """
    return _add_noise((x, generator, seed, clip, sigma), ("gaussian", draws, 1, False, 2))


@overridable
def poisson_gaussian_noise(
    x: Tensor,
    shot: Level,
    read_var: Level,
    *,
    exact: bool = True,
    draws: int = 1,
    clip: tuple[float, float] | None = None,
    generator: Generator | None = None,
    seed: int | None = None,
) -> Tensor:
    """Returns shot * Poisson(x / shot) + N(0, read_var), with mean x and variance shot * max(x, 0) + read_var.

    The gradients in `x`, `shot` and `read_var` are those of x + sqrt(variance) * z, with the standardized noise z held
    fixed. For the exact form they are unbiased for any loss that is quadratic in the result. Where the variance is 0,
    the result is `x` and only `x` has a gradient.

    The other arguments, the result and the errors are those of `gaussian_noise`.

    Args:
        shot: the level of shot noise, which is the value of one photon.
        read_var: the level of read noise, as a variance.
        exact: False gives x + sqrt(variance) * n, with n standard normal.
    """
    model = "poisson_gaussian" if exact else "heteroscedastic"
    return _add_noise((x, generator, seed, clip, shot, read_var), (model, draws, 1, False, 2))


@overridable
def sensor_noise(
    x: Tensor,
    shot: Level,
    read_scale: Level = 0.0,
    tukey_lambda: Level = 0.0,
    row_sigma: Level = 0.0,
    quant_step: Level = 0.0,
    *,
    planes_per_row: int = 1,
    spatial_dims: int | None = None,
    draws: int = 1,
    clip: tuple[float, float] | None = None,
    generator: Generator | None = None,
    seed: int | None = None,
) -> Tensor:
    """Adds the noise of a low-light sensor (Wei et al. 2020) to raw images (..., C, H, W).

    The gradient in `x` is that of the mean, 1. A level that requires a gradient is a ValueError.

    The other arguments, the result and the errors are those of `gaussian_noise`.

    Args:
        shot: the level of shot noise, shot * Poisson(x / shot).
        read_scale: the scale of Tukey-lambda read noise.
        tukey_lambda: its shape, in [-1, 1].
        row_sigma: the standard deviation of one normal value for each sensor row.
        quant_step: the width of uniform quantization noise.
        planes_per_row: the number of consecutive channels in one sensor row: 2 for packed RGGB. It must divide C.
        spatial_dims: locates the channel axis, as in `bernoulli_noise`.
    """
    levels = (shot, read_scale, tukey_lambda, row_sigma, quant_step)
    return _add_noise((x, generator, seed, clip, *levels), ("sensor", draws, planes_per_row, False, spatial_dims))


@overload
def bernoulli_noise(
    x: Tensor,
    p: Level,
    *,
    return_mask: Literal[False] = False,
    spatial_dims: int | None = None,
    draws: int = 1,
    generator: Generator | None = None,
    seed: int | None = None,
) -> Tensor: ...
@overload
def bernoulli_noise(
    x: Tensor,
    p: Level,
    *,
    return_mask: Literal[True],
    spatial_dims: int | None = None,
    draws: int = 1,
    generator: Generator | None = None,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]: ...
@overridable
def bernoulli_noise(
    x: Tensor,
    p: Level,
    *,
    return_mask: bool = False,
    spatial_dims: int | None = None,
    draws: int = 1,
    generator: Generator | None = None,
    seed: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sets each pixel of (..., C, H, W) to 0 in all channels with probability `p`. Nothing is rescaled.

    The other arguments, the result and the errors are those of `gaussian_noise`.

    Args:
        p: a number in [0, 1], or a tensor that broadcasts to (..., 1, H, W) and requires no gradient.
        return_mask: also return a bool (..., 1, H, W) that is True where the pixel was kept.
        spatial_dims: 2 for images, or 3 for volumes (..., C, D, H, W). An input of five or more axes requires it.
    """
    return _add_noise((x, generator, seed, None, p), ("bernoulli", draws, 1, return_mask, spatial_dims))


@overridable
def impulse_noise(
    x: Tensor,
    p: Level,
    *,
    spatial_dims: int | None = None,
    draws: int = 1,
    generator: Generator | None = None,
    seed: int | None = None,
) -> Tensor:
    """With probability `p`, gives a pixel of (..., C, H, W) a random color, uniform in [0, 1] in each channel.

    It has the arguments and errors of `bernoulli_noise`, and returns a tensor like `x`.
    """
    return _add_noise((x, generator, seed, None, p), ("impulse", draws, 1, False, spatial_dims))


def _convert_levels(x: Tensor, tensors: list[Any], numbers: list[Any]) -> None:
    """In place. A number that changes between compiled calls becomes a tensor, and float64 goes only with float64."""
    for index, (tensor, number) in enumerate(zip(tensors, numbers, strict=True)):
        if isinstance(number, torch.SymFloat):
            tensors[index], numbers[index] = create_graph_input(number, x), 0.0
        elif tensor is not None and (tensor.dtype is torch.float64) != (x.dtype is torch.float64):
            tensors[index] = tensor.to(get_accumulation_dtype(x.dtype))


def _sample_reference(
    x: Tensor, generator: Generator | None, seed: int | None, tensors: list[Any], numbers: list[float],
    settings: Settings, return_mask: bool,
) -> Any:  # fmt: skip
    if seed is not None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            raise ValueError(f"a graph of plain torch ops cannot hold seed={seed}: use torch.manual_seed instead")
        generator = None if x.is_meta else Generator(x.device).manual_seed(seed)
    model = settings.model
    outcome = reference.draw_outcome(model, settings.draws, settings.planes_per_row, numbers, generator, x, *tensors)
    noisy = reference.apply_outcome(model, outcome, numbers, x, *tensors)
    return (noisy, outcome != 0) if return_mask else noisy


def _bind_fused(operands: Sequence[Any], settings: Settings, return_mask: bool) -> Bound:
    """A function of `Operands`."""
    if (x := Operands(*operands).x).dim() > MAX_INPUT_RANK:
        return functools.partial(_sample_flattened, settings, return_mask, x.shape[:-3])
    sample = fused.forward.bind(operands, settings, fused.NoiseFunction, "output")
    if not return_mask:
        return sample
    sample_mask = fused.kept_pixels.bind(operands, settings, None, "output")
    return lambda *operands: (sample(*operands), sample_mask(*operands))


def _sample_flattened(settings: Settings, return_mask: bool, leading: Sequence[int], *operands: Any) -> Any:
    """Merges the axes before (C, H, W), of which the kernels take only a few."""
    tensors, others = operands[: 1 + MAX_LEVELS], operands[1 + MAX_LEVELS :]
    flat = [None if t is None else t.expand(*leading, *(1, 1, 1, *t.shape)[-3:]).flatten(0, -4) for t in tensors]
    result = _bind_fused((*flat, *others), settings, return_mask)(*flat, *others)
    return tuple(t.unflatten(-4, leading) for t in result) if return_mask else result.unflatten(-4, leading)


def _has_readable_tensors(levels: Sequence[Any]) -> bool:
    """Whether some levels are tensors, whose values the host can read without waiting or breaking a graph."""
    tensors = [level for level in levels if isinstance(level, Tensor)]
    if not tensors or torch.compiler.is_compiling() or requires_reference_backend(tensors):
        return False
    return all(tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)


def _move_channels(tensor: Any) -> Any:
    """Views volumes (..., C, D, H, W), or a level that broadcasts to them, as slices (..., D, C, H, W)."""
    if not isinstance(tensor, Tensor) or tensor.dim() < 3:
        return tensor
    return tensor.unsqueeze(-3) if tensor.dim() == 3 else tensor.transpose(-4, -3)


def _bind_volumes(x: Tensor, generator: Any, seed: Any, clip: Any, levels: Sequence[Any], *options: Any) -> Bound:
    """`options` are those of the call on slices."""
    add_noise = _bind_noise(_move_channels(x), generator, seed, clip, *map(_move_channels, levels), *options)
    has_channels = x.dim() > 3

    def restore_axes(slices: Tensor) -> Tensor:
        return slices.transpose(-4, -3) if has_channels else slices.squeeze(-3)

    def add_volume_noise(x: Tensor, generator: Any, seed: Any, clip: Any, *levels: Any) -> Any:
        result = add_noise(_move_channels(x), generator, seed, clip, *map(_move_channels, levels))
        return tuple(map(restore_axes, result)) if isinstance(result, tuple) else restore_axes(result)

    return add_volume_noise


def _bind_noise(x: Tensor, generator: Any, seed: Any, clip: Any, *arguments: Any) -> Bound:
    """Numbers are operands, so that a level that changes at each step needs no new plan. Each call validates them."""
    *levels, name, draws, planes_per_row, return_mask, spatial_dims, requested = arguments
    model = MODELS[name]
    checks.check_image("x", x)
    draws = validate_integer("draws", draws, 1, checks.MAX_COUNT)
    planes_per_row = validate_integer("planes_per_row", planes_per_row, 1, checks.MAX_COUNT)
    spatial_dims = checks.validate_spatial_dims(spatial_dims)
    spatial_dims = checks.resolve_spatial_dims(x, spatial_dims) if model.per_pixel or planes_per_row > 1 else 2
    checks.check_planes_per_row(x, planes_per_row, spatial_dims)
    for level_name, level in zip(model.levels, levels, strict=True):
        if isinstance(level, Tensor):
            checks.check_level_tensor(model, level_name, level, x, spatial_dims)
    if spatial_dims == 3:
        return _bind_volumes(x, generator, seed, clip, levels, name, draws, planes_per_row, return_mask, 2, requested)

    is_seeded = seed is not None or generator is not None  # the formula would draw another stream
    backend = select_backend(model.op, (x, *levels), requested, -1 if is_seeded else _MAX_TRACED_SIZE)
    settings = Settings(name, backend, draws, planes_per_row)
    needs_conversion = any(
        isinstance(level, torch.SymFloat) or (isinstance(level, Tensor) and level.dtype != x.dtype) for level in levels
    )
    checks_level_values = x.dtype in INTEGER_DTYPES and _has_readable_tensors(levels)
    draw_key = create_key_source(x)
    samplers: dict[bool, Bound] = {}  # by whether the key is passed by value

    def add_noise(x: Tensor, generator: Any, seed: Any, clip: Any, *levels: Any) -> Any:
        if generator is not None:
            checks.check_generator(x, generator, seed)
        elif seed is not None:
            seed = validate_integer("seed", seed, 0, 2**64 - 1)
        numbers, tensors = checks.split_levels(model, levels)
        if checks_level_values:
            checks.check_level_values(model, tensors)
        if needs_conversion:
            _convert_levels(x, tensors, numbers)
        numbers += NO_CLIP if clip is None else checks.validate_interval("clip", clip)
        if backend == "reference":
            return _sample_reference(x, generator, seed, tensors, numbers, settings, return_mask)
        key_tensor, key = draw_key(generator, seed)
        operands = x, *tensors, key_tensor, key, numbers
        if (sample := samplers.get(key_tensor is None)) is None:
            sample = samplers[key_tensor is None] = _bind_fused(operands, settings, return_mask)
        return sample(*operands)

    return add_noise


_add_noise = create_entry_point(_bind_noise)
