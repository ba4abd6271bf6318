"""Checks the arguments, and chooses between the kernels and plain torch.

Eager float32 calls on the CPU run the kernels, which return channels-last images and first copy images in any
other layout. The thread count changes none of their bits. Every other call runs the formula in its docstring.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdenoise._checks import check_tensor
from fastdenoise._runtime.entry_points import Bound, create_entry_point, overridable, select_backend
from fastdenoise._runtime.op import requires_gradient
from fastdenoise._torch_internals import has_direct_memory_access
from fastdenoise.conv import fused, reference
from fastdenoise.conv.constants import TAP_COUNTS, Settings

# With fewer on both sides, the tile transforms cost more than they save.
_MIN_CHANNEL_COUNT = 9
_GLU_CHANNEL_MULTIPLE = 32  # values and gates are whole vectors


def _check_input_and_weight(input: Tensor, weight: Tensor, taps: int) -> None:
    check_tensor("input", input)
    check_tensor("weight", weight)
    if input.dim() != 4:
        raise ValueError(f"input must have shape (N, C, H, W), got {tuple(input.shape)}")
    channels = input.shape[1]
    if weight.shape[1:] != (channels, taps, taps):
        raise ValueError(f"weight must have shape (outputs, {channels}, {taps}, {taps}), got {tuple(weight.shape)}")


def _check_optional(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None:
        check_tensor(name, tensor)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def _check_arguments(input: Tensor, weight: Tensor, bias: Any, residual: Any, kind: str, relu: bool) -> None:
    _check_input_and_weight(input, weight, TAP_COUNTS[kind])
    _check_optional("bias", bias, weight.shape[0])
    if kind == "upsample" and weight.shape[0] % 4:
        raise ValueError(f"weight must have a multiple of 4 output channels, got {weight.shape[0]}")
    if kind == "conv3x3_glu" and weight.shape[0] % 2:
        raise ValueError(f"weight must have an even number of output channels, got {weight.shape[0]}")
    shape = fused.compute_output_shape(input, weight, kind)
    _check_optional("skip" if kind == "upsample" else "residual", residual, *shape)
    if relu and residual is not None:
        raise ValueError("relu=True cannot be combined with a residual")


def _is_supported(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32 and has_direct_memory_access(tensor) and tensor.numel() > 0


def _bind_convolution(
    input: Tensor, weight: Tensor, bias: Any, residual: Any, kind: str, relu: bool, requested: str | None
) -> Bound:
    operands = input, weight, bias, residual
    _check_arguments(*operands, kind, relu)
    is_fused = (
        not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        and all(tensor is None or _is_supported(tensor) for tensor in operands)
        and not (kind == "conv3x3" and max(weight.shape[:2]) < _MIN_CHANNEL_COUNT)
        and not (kind == "conv3x3_glu" and weight.shape[0] % _GLU_CHANNEL_MULTIPLE)
        and not (kind == "downsample" and any(size % 2 for size in input.shape[2:]))
        # A GPU backend that was requested is meant for the model's other ops.
        and requested in (None, "cpu")
        and select_backend("conv3x3", operands, requested) == "cpu"
    )
    if not is_fused:
        return functools.partial(reference.convolve, kind=kind, relu=relu)
    settings = Settings(kind, bool(relu), kind == "conv3x3_glu" and requires_gradient(operands), "cpu")
    return fused.forward.bind(operands, settings, fused.ConvolutionFunction, "output")


_call_convolution = create_entry_point(_bind_convolution)


def _convolve(operands: tuple[Any, ...], options: tuple[str, bool]) -> Tensor:
    if is_dynamo_compiling():  # which gets the formula at any size
        return _bind_convolution(*operands, *options, None)(*operands)  # type: ignore[call-arg]
    return _call_convolution(operands, options)


@overridable
def conv3x3(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False, residual: Tensor | None = None
) -> Tensor:
    """`conv2d(input, weight, bias, padding=1)`, followed by a ReLU or by adding `residual` (not both).

    The kernel is Winograd's F(4x4, 3x3), which works on tiles of 4x4 outputs. Rounding error is relative to the
    largest input that a tile reads, and a NaN or an infinity may spread, as NaN, over the tiles that read it.

    Args:
        input: (N, C, H, W).
        weight: (outputs, C, 3, 3).
        bias: (outputs,).
        residual: (N, outputs, H, W).
    """
    return _convolve((input, weight, bias, residual), ("conv3x3", relu))


@overridable
def conv3x3_glu(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`glu(conv3x3(input, weight, bias), dim=1)`. The kernel serves a multiple of 16 outputs.

    Args:
        input: (N, C, H, W).
        weight: (2 * outputs, C, 3, 3): the values, then the gates.
        bias: (2 * outputs,).
    """
    return _convolve((input, weight, bias, None), ("conv3x3_glu", False))


@overridable
def downsample(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`conv2d(input, weight, bias, stride=2)`. The kernel serves even H and W.

    Args:
        input: (N, C, H, W).
        weight: (outputs, C, 2, 2).
        bias: (outputs,).
    """
    return _convolve((input, weight, bias, None), ("downsample", False))


@overridable
def upsample(input: Tensor, weight: Tensor, skip: Tensor | None = None) -> Tensor:
    """`pixel_shuffle(conv2d(input, weight), 2) + skip`.

    Args:
        input: (N, C, H, W).
        weight: (4 * outputs, C, 1, 1).
        skip: (N, outputs, 2 * H, 2 * W).
    """
    return _convolve((input, weight, None, skip), ("upsample", False))
