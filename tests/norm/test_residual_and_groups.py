"""The fused add, the activations and the groups, against the oracle and torch's own layers."""

import copy

import pytest
import torch
import torch.nn.functional as F

from fastdenoise import SwitchNorm2d, use_backend
from fastdenoise.bench.measure import measure_saved_bytes
from tests.norm.oracle import ACTIVATIONS, check_layer, expected_output, random_input, random_layer

FORMS = {
    "planar": ((3, 6, 7, 7), False),
    "channels_last": ((3, 6, 7, 7), True),
    "points": ((21, 6), False),
}


def check_residual_layer(shape, channels_last, device="cpu", dtype=torch.float32, has_residual=True, **options):
    layer = random_layer(shape, device, dtype, **options)
    x, residual = (random_input(shape, device, dtype, channels_last) for _ in range(2))
    layer.weight.detach().mul_(3)  # so that values pass 6, where two activations have a kink
    check_layer(layer, x, residual=residual if has_residual else None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_on_each_instruction_set(instruction_set, activation, dtype):
    for shape, channels_last in FORMS.values():
        for has_residual in False, True:
            check_residual_layer(shape, channels_last, "cpu", dtype, has_residual, activation=activation)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("form", "dtype", "options"),
    [
        ("planar", torch.float32, {"activation": "relu", "num_groups": 2}),
        ("planar", torch.float64, {"activation": "gelu", "num_groups": 6, "unbiased": False}),
        ("channels_last", torch.bfloat16, {"activation": "relu"}),
        ("channels_last", torch.float32, {"activation": "hardswish", "num_groups": 3}),
        ("channels_last", torch.float64, {"activation": "leaky_relu", "negative_slope": -0.3}),
        ("points", torch.float32, {"activation": "relu6", "num_groups": 2, "unbiased": False}),
    ],
    ids=str,
)
def test_residual_and_groups_on_each_backend(backend, form, dtype, options):
    check_residual_layer(*FORMS[form], backend.device, dtype, **options)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 40, 67, 71), (3001, 20), (9, 60, 300)], ids=str)
def test_inputs_of_several_chunks_and_threads(instruction_set, shape, channels_last):
    check_residual_layer(shape, channels_last, dtype=torch.float64, activation="relu", num_groups=4)


@pytest.mark.parametrize(("index", "torch_norm"), [(0, F.instance_norm), (1, lambda x: F.group_norm(x, 3))])
def test_a_pure_biased_component_is_torchs_layer(backend, index, torch_norm):
    layer = SwitchNorm2d(6, using_bn=False, num_groups=3, unbiased=False, device=backend.device)
    for logits in layer.mean_weight, layer.var_weight:
        logits.detach()[index] = 50
    x = random_input((2, 6, 2, 2), backend.device)
    torch.testing.assert_close(layer(x), torch_norm(x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_in_the_residual_reaches_the_output(instruction_set, activation):
    x, residual = torch.randn(2, 2, 4, 5, 5)
    residual[1, 2, 3, 4] = torch.nan
    assert torch.equal(SwitchNorm2d(4, activation=activation)(x, residual=residual).isnan(), residual.isnan())


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_second_derivatives(activation):
    def compute_penalty_gradients(forward):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        slopes = torch.autograd.grad(forward(*leaves).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    inputs = torch.randn(2, 3, 4, 3, 3, dtype=torch.float64)
    layer = random_layer(inputs.shape[1:], dtype=torch.float64, activation=activation, num_groups=2)
    expected = compute_penalty_gradients(lambda *leaves: expected_output(copy.deepcopy(layer), *leaves))
    torch.testing.assert_close(compute_penalty_gradients(layer), expected)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_residual_alone_may_need_a_gradient(activation, create_graph):
    x, residual = torch.randn(2, 4, 3, 3), torch.randn(2, 4, 3, 3, requires_grad=True)
    layer = SwitchNorm2d(4, activation=activation).requires_grad_(False)
    found = torch.autograd.grad(layer(x, residual).sum(), residual, create_graph=create_graph)
    torch.testing.assert_close(found, torch.autograd.grad(expected_output(layer, x, residual).sum(), residual))


def test_compiled_and_traced_layers_take_a_residual():
    layer, (x, residual) = random_layer((2, 4, 5, 5), activation="relu", num_groups=2), torch.randn(2, 2, 4, 5, 5)
    with use_backend("cpu"):
        check_layer(layer, x, forward=torch.compile(layer, fullgraph=True, backend="aot_eager"), residual=residual)
    exported = torch.export.export(layer.eval(), (x, residual)).module()
    torch.testing.assert_close(exported(x, residual), layer(x, residual))


def test_relu_saves_its_output_and_not_the_residual():
    x, residual = (torch.randn(4, 8, 32, 32, requires_grad=True) for _ in range(2))
    layer = SwitchNorm2d(8, activation="relu")
    assert measure_saved_bytes(lambda: layer(x, residual).square()) < 2.01 * x.nbytes


def test_an_empty_batch():
    x, residual = (torch.zeros(0, 4, 3, 3, requires_grad=True) for _ in range(2))
    SwitchNorm2d(4, activation="relu", num_groups=2)(x, residual).sum().backward()
    assert x.grad.shape == residual.grad.shape == x.shape


@pytest.mark.parametrize(
    ("residual", "error", "message"),
    [
        (torch.zeros(2, 4, 1, 1), ValueError, r"residual must have input's shape, \(2, 4, 3, 3\), got \(2, 4, 1, 1\)"),
        (torch.zeros(2, 4, 3, 3).half(), TypeError, "input's dtype, torch.float32, got torch.float16"),
        (torch.zeros(2, 4, 3, 3, device="meta"), ValueError, "residual.*meta"),
        (1.0, TypeError, "residual"),
    ],
)
def test_a_bad_residual_is_refused_before_the_buffers_change(residual, error, message):
    layer = SwitchNorm2d(4)
    with pytest.raises(error, match=message):
        layer(torch.randn(2, 4, 3, 3), residual=residual)
    assert not layer.running_var.any()


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="num_groups must divide the channel count, 6, got 4"):
        SwitchNorm2d(6, num_groups=4)
    with pytest.raises(ValueError, match="num_groups must be at least 1"):
        SwitchNorm2d(6, num_groups=0)
    with pytest.raises(ValueError, match="negative_slope"):
        SwitchNorm2d(6, negative_slope=float("nan"))
