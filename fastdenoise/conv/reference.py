"""The convolutions in plain torch."""

import torch.nn.functional as F
from torch import Tensor


def pixel_shuffle(images: Tensor) -> Tensor:
    """By a factor of 2. On an empty batch, torch's own two shuffles get the shape or that of the gradient wrong."""
    batch, channels, height, width = images.shape
    return F.pixel_shuffle(images, 2) if batch else images.reshape(0, channels // 4, 2 * height, 2 * width)


def pixel_unshuffle(images: Tensor) -> Tensor:
    batch, channels, height, width = images.shape
    return F.pixel_unshuffle(images, 2) if batch else images.reshape(0, 4 * channels, height // 2, width // 2)


def apply_glu(images: Tensor) -> Tensor:
    """Along the last axis, the result and the gradient stay channels-last."""
    return F.glu(images.movedim(1, -1)).movedim(-1, 1)


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, kind: str, relu: bool
) -> Tensor:
    output = F.conv2d(input, weight, bias, stride=2 if kind == "downsample" else 1, padding=weight.shape[3] // 3)
    if kind == "conv3x3_glu":
        output = apply_glu(output)
    if kind == "upsample":
        output = pixel_shuffle(output)
    if relu:
        output = output.relu_()
    return output if residual is None else output + residual


def apply_gate(grad: Tensor, output: Tensor | None) -> Tensor:
    """The gradient before the ReLU that gave `output`, if there was one."""
    return grad if output is None else grad.masked_fill(output <= 0, 0)
