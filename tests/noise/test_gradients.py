import pytest
import torch

from fastdenoise.noise import bernoulli_noise, gaussian_noise, poisson_gaussian_noise, sensor_noise
from tests.noise.samplers import DIFFERENTIABLE, SAMPLERS, agrees

NAN, INF = float("nan"), float("inf")


def leaf(backend, *shape, low=0.1):
    return (low + torch.rand(shape, dtype=torch.float64)).to(backend.device).requires_grad_()


def test_gaussian_against_finite_differences(backend):
    def function(x, sigma):
        return gaussian_noise(x, sigma, draws=2, clip=(0.2, 1.0), seed=1)

    inputs = leaf(backend, 2, 3), leaf(backend, 2, 1)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=backend.interpreted)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_the_gaussian_form_against_finite_differences(backend):
    def function(*inputs):
        return poisson_gaussian_noise(*inputs, exact=False, seed=1)

    inputs = leaf(backend, 2, 3, low=-0.5), leaf(backend, 2, 1), leaf(backend, 3)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=backend.interpreted)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_the_exact_forms_gradient_is_unbiased_for_a_squared_error(backend):
    count = 2**15 if backend.interpreted else 2**18
    x, shot, read_var = (torch.full((count,), v, device=backend.device, requires_grad=True) for v in (0.6, 0.2, 0.05))
    # The expected loss is (x - 1)^2 + shot * x + read_var.
    (poisson_gaussian_noise(x, shot, read_var, seed=1) - 1).square().sum().backward()
    for tensor, expected in ((x, 2 * (0.6 - 1) + 0.2), (shot, 0.6), (read_var, 1.0)):
        assert abs(tensor.grad.mean() - expected) < 4.5 * tensor.grad.std() / count**0.5


@pytest.mark.parametrize("name", SAMPLERS)
def test_first_and_second_order_backward_follow_the_formula(backend, name):
    x = (torch.rand(2, 3, 4, 4, device=backend.device) + 1.5).requires_grad_()
    level = torch.full((2, 1, 1, 1), 0.3, device=backend.device, requires_grad=name in DIFFERENTIABLE)
    inputs = [x, level] if level.requires_grad else [x]
    y = SAMPLERS[name](x, level, draws=2)
    if name in DIFFERENTIABLE:
        deviation = level.double() if name == "gaussian" else (level.double() * x + 0.01).sqrt()
        formula = x + deviation * ((y.double() - x) / deviation).detach()
    else:
        formula = x * (torch.ones_like(y) if name == "sensor" else y == x)
    grad = torch.randn_like(y)
    expected = torch.autograd.grad(formula, inputs, grad)
    for create_graph in (False, True):
        found = torch.autograd.grad(y, inputs, grad, retain_graph=True, create_graph=create_graph)
        assert all(agrees(*pair, 1e-4) for pair in zip(found, expected, strict=True))


def test_only_the_key_and_the_inputs_are_saved():
    x, sigma = torch.rand(50), torch.rand(50, requires_grad=True)
    y = gaussian_noise(x, sigma, generator=torch.Generator())
    saved = [t for t in y.grad_fn.saved_tensors if t is not None and t is not x and t is not sigma]
    _, others = y.grad_fn.call
    assert [t.nbytes for t in (*saved, *others) if isinstance(t, torch.Tensor)] == [8]
    y.sum().backward()
    assert agrees(x + sigma * sigma.grad, y)


@pytest.mark.parametrize("exact", [True, False])
def test_zero_variance_has_finite_gradients(backend, exact):
    x, shot, read_var = (torch.full((16,), v, device=backend.device, requires_grad=True) for v in (0.0, 0.2, 0.0))
    poisson_gaussian_noise(x, shot, read_var, exact=exact).sum().backward()
    assert [tensor.grad.unique().tolist() for tensor in (x, shot, read_var)] == [[1], [0], [0]]


def test_nothing_is_clipped_unless_asked(backend):
    x = torch.rand(1024, device=backend.device, requires_grad=True)
    free, clipped = (sensor_noise(x, 0.1, 0.2, seed=1, clip=clip) for clip in (None, (0, 1)))
    assert free.min() < 0
    assert free.max() > 1
    assert agrees(clipped, free.clamp(0, 1))
    assert torch.equal(torch.autograd.grad(clipped.sum(), x)[0], ((free >= 0) & (free <= 1)).float())


@pytest.mark.parametrize("name", SAMPLERS)
def test_nan_and_invalid_levels_reach_their_own_elements_only(backend, name):
    x = torch.tensor([0.5, NAN, 0.5, 0.5, 0.5, -0.5, 0.5], device=backend.device, requires_grad=True)
    level = torch.tensor([0.1, 0.0, -0.1, NAN, INF, -0.1, 0.0], device=backend.device)
    y = SAMPLERS[name](x, level.requires_grad_(name in DIFFERENTIABLE))
    y.sum().backward()
    for result in (y, x.grad, *([level.grad] if level.requires_grad else [])):
        assert result.isnan().tolist() == [False, True, True, True, True, True, False]


@pytest.mark.parametrize("position", range(1, 5))
def test_each_of_the_sensors_levels_is_validated(backend, position):
    levels = [torch.full((4,), 0.1, device=backend.device) for _ in range(5)]
    levels[position][1:] = torch.tensor([-1.5, NAN, INF])
    y = sensor_noise(torch.ones(4, device=backend.device), *levels, clip=(0, 2))
    assert y.isnan().tolist() == [False, True, True, True]


def test_dropped_pixels_have_no_effect_and_no_gradient(backend):
    x = torch.full((7,), NAN, device=backend.device, requires_grad=True)
    y = bernoulli_noise(x, torch.ones(7, device=backend.device))
    y.backward(torch.full_like(y, NAN))
    assert y.tolist() == x.grad.tolist() == [0] * 7
