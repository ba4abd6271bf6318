"""Problems for the ops, and their results and gradients in float64."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from fastdenoise.conv import conv3x3, conv3x3_glu, downsample, upsample

TOLERANCE = 1e-5
KINDS = ["plain", "relu", "residual", "glu", "down", "up", "up without skip"]


@dataclass(frozen=True)
class Problem:
    kind: str
    tensors: dict

    def __call__(self, *values):
        """Runs the op, on other tensors if they are given."""
        tensors = dict(zip(self.tensors, values, strict=True)) if values else self.tensors
        if self.kind.startswith("up"):
            return upsample(**tensors)
        if self.kind == "glu":
            return conv3x3_glu(**tensors)
        return downsample(**tensors) if self.kind == "down" else conv3x3(**tensors, relu=self.kind == "relu")

    def without_relu(self):
        """The formula, written apart from the package's reference."""
        input, weight, bias = (self.tensors.get(name) for name in ("input", "weight", "bias"))
        if self.kind.startswith("up"):
            taps = weight.reshape(-1, 2, 2, input.shape[1]).permute(3, 0, 1, 2)
            return F.conv_transpose2d(input, taps, stride=2) + self.tensors.get("skip", 0)
        if self.kind == "down":
            return F.conv2d(input, weight, bias, stride=2)
        if self.kind == "glu":
            values, gates = F.conv2d(input, weight, bias, padding=1).chunk(2, dim=1)
            return values / (1 + (-gates).exp())
        return F.conv2d(input, weight, bias, padding=1) + self.tensors.get("residual", 0)

    def map(self, change):
        changed = {name: change(t.detach()).requires_grad_(t.requires_grad) for name, t in self.tensors.items()}
        return replace(self, tensors=changed)

    def gradients(self, output, grad, **options):
        leaves = {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}
        return dict(zip(leaves, torch.autograd.grad(output, list(leaves.values()), grad, **options), strict=True))


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def problem(kind, batch, inputs, outputs, height, width):
    """Channels-last images and contiguous weights. Resampling has `height` and `width` on its coarse side."""
    coarse, fine = (height, width), (2 * height, 2 * width)
    shapes = {"input": (batch, inputs, *coarse), "weight": (outputs, inputs, 3, 3), "bias": (outputs,)}
    if kind == "residual":
        shapes["residual"] = batch, outputs, *coarse
    elif kind == "down":
        shapes.update(input=(batch, inputs, *fine), weight=(outputs, inputs, 2, 2))
    elif kind == "glu":
        hidden_count = 32 * -(-outputs // 16)  # what the kernel serves
        shapes.update(weight=(hidden_count, inputs, 3, 3), bias=(hidden_count,))
    elif kind != "relu":
        del shapes["bias"]
    if kind.startswith("up"):
        shapes["weight"] = 4 * outputs, inputs, 1, 1
    if kind == "up":
        shapes["skip"] = batch, outputs, *fine
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    if kind == "glu":  # gates of about unit size, which the sigmoid does not saturate
        tensors["weight"] /= 3 * inputs**0.5
    arranged = {name: tensor if name == "weight" else channels_last(tensor) for name, tensor in tensors.items()}
    return Problem(kind, {name: tensor.requires_grad_() for name, tensor in arranged.items()})


def assert_near(actual, exact, name="output", scale=None):
    """The error is measured against the largest value, but the inputs' own size of 1 if all have cancelled."""
    assert actual.shape == exact.shape
    scale = exact.abs().max() if scale is None else scale
    assert (actual - exact).abs().max() <= TOLERANCE * max(scale, 1), name


def assert_matches_float64(problem, arrange_grad=channels_last):
    output = problem()
    grad = arrange_grad(torch.randn(output.shape))
    actual = problem.gradients(output, grad)

    wide = problem.map(torch.Tensor.double)
    linear = wide.without_relu()
    relu = problem.kind == "relu"
    assert_near(output, linear.relu() if relu else linear, scale=linear.abs().max())
    # Rounding decides on which side of the ReLU a value near zero falls.
    exact = wide.gradients(linear, (grad * (output > 0) if relu else grad).double())
    for name, gradient in actual.items():
        assert_near(gradient, exact[name], name)
