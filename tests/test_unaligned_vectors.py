"""Kernels read aligned vectors that cross planes, lines, patches and pixels. A neighbor must have no effect."""

import math

import pytest
import torch
from torch.testing import assert_close

import fastdenoise.functional as FD
from fastdenoise import SwitchNorm2d, use_backend

NCHW, NHWC = torch.contiguous_format, torch.channels_last


def check_against_reference(backend, op, x):
    def run_step(x):
        y = op(x := x.detach().requires_grad_())
        weights = torch.linspace(1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)
        return y.cpu(), torch.autograd.grad(y, x, weights * 64)[0].cpu()

    with use_backend("reference"):
        expected = run_step(x)
    tolerance = 2e-3 if x.dtype == torch.float16 else 1e-4
    for actual, value in zip(run_step(x.to(backend.device)), expected, strict=True):
        scale = value.nan_to_num().abs().max().item()
        assert_close(actual, value, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(5, 40, 7, 7), (3, 72, 3, 3), (3, 8, 1, 5), (3, 8, 93, 101), (4, 44, 14, 14)])
def test_switch_norm_on_odd_planes(fused_backend, shape, dtype):
    x = (torch.randn(shape) + torch.randn(*shape[:2], 1, 1)).to(dtype)
    x[1, 0, 0, 0] = x[1, -1, -1, -1] = math.nan  # next to the other samples, which share no statistics with it
    layer = SwitchNorm2d(shape[1], using_bn=False, activation="silu")
    check_against_reference(fused_backend, lambda x: layer.to(x.device)(x), x)


@pytest.mark.parametrize(("shape", "layout"), [((2, 24, 150, 160), NHWC), ((1, 2, 601, 603), NCHW)])
def test_switch_norm_on_planes_of_many_chunks(fused_backend, shape, layout):
    x = (torch.randn(shape) + torch.linspace(0, 9, shape[2])[:, None]).contiguous(memory_format=layout)
    layer = SwitchNorm2d(shape[1])
    check_against_reference(fused_backend, lambda x: layer.to(x.device)(x), x)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "patch_size", "stride"),
    [
        ((1, 3, 21, 371), torch.float16, NHWC, 16, 16),
        ((2, 3, 19, 33), torch.float16, NHWC, 7, 4),
        ((3, 1, 19, 1033), torch.float16, NCHW, 17, 9),
        ((1, 3, 11, 141), torch.float32, NCHW, (5, 9), (5, 9)),
        ((1, 3, 7, 9), torch.float16, NCHW, 16, 16),
    ],
)
def test_patch_losses_on_odd_lines(fused_backend, shape, dtype, layout, patch_size, stride):
    x, target = (torch.rand(shape).to(dtype, memory_format=layout) for _ in range(2))
    mask = torch.rand_like(x) < 0.9
    options = {"stride": stride, "loss": "charbonnier"}

    def mine(x):
        return FD.patch_ohem_loss(x, target.to(x.device), patch_size, mask=mask.to(x.device), **options)

    check_against_reference(fused_backend, mine, x.masked_fill(~mask, math.nan).contiguous(memory_format=layout))
    x[0, 0, 0, -1] = math.nan  # in one vector with the next line
    check_against_reference(fused_backend, lambda x: FD.patch_loss(x, target.to(x.device), patch_size, **options), x)


@pytest.mark.parametrize("class_count", [3, 8, 19, 150, 4099])
def test_cross_entropy_on_interleaved_classes(fused_backend, class_count):
    x, labels = torch.randn(135, class_count).half(), torch.randint(class_count, (135,))
    labels[1::3] = -100
    x[1::3] = math.nan
    check_against_reference(fused_backend, lambda x: FD.ohem_cross_entropy(x, labels.to(x.device), ratio=0.7), x)


@pytest.mark.parametrize("layout", [NCHW, NHWC])
def test_mining_with_64_bit_offsets(fused_backend, layout, monkeypatch):
    if fused_backend.name != "triton":
        pytest.skip("C++ offsets are always 64 bits wide")
    monkeypatch.setattr("fastdenoise.triton_kernels.common.MAX_INT32_EXTENT", 0)
    x, target = (torch.rand(1, 5, 91, 93).contiguous(memory_format=layout) for _ in range(2))
    check_against_reference(fused_backend, lambda x: FD.patch_ohem_loss(x, target.to(x.device), 12, stride=8), x)
    check_against_reference(fused_backend, lambda x: FD.ohem_cross_entropy(x, target.argmax(1).to(x.device)), x)
