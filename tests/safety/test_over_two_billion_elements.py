"""Each test puts a small problem at the end of over 2**31 zeros, where only a 64-bit offset reaches it.

switch_norm, patch_ohem_loss and ohem_cross_entropy have such tests in their families' directories.
"""

import math
import mmap

import pytest
import torch
from scipy import stats

import fastdenoise.functional as FD
from fastdenoise import use_backend
from tests.conv.oracle import Problem, assert_near, problem
from tests.noise.samplers import SAMPLERS

pytestmark = pytest.mark.slow


def after_zeros(tail, rows):
    """A channels-last image of `rows` rows of zeros and then `tail`. Pages that are only read take no memory."""
    batch, channels, height, width = tail.shape
    shape = batch, rows + height, width, channels
    pages = mmap.mmap(-1, math.prod(shape) * tail.itemsize, access=mmap.ACCESS_COPY)
    image = torch.frombuffer(pages, dtype=tail.dtype).view(shape).permute(0, 3, 1, 2)
    image[:, :, rows:] = tail.detach()
    return image.requires_grad_(tail.requires_grad)


def tail_after_zeros(image, height):
    """The last rows, once all before them are seen to be zero, and so written."""
    head = image.detach()[:, :, :-height].permute(0, 2, 3, 1)
    assert tuple(head.aminmax()) == (0, 0)
    return image.detach()[:, :, -height:].clone()


def test_patch_loss():
    x, y = torch.rand(2, 1, 2, 32, 1024).bfloat16()
    grad = torch.rand(1, 2, 64)
    with use_backend("reference"):
        expected = FD.patch_loss(x.requires_grad_(), y, 16, loss="l2")
        (expected_gradient,) = torch.autograd.grad(expected, x, grad)

    x, y = after_zeros(x, 2**20), after_zeros(y, 2**20)
    assert x.numel() > 2**31
    losses = FD.patch_loss(x, y, 16, loss="l2")
    (gradient,) = torch.autograd.grad(losses, x, after_zeros(grad[None], 2**16)[0])
    torch.testing.assert_close(tail_after_zeros(losses[None], 2)[0], expected)
    torch.testing.assert_close(tail_after_zeros(gradient, 32), expected_gradient)


def test_hardest_crops():
    images = torch.rand(3, 1, 2, 64, 1024).bfloat16()
    images[:, :, :, :32] = 0  # so that the same lies above a crop in both sizes
    options = {"patch_size": 16, "ratio": 1e-12, "min_kept": 5}
    with use_backend("reference"):
        expected = FD.hardest_crops(*images, **options)

    images = [after_zeros(tail, 2**20) for tail in images]
    assert images[0].numel() > 2**31
    moved = expected._replace(origins=expected.origins + torch.tensor([0, 2**20, 0]))
    torch.testing.assert_close(FD.hardest_crops(*images, **options), moved, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "sensor", "bernoulli", "impulse"])
def test_noise(name):
    level, sample = 0.25, SAMPLERS[name]
    tail = torch.linspace(2, 4, 2**20).view(1, 1, -1, 256).half()
    height = tail.shape[2]
    x = after_zeros(tail.requires_grad_(), 2**23)
    assert x.numel() > 2**31
    y = sample(x, level, seed=1)
    (gradient,) = torch.autograd.grad(y, x, after_zeros(torch.ones_like(tail), 2**23))

    x, tail, y = x.detach(), tail.detach(), y.detach()
    assert y.amax().isfinite()
    assert torch.equal(y[:, :, :height], sample(x[:, :, :height], level, seed=1))
    noise = y[:, :, -height:].float() - tail
    # An index that wrapped round would draw the numbers of the first rows again.
    assert not torch.equal(y[:, :, -height:], sample(tail, level, seed=1))
    with use_backend("reference"):
        expected_noise = sample(tail, level, seed=2).float() - tail
    # Along a row the sensor's noise is not independent.
    assert stats.ks_2samp(noise[..., -1].flatten(), expected_noise[..., -1].flatten()).pvalue > 1e-4
    torch.testing.assert_close(noise.std(), expected_noise.std(), rtol=0.01, atol=0)

    slope = {"poisson": 1 + noise * level / (2 * (level * tail + 0.01)), "bernoulli": noise == 0, "impulse": noise == 0}
    expected_gradient = slope.get(name, torch.ones_like(tail)).float()
    torch.testing.assert_close(tail_after_zeros(gradient, height).float(), expected_gradient, rtol=0, atol=4e-3)


@pytest.mark.parametrize("huge", ["input", "output"])
@pytest.mark.parametrize("kind", ["plain", "down", "up without skip"])
def test_convolution(kind, huge):
    """One side at a time, which halves the memory."""
    small = problem(kind, 1, *((128, 2) if huge == "input" else (2, 128)), 16, 256)
    small.tensors.pop("bias", None)
    small.tensors["input"].detach()[:, :, :8] = 0
    wide = small.map(torch.Tensor.double)
    exact = wide.without_relu()
    grad = torch.randn(exact.shape)
    grad[:, :, :8] = 0
    exact_gradients = wide.gradients(exact, grad.double())

    copies = 2**31 // max(small.tensors["input"].numel(), grad.numel())
    height = small.tensors["input"].shape[2]
    large = Problem(kind, {**small.tensors, "input": after_zeros(small.tensors["input"], copies * height)})
    output = large()
    assert (output if huge == "output" else large.tensors["input"]).numel() > 2**31
    assert_near(tail_after_zeros(output, grad.shape[2]), exact)
    gradients = large.gradients(output, after_zeros(grad, copies * grad.shape[2]))
    assert_near(tail_after_zeros(gradients["input"], height), exact_gradients["input"], "input")
    assert_near(gradients["weight"], exact_gradients["weight"], "weight")


def test_volumes():
    x = torch.rand(1, 1, 4, 256 * 32).bfloat16().requires_grad_()
    with use_backend("reference"):
        expected = FD.patch_ohem_loss(x.unflatten(3, (32, 256)), x.new_zeros(1, 1, 4, 32, 256), (4, 16, 16), 1e-12)
        (expected_gradient,) = torch.autograd.grad(expected, x)

    x = after_zeros(x, 2**18)
    assert x.numel() > 2**31
    volume = x.unflatten(3, (32, 256))
    loss = FD.patch_ohem_loss(volume, x.new_zeros(()).expand(volume.shape), (4, 16, 16), 1e-12)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(tail_after_zeros(*torch.autograd.grad(loss, x), 4), expected_gradient)


def test_ohem_loss():
    tail = torch.rand(1, 1, 1, 1024)
    losses = after_zeros(tail.requires_grad_(), 2**21)
    assert losses.numel() > 2**31
    loss, hardest = FD.ohem_loss(losses, 1e-12, min_kept=8), tail.flatten().topk(8).values
    torch.testing.assert_close(loss, hardest.mean())
    assert torch.equal(tail_after_zeros(*torch.autograd.grad(loss, losses), 1), (tail >= hardest[-1]) / 8)


def test_integer_noise():
    x = after_zeros(torch.full((1, 1, 256, 256), 128, dtype=torch.uint8), 2**23)
    assert x.numel() > 2**31
    tail = FD.gaussian_noise(x, 10 / 255, seed=1)[:, :, -256:]
    assert not torch.equal(tail, FD.gaussian_noise(x[:, :, -256:], 10 / 255, seed=1))
    torch.testing.assert_close(
        torch.std_mean(tail.float()), (torch.tensor(10.0), torch.tensor(128.0)), rtol=0, atol=0.2
    )
