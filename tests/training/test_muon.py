import pytest
import torch
from torch import nn

from fastdenoise.training.muon import Muon, compute_whitening
from fastdenoise.training.trainer import train
from tests.recipes.support import quiet
from tests.training.support import ProbedRecipe


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_whitening_keeps_the_singular_vectors_and_equalizes_the_values(scale):
    matrix = torch.randn(16, 80) * torch.linspace(0.1, 1, 16)[:, None]
    left, _, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    whitening = compute_whitening(torch.stack([matrix * scale, torch.randn(16, 80)]))[0]
    core = left.T @ (whitening @ matrix).double() @ right.T
    core = core / core.max()
    assert core.diagonal().min() > 0.55
    torch.testing.assert_close(core, core.diagonal().diag(), atol=1e-3, rtol=0)


def test_a_zero_gradient_has_a_finite_whitening():
    assert compute_whitening(torch.zeros(1, 16, 32)).isfinite().all()


def test_each_weight_follows_the_polar_factor_of_its_own_momentum():
    shapes, learning_rate = [(16, 17, 3, 3), (70, 16, 1, 1), (16, 17, 3, 3), (16, 16, 2, 2)], 0.01
    parameters = [nn.Parameter(torch.randn(shape).contiguous(memory_format=torch.channels_last)) for shape in shapes]
    optimizer, momenta = Muon(parameters, learning_rate), [torch.zeros(shape) for shape in shapes]
    for step in range(1, 10):
        previous = [parameter.detach().clone() for parameter in parameters]
        for index, parameter in enumerate(parameters):
            parameter.grad = torch.randn(parameter.shape) * 10.0**index
        optimizer.step()
        for parameter, before, momentum in zip(parameters, previous, momenta, strict=True):
            direction = 0.9 * momentum.copy_(0.9 * momentum + 0.1 * parameter.grad) + 0.1 * parameter.grad
            left, _, right = torch.linalg.svd(direction.flatten(1), full_matrices=False)
            update = (
                before * (1 - 0.2 * learning_rate) ** (8 if step == 8 else 0) - parameter.detach()
            ) / learning_rate
            assert update.square().mean().sqrt() == pytest.approx(0.2, rel=1e-3)
            assert torch.cosine_similarity(update.flatten(), (left @ right).flatten(), 0) > 0.97


def test_trained_parameters_do_not_share_storage():
    train(recipe := ProbedRecipe(), quiet(1))
    assert all(parameter.untyped_storage().nbytes() == parameter.nbytes for parameter in recipe.parameters())


def test_a_gated_layers_halves_are_updated_as_separate_layers():
    weight = torch.randn(32, 16, 3, 3).contiguous(memory_format=torch.channels_last)
    joined, halves = nn.Parameter(weight.clone()), [nn.Parameter(half.clone()) for half in weight.chunk(2)]
    joined.grad = torch.randn_like(weight) * torch.logspace(0, 3, 32)[:, None, None, None]
    halves[0].grad, halves[1].grad = joined.grad.chunk(2)
    for parameters in [joined], halves:
        Muon(parameters, 0.01).step()
    torch.testing.assert_close(joined, torch.cat(halves))
