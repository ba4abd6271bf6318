"""The launches that the Triton launchers make, compiled for real GPUs without one."""

import functools

import pytest
import torch

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise.norm import switch_norm
from tests.support.ahead_of_time import compile_launches, each_target

pytest.importorskip("triton")

WHOLE_TENSOR_KERNELS = {"measure_chunks_kernel", "normalize_kernel", "sum_chunks_kernel", "input_gradient_kernel"}


def forward_and_backward(shape, dtype, channels_last=False, has_residual=False, **options):
    x = torch.empty(shape, dtype=dtype)  # never touched, so its size costs nothing
    if channels_last:
        x = x.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    real = get_accumulation_dtype(dtype)
    weight, logits = torch.empty(shape[1], dtype=real), torch.empty(2 if len(shape) == 2 else 3, dtype=real)
    buffers = {"running_mean": weight, "running_var": weight.clone()}
    residual = torch.empty_like(x) if has_residual else None
    y = switch_norm(x.requires_grad_(), *[weight.clone()] * 2, logits, logits, residual=residual, **buffers, **options)
    torch.autograd.grad(y, x, y)


def scenario(*arguments, **options):
    return functools.partial(forward_and_backward, *arguments, **options)


ALIGNED = {
    "planar": scenario((8, 64, 56, 56), torch.float32, has_residual=True, activation="relu"),
    "channels_last": scenario(
        (32, 256, 128, 128), torch.bfloat16, channels_last=True, activation="silu", num_groups=32
    ),
    "odd, eval": scenario((32, 1024, 7, 7), torch.float16, activation="relu", training=False),
}
OTHERS = {
    "three channels": scenario((2, 3, 321, 481), torch.float64, channels_last=True, activation="leaky_relu"),
    "points": scenario((256, 1024), torch.bfloat16),
    "over 2**31": scenario((2, 2, 2**14, 2**15 + 8), torch.bfloat16),
}
LAUNCH_COUNTS = {"points": 4, "channels_last": 8, "three channels": 8, "over 2**31": 8}


@each_target
def test_launches_compile_without_spills_and_with_wide_loads(target):
    for name, launches in compile_launches(target, ALIGNED | OTHERS).items():
        assert len(launches) == LAUNCH_COUNTS.get(name, 6), name
        for launch in launches:
            assert launch.spilled_bytes == 0, (name, launch.kernel)
            if name in ALIGNED and launch.kernel in WHOLE_TENSOR_KERNELS:
                assert launch.has_16_byte_loads, (name, launch.kernel)
