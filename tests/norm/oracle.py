"""Switchable normalization straight from the paper's formulas, in float64. Shares no code with the package."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

from fastdenoise import SwitchNorm1d, SwitchNorm2d, SwitchNorm3d

ACTIVATIONS = {None: nn.Identity(), "relu": nn.ReLU(), "leaky_relu": nn.LeakyReLU(), "silu": nn.SiLU()}
ACTIVATIONS |= {"gelu": nn.GELU(), "relu6": nn.ReLU6(), "hardswish": nn.Hardswish()}
KINKS = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6], "hardswish": [-3, 3]}
PARAMETERS = ("weight", "bias", "mean_weight", "var_weight")
# Largest error as a fraction of the largest expected value. Half types get one unit in the last place.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def compute_var(x, dims, unbiased):
    count = x.numel() // x.sum(dims).numel()
    return (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim=True) / max(count - unbiased, 1)


def expected_output(layer, input, residual=None):
    """The output of a float64 CPU `layer`, whose buffers it updates."""
    x = input.reshape(*input.shape[:2], -1)

    def for_each_group(function, *tensors):
        groups = zip(*(tensor.chunk(layer.num_groups, 1) for tensor in tensors), strict=True)
        return torch.cat([function(*group).expand(-1, group[0].shape[1], -1) for group in groups], 1)

    def pool_var(mean, var, dim=1):
        return var.mean(dim, keepdim=True) + mean.var(dim, correction=0, keepdim=True)

    layer_mean = for_each_group(lambda group: group.mean((1, 2), keepdim=True), x)
    batch_mean = x.mean((0, 2), keepdim=True)
    if isinstance(layer, SwitchNorm1d):
        layer_var = for_each_group(lambda group: compute_var(group, (1, 2), layer.unbiased), x)
        sources = [(layer_mean, layer_var), (batch_mean, compute_var(x, (0, 2), layer.unbiased))]
    else:
        mean, var = x.mean(2, keepdim=True), compute_var(x, 2, layer.unbiased)
        sources = [(mean, var), (layer_mean, for_each_group(pool_var, mean, var))]
        sources += [(batch_mean, pool_var(mean, var, 0))] * layer.using_bn
    if layer.using_bn:
        running_mean, running_var = layer.running_mean.view(1, -1, 1), layer.running_var.view(1, -1, 1)
        batch_mean, batch_var = (value.detach() for value in sources[-1])
        if not layer.training:
            sources[-1] = running_mean.clone(), running_var.clone()
        elif layer.using_moving_average:
            running_mean.lerp_(batch_mean, 1 - layer.momentum)
            running_var.lerp_(batch_var, 1 - layer.momentum)
        else:
            running_mean += batch_mean
            running_var += batch_var + batch_mean**2
    center = sum(ratio * source[0] for ratio, source in zip(layer.mean_weight.softmax(0), sources, strict=True))
    variance = sum(ratio * source[1] for ratio, source in zip(layer.var_weight.softmax(0), sources, strict=True))
    z = (x - center) / (variance + layer.eps).sqrt() * layer.weight.view(-1, 1) + layer.bias.view(-1, 1)
    z = z.reshape(input.shape) + (0 if residual is None else residual)
    if layer.activation == "leaky_relu":
        return F.leaky_relu(z, layer.negative_slope)
    return ACTIVATIONS[layer.activation](z)


def random_layer(shape, device="cpu", dtype=torch.float32, **options):
    """A layer for inputs of this shape, with nothing left at a value that could hide a mistake."""
    kind = {2: SwitchNorm1d, 3: SwitchNorm1d, 4: SwitchNorm2d, 5: SwitchNorm3d}[len(shape)]
    layer = kind(shape[1], **{"momentum": 0.9, **options})
    for name, tensor in layer.state_dict().items():
        tensor.uniform_(0.5, 2) if name == "running_var" else tensor.normal_()
    return layer.to(device, dtype)


def random_input(shape, device="cpu", dtype=torch.float32, channels_last=False):
    """Planes with different means and spreads, so that the three kinds of statistics differ."""
    per_plane = (*shape[:2], *[1] * (len(shape) - 2))
    x = (torch.randn(shape) * (0.5 + torch.rand(per_plane)) + torch.randn(per_plane)).to(device, dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def step(layer, x, grad, forward=None, residual=None):
    """Everything that one forward and backward produce, by name."""
    inputs = {"x": x} if residual is None else {"x": x, "residual": residual}
    inputs = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    y = (layer if forward is None else forward)(*inputs.values())
    grads = torch.autograd.grad(y, [*inputs.values(), *(getattr(layer, name) for name in PARAMETERS)], grad)
    return {
        "y": y.detach(),
        **dict(zip((*inputs, *PARAMETERS), grads, strict=True)),
        **dict(layer.named_buffers()),
    }


def expected_step(layer, x, grad, residual=None):
    twin = copy.deepcopy(layer).to("cpu", torch.float64)
    residual = None if residual is None else residual.cpu().double()
    return step(twin, x.cpu().double(), grad.cpu().double(), functools.partial(expected_output, twin), residual)


def assert_agree(results, expected, tolerance=None):
    assert results.keys() == expected.keys()
    for name, value in results.items():
        limit = tolerance or TOLERANCE[value.dtype]
        # Logit gradients are differences of sums over the whole tensor, and round like those sums.
        floor = expected["weight"].norm() if name.endswith("_weight") else 1
        error = (value.cpu().double() - expected[name]).abs().max() / max(expected[name].abs().max(), floor, 1)
        assert error <= limit, f"{name} is off by {error:.2g}"


def check_layer(layer, x, grad=None, forward=None, residual=None):
    grad = torch.randn_like(x) if grad is None else grad
    expected = expected_step(layer, x, grad, residual)
    results = step(layer, x, grad, forward, residual)
    assert results["y"].dtype == x.dtype
    assert_agree(results, expected)
    return results
