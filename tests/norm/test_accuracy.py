"""Inputs on which the authors' module gives NaN, an error or a wrong value."""

import pytest
import torch

from fastdenoise import SwitchNorm1d, SwitchNorm2d
from tests.norm.oracle import PARAMETERS, assert_agree, check_layer, expected_step, random_input, random_layer, step

SHAPE = (2, 4, 8, 8)
layouts = pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels_last"]
)


def largest_error(x):
    layer = SwitchNorm2d(x.shape[1], device=x.device)
    expected = expected_step(layer, x, x)["y"]
    return (layer(x).detach().cpu() - expected).abs().max()


@layouts
@pytest.mark.parametrize("shape", [SHAPE, (2, 3, 97, 101), (40, 70, 2, 2)], ids=str)
@pytest.mark.parametrize(("offset", "limit"), [(1000, 2e-4), (10000, 2e-3)])
def test_a_large_offset(backend, layout, shape, offset, limit):
    x = torch.randn(shape) + offset
    assert largest_error(x.to(backend.device, memory_format=layout)) < limit


@layouts
@pytest.mark.parametrize("shape", [SHAPE, (2, 3, 97, 101)], ids=str)
def test_a_constant_gives_exactly_the_bias(backend, layout, shape):
    layer = random_layer(shape, backend.device)
    y = layer(torch.full(shape, 100.1).to(backend.device, memory_format=layout))
    assert torch.equal(y, layer.bias.expand(shape))


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"), [(torch.float16, 1, 100), (torch.float16, 300, 0), (torch.bfloat16, 1, 30)], ids=str
)
def test_half_input_far_from_unit_scale_with_float32_parameters(backend, dtype, scale, offset):
    x = (torch.randn(SHAPE) * scale + offset).to(backend.device, dtype)
    check_layer(random_layer(SHAPE, backend.device), x)


@layouts
@pytest.mark.parametrize("position", [0, 1, 4096, -1])
def test_an_outlier_anywhere_in_the_plane(backend, layout, position):
    x = torch.randn(2, 3, 97, 101)
    x.flatten(2)[:, :, position] = 1e6
    check_layer(random_layer(x.shape, backend.device), x.to(backend.device, memory_format=layout))


@layouts
def test_planes_of_millions_of_values(backend, layout):
    if backend.interpreted and layout is torch.channels_last:
        pytest.skip("the interpreter needs half a minute for each layout")
    x = torch.randn(1, 1 if backend.interpreted else 3, 1500, 1400) + 1000
    assert largest_error(x.to(backend.device, memory_format=layout)) < 2e-4


@pytest.mark.parametrize("shape", [(3, 4, 1, 1), (1, 4, 1, 1), (1, 4), (4, 1), (1, 4, 1)], ids=str)
def test_the_variance_of_one_value_is_zero(backend, shape):
    layer = random_layer(shape, backend.device, torch.float64)
    results = check_layer(layer, random_input(shape, backend.device, torch.float64))
    assert results["running_var"].isfinite().all()


@pytest.mark.parametrize("shape", [(0, 4, 8, 8), (2, 4, 0, 8), (0, 4), (2, 4, 0)], ids=str)
def test_empty_input_leaves_the_buffers_and_gives_zero_gradients(backend, shape):
    layer = random_layer(shape, backend.device)
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    x = torch.zeros(shape, device=backend.device)
    zeros = {name: torch.zeros_like(getattr(layer, name)) for name in PARAMETERS}
    torch.testing.assert_close(step(layer, x, x), {"y": x, "x": x, **zeros, **before}, rtol=0, atol=0)


@layouts
def test_a_crop_and_a_transpose(backend, layout):
    x = random_input((2, 4, 10, 11), backend.device).contiguous(memory_format=layout)
    cropped = check_layer(random_layer(SHAPE, backend.device), x[:, :, 1:9, 2:10])
    assert cropped["y"].is_contiguous(memory_format=layout)
    check_layer(random_layer(SHAPE, backend.device), x[:, :, :8, :8].transpose(2, 3))


@pytest.mark.parametrize("convert", ["half", "bfloat16"])
def test_buffers_stay_float32_and_exact_under_half_precision(convert):
    layer = random_layer(SHAPE)
    before = layer.running_var.clone()
    getattr(torch.nn.Sequential(layer), convert)()
    assert layer.weight.dtype == getattr(torch, convert.replace("half", "float16"))
    torch.testing.assert_close(layer.running_var, before, rtol=0, atol=0)
    layer.load_state_dict({name: value.bfloat16() for name, value in layer.state_dict().items()}, assign=True)
    assert layer.running_var.dtype == SwitchNorm1d(2, dtype=torch.float16).running_var.dtype == torch.float32
    assert layer.double().running_var.dtype == torch.float64


def test_a_slow_running_average_does_not_stall_in_bfloat16():
    layer = SwitchNorm2d(4, momentum=0.997).bfloat16()
    x = torch.randn(SHAPE).bfloat16()
    for _ in range(2000):
        layer(x)
    one_step = SwitchNorm2d(4, momentum=0)
    one_step(x)
    torch.testing.assert_close(layer.running_var, one_step.running_var * (1 - 0.997**2000), rtol=1e-4, atol=0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_second_forward_before_the_first_backward(backend, training, create_graph):
    layer = random_layer(SHAPE, backend.device).train(training)
    x = random_input(SHAPE, backend.device).requires_grad_()
    grad = torch.randn_like(x)
    expected = expected_step(layer, x, grad)
    y = layer(x)
    layer.train()(x * 3 + 1)
    (found,) = torch.autograd.grad(y, x, grad, create_graph=create_graph)
    assert_agree({"x": found}, {"x": expected["x"]})
