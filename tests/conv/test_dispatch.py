"""What runs in plain torch instead of the kernels, and what is refused."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastdenoise import use_backend
from fastdenoise._runtime.cache import plan_cache
from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise.conv import conv3x3, downsample, upsample
from fastdenoise.models.unet import FastUNet
from tests.conv.oracle import assert_matches_float64, assert_near, problem
from tests.support.backends import DEVICES

each_op = pytest.mark.parametrize("kind", ["relu", "residual", "down", "up"])
SMALL = 2, 5, 9, 3, 5


@contextlib.contextmanager
def without_kernels():
    plan_cache.clear()
    with mock.patch.object(PlanBuilder, "add_cpu_kernel", side_effect=AssertionError("a kernel ran")):
        yield


@each_op
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_eager_float32_runs_a_kernel(kind, mode):
    with mode(), without_kernels(), pytest.raises(AssertionError, match="a kernel ran"):
        problem(kind, *SMALL)()


@each_op
@pytest.mark.parametrize("backend", ["reference", "triton", "cuda"])
def test_other_backends_run_the_formula(kind, backend):
    with use_backend(backend), without_kernels():
        assert_matches_float64(problem(kind, *SMALL))


@each_op
@pytest.mark.parametrize("device", [*DEVICES, "meta"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_and_devices(kind, device, dtype):
    with without_kernels():
        output = problem(kind, *SMALL).map(lambda tensor: tensor.to(device, dtype))()
    assert (output.dtype, output.device.type) == (dtype, device)


def test_few_channels_run_the_formula():
    with without_kernels():
        assert_matches_float64(problem("relu", 2, 3, 8, 5, 5))


def test_autocast():
    with torch.autocast("cpu"), without_kernels():
        assert problem("relu", *SMALL)().dtype == torch.bfloat16


@each_op
def test_an_empty_batch(kind):
    with without_kernels():
        assert problem(kind, 0, 3, 9, 5, 5)().shape[:2] == (0, 9)


def test_downsampling_an_odd_size():
    case = problem("down", *SMALL)
    case.tensors["input"] = torch.randn(2, 5, 7, 10, requires_grad=True)
    assert_matches_float64(case)


@each_op
def test_compile_and_torch_func(kind):
    case = problem(kind, *SMALL)
    values, expected = case.tensors.values(), case()
    with without_kernels():
        assert_near(torch.compile(case.__call__, fullgraph=True, backend="eager")(*values), expected)
        assert_near(torch.func.vjp(case, *values)[0], expected)


@each_op
def test_second_derivatives(kind):
    def penalty_gradients(case):
        loss = case().square().sum()
        penalty = sum(gradient.square().sum() for gradient in case.gradients(loss, None, create_graph=True).values())
        return case.gradients(penalty, None)

    case = problem(kind, *SMALL)
    exact = penalty_gradients(case.map(torch.Tensor.double))
    for name, gradient in penalty_gradients(case).items():
        assert_near(gradient, exact[name], name)


@each_op
def test_batched_gradients_and_checkpointing(kind):
    case = problem(kind, *SMALL)
    grads = torch.randn(2, *case().shape)
    batched = case.gradients(case(), grads, is_grads_batched=True)
    recomputed = checkpoint(case, *case.tensors.values(), use_reentrant=False)
    for name, gradient in case.gradients(recomputed, grads[1]).items():
        assert_near(batched[name][1], gradient, name)


def test_a_whole_network_matches_float64_and_exports():
    model = FastUNet(widths=(10, 16, 24))
    torch.nn.init.normal_(model.tail.weight, std=0.1)
    noisy = torch.rand(2, 3, 21, 30)
    output = model(noisy)
    gradients = torch.autograd.grad(output.square().sum(), list(model.parameters()))
    assert_near(torch.export.export(model, (noisy,)).module()(noisy), output)
    exact = model.double()(noisy.double())
    assert_near(output, exact)
    for pair in zip(gradients, torch.autograd.grad(exact.square().sum(), list(model.parameters())), strict=True):
        assert_near(*pair)


IMAGES, WEIGHT = torch.zeros(1, 2, 4, 4), torch.zeros(3, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: conv3x3([1.0], WEIGHT), TypeError, "input must be a tensor, got list"),
        (lambda: conv3x3(IMAGES, None), TypeError, "weight must be a tensor"),
        (lambda: conv3x3(IMAGES, WEIGHT, 1.0), TypeError, "bias must be a tensor"),
        (lambda: conv3x3(IMAGES[0], WEIGHT), ValueError, r"input .* got \(2, 4, 4\)"),
        (lambda: conv3x3(IMAGES, WEIGHT[:, :1]), ValueError, r"weight .* got \(3, 1, 3, 3\)"),
        (lambda: conv3x3(IMAGES, WEIGHT[..., :2]), ValueError, "weight must have shape"),
        (lambda: conv3x3(IMAGES, WEIGHT, torch.zeros(2)), ValueError, r"bias must have shape \(3,\)"),
        (lambda: conv3x3(IMAGES, WEIGHT, residual=IMAGES), ValueError, "residual must have shape"),
        (lambda: conv3x3(IMAGES, WEIGHT[:2], relu=True, residual=IMAGES), ValueError, "cannot be combined"),
        (lambda: conv3x3(IMAGES, WEIGHT.double()), RuntimeError, "(?i)double"),
        (lambda: downsample(IMAGES, WEIGHT), ValueError, "weight must have shape"),
        (lambda: downsample(IMAGES, WEIGHT[..., :2, :2], torch.zeros(1)), ValueError, "bias must have shape"),
        (lambda: upsample(IMAGES, torch.zeros(6, 2, 1, 1)), ValueError, "multiple of 4 output channels, got 6"),
        (lambda: upsample(IMAGES, torch.zeros(8, 2, 1, 1), IMAGES), ValueError, "skip must have shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with without_kernels(), pytest.raises(error, match=message):
        call()
