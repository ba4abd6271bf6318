"""The Winograd convolution against PyTorch's, on the shapes of FastUNet's layers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastdenoise.bench.case import Case, Step, Workload, require_close
from fastdenoise.conv import conv3x3, reference

plain_conv3x3 = partial(reference.convolve, kind="conv3x3", relu=False)


def create_workload(shape: tuple[int, int, int, int], training: bool) -> Workload:
    """The second layer of a residual block."""
    channels = shape[1]
    input, residual, grad = (torch.randn(shape).contiguous(memory_format=torch.channels_last) for _ in range(3))
    weight = torch.randn(channels, channels, 3, 3).contiguous(memory_format=torch.channels_last) / (3 * channels**0.5)
    leaves = [tensor.requires_grad_(training) for tensor in (input, weight, torch.randn(channels))]

    def step(convolution: Callable[..., Tensor], leaves: list[Tensor] = leaves) -> tuple[Tensor, ...]:
        output = convolution(*leaves, residual=residual)
        return (output, *torch.autograd.grad(output, leaves, grad)) if training else (output,)

    def check() -> None:
        exact = step(plain_conv3x3, [leaf.detach().double().requires_grad_(training) for leaf in leaves])
        names = "the output", "the input's gradient", "the weight's gradient", "the bias's gradient"
        for name, ours, expected in zip(names, step(conv3x3), exact, strict=False):
            require_close(name, ours, expected, 1e-5)

    baselines: dict[str, Step] = {
        "eager": partial(step, plain_conv3x3),
        "compiled": partial(step, torch.compile(plain_conv3x3)),
    }
    # Forward reads two images and writes one, and so does backward.
    return Workload(partial(step, conv3x3), baselines, check, input.nbytes * (6 if training else 3))


def list_cases(device: torch.device) -> list[Case]:
    def create_case(shape: tuple[int, int, int, int], training: bool) -> Case:
        name = "×".join(map(str, shape)) + ("" if training else ", forward only")
        return Case("conv3x3", name, partial(create_workload, shape, training))

    if device.type != "cpu":
        return []
    return [
        *(create_case(shape, True) for shape in [(8, 48, 32, 32), (16, 64, 24, 24), (16, 96, 12, 12), (8, 128, 4, 4)]),
        *(create_case(shape, False) for shape in [(1, 48, 321, 481), (1, 96, 128, 128)]),
    ]
