"""Plans the C++ kernels, which take dense channels-last images and a weight in either dense layout."""

import dataclasses
from typing import Any

from fastdenoise._runtime.layouts import compute_dense_strides, get_memory_order
from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.conv.constants import (
    CHANNELS_LAST,
    BackwardOperands,
    BackwardSettings,
    Gradients,
    Operands,
    Results,
    Settings,
)


def _get_weight_strides(weight: TensorSpec) -> tuple[int, int, int]:
    """Of its dense form: between output channels, input channels and taps."""
    out_stride, in_stride, _, tap_stride = compute_dense_strides(weight.shape, get_memory_order(weight))
    return out_stride, in_stride, tap_stride


def _describe_convolution(input: TensorSpec, weight: TensorSpec, is_adjoint: bool = False) -> dict[str, int]:
    """The adjoint swaps the channels' roles, and reads the taps backwards."""
    (batch_size, _, height, width), (out_channels, in_channels, _, _) = input.shape, weight.shape
    out_stride, in_stride, tap_stride = _get_weight_strides(weight)
    if is_adjoint:
        out_channels, in_channels = in_channels, out_channels
        out_stride, in_stride, tap_stride = in_stride, out_stride, -tap_stride
    sizes = {"batch_size": batch_size, "height": height, "width": width}
    channels = {"in_channels": in_channels, "out_channels": out_channels}
    return sizes | channels | {"out_stride": out_stride, "in_stride": in_stride, "tap_stride": tap_stride}


def _describe_resampling(coarse: TensorSpec, fine: TensorSpec, weight: TensorSpec, kind: str) -> dict[str, int]:
    batch_size, channel_count, height, width = coarse.shape
    # The outputs of an upsampling weight are [fine channel][tap].
    strides = _get_weight_strides(weight) if kind == "downsample" else (1, 4 * channel_count, channel_count)
    sizes = {"pixel_count": batch_size * height * width, "width": width}
    channels = {"coarse_channels": channel_count, "fine_channels": fine.shape[1]}
    return sizes | channels | dict(zip(("coarse_stride", "fine_stride", "tap_stride"), strides, strict=True))


def plan_forward(
    builder: PlanBuilder, operands: Operands[TensorSpec], results: Results[TensorSpec], settings: Settings
) -> None:
    input, residual = (builder.make_dense(images, CHANNELS_LAST) for images in (operands.input, operands.residual))
    weight = builder.make_dense(operands.weight, get_memory_order(operands.weight))
    bias, output = builder.make_dense(operands.bias), results.output
    tensors: dict[str, Any] = {"input": input, "weight": weight, "output": output}
    if settings.kind in ("conv3x3", "conv3x3_glu"):
        tensors |= {"gate": None, "bias": bias, "residual": residual, "sigmoid": results.sigmoid}
        shape, glu = _describe_convolution(input, weight), settings.kind == "conv3x3_glu"
        builder.add_cpu_kernel("conv", "convolve", shape=shape, relu=settings.relu, glu=glu, **tensors)
    else:
        coarse, fine = (output, input) if settings.kind == "downsample" else (input, output)
        shape = _describe_resampling(coarse, fine, weight, settings.kind)
        builder.add_cpu_kernel("conv", settings.kind, shape=shape, addend=bias or residual, **tensors)


def _plan_glu_gradient(
    builder: PlanBuilder, grad_output: TensorSpec, output: TensorSpec, sigmoid: TensorSpec
) -> TensorSpec:
    """Returns the gradient of the convolution's own output."""
    batch_size, channel_count, height, width = output.shape
    sigmoid = builder.make_dense(sigmoid, CHANNELS_LAST)
    grad_hidden = builder.add_temporary((batch_size, 2 * channel_count, height, width), output.dtype, CHANNELS_LAST)
    builder.add_cpu_kernel(
        "conv", "compute_glu_gradient", pixel_count=batch_size * height * width, channel_count=channel_count,
        grad_output=grad_output, output=output, sigmoid=sigmoid, grad_hidden=grad_hidden,
    )  # fmt: skip
    return grad_hidden


def plan_backward(
    builder: PlanBuilder,
    operands: BackwardOperands[TensorSpec],
    gradients: Gradients[TensorSpec],
    settings: BackwardSettings,
) -> None:
    grad_output, gate = (builder.make_dense(images, CHANNELS_LAST) for images in (operands.grad_output, operands.gate))
    input = builder.make_dense(operands.input, CHANNELS_LAST) if settings.needs_weight else operands.input
    weight = builder.make_dense(operands.weight, get_memory_order(operands.weight))
    parameter_gradients = {"grad_weight": gradients.grad_weight, "grad_bias": gradients.grad_bias}
    if operands.sigmoid is not None:
        grad_output, gate = _plan_glu_gradient(builder, grad_output, gate, operands.sigmoid), None
    adjoint = {"input": grad_output, "output": gradients.grad_input}
    if settings.kind in ("conv3x3", "conv3x3_glu"):
        if settings.needs_weight:
            builder.add_cpu_kernel(
                "conv", "compute_parameter_gradients", shape=_describe_convolution(input, weight),
                input=input, grad_output=grad_output, gate=gate, **parameter_gradients,
            )  # fmt: skip
        if settings.needs_input:
            shape = _describe_convolution(input, weight, is_adjoint=True)
            last_tap_offset = weight.byte_offset - 8 * shape["tap_stride"] * weight.dtype.itemsize
            builder.add_cpu_kernel(
                "conv", "convolve", shape=shape, weight=dataclasses.replace(weight, byte_offset=last_tap_offset),
                gate=gate, bias=None, residual=None, sigmoid=None, relu=False, glu=False, **adjoint,
            )  # fmt: skip
        return
    coarse, fine = (grad_output, input) if settings.kind == "downsample" else (input, grad_output)
    shape = _describe_resampling(coarse, fine, weight, settings.kind)
    if settings.needs_input:
        kernel = "upsample" if settings.kind == "downsample" else "downsample"
        builder.add_cpu_kernel("conv", kernel, shape=shape, weight=weight, addend=None, **adjoint)
    if settings.needs_weight:
        builder.add_cpu_kernel(
            "conv", "compute_resampling_gradients", shape=shape, coarse=coarse, fine=fine, **parameter_gradients
        )
