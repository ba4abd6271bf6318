"""spatial_dims=3, and inputs whose channel axis is ambiguous without it."""

import itertools

import pytest
import torch

from fastdenoise import noise
from tests.noise.test_modules import MODULES


@pytest.mark.parametrize("module_type", MODULES)
@pytest.mark.parametrize("shape", [(4, 5, 6), (2, 4, 5, 6), (3, 2, 4, 5, 6), (2, 3, 2, 4, 5, 6)])
def test_modules_draw_one_level_for_each_volume(module_type, shape):
    module, x = module_type(spatial_dims=3, draws=2), torch.rand(shape)
    level = module.sample_levels(x)[0]
    assert level.shape == (*shape[:-4], *[1] * min(len(shape), 4))
    assert level.unique().numel() == level.numel()
    assert module(x).shape == (2, *shape)


def test_all_channels_and_slices_have_the_level_of_their_volume():
    deviations = noise.GaussianNoise((0.1, 1.0), spatial_dims=3)(torch.zeros(8, 2, 3, 48, 48)).std((3, 4)).flatten(1)
    assert (deviations / deviations.mean(1, keepdim=True) - 1).abs().max() < 0.06
    assert deviations.mean(1).std() > 0.1


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
def test_mask_is_independent_between_voxels_and_shared_by_channels(memory_format):
    x = (1 + torch.rand(2, 3, 6, 24, 25)).contiguous(memory_format=memory_format).requires_grad_()
    noisy, is_kept = noise.bernoulli_noise(x, 0.5, return_mask=True, spatial_dims=3)
    assert is_kept.shape == (2, 1, 6, 24, 25)
    assert noisy.is_contiguous(memory_format=memory_format)
    assert torch.equal(noisy, x * is_kept)
    assert torch.equal(torch.autograd.grad(noisy.sum(), x)[0], is_kept.expand_as(x).float())
    for first, second in itertools.combinations(is_kept.flatten(0, 2), 2):
        assert (first == second).float().mean().item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("function", [noise.bernoulli_noise, noise.impulse_noise])
def test_volume_has_the_noise_of_an_image_with_stacked_slices(backend, function):
    x, p = 2 + torch.rand(2, 3, 4, 5, 6, device=backend.device), torch.rand(2, 1, 4, 1, 1, device=backend.device)
    noisy = function(x, p, spatial_dims=3, seed=1)
    expected = function(x.flatten(2, 3), p.expand(-1, -1, -1, 5, -1).flatten(2, 3), seed=1).view(x.shape)
    assert torch.equal(noisy < 2, expected < 2)
    assert backend.name == "reference" or torch.equal(noisy, expected)


def test_volume_without_channels():
    x, p = torch.ones(2, 5, 6), torch.tensor([0.0, 1.0]).view(2, 1, 1)
    noisy, is_kept = noise.bernoulli_noise(x, p, return_mask=True, spatial_dims=3, draws=3)
    assert torch.equal(noisy, (1 - p).expand(3, 2, 5, 6))
    assert torch.equal(is_kept, noisy.bool())


def test_channels_share_sensor_rows_and_slices_do_not():
    rows = noise.sensor_noise(torch.zeros(2, 4, 3, 5, 6), 0.0, row_sigma=1.0, planes_per_row=2, spatial_dims=3)
    assert torch.equal(rows[:, ::2], rows[:, 1::2])
    assert rows.unique().numel() == 2 * 2 * 3 * 5


def test_compile_and_export():
    module, x = noise.BernoulliNoise(return_mask=True, spatial_dims=3), 1 + torch.rand(2, 3, 4, 8, 9)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for run in compiled, torch.export.export(module, (x,)).module():
        noisy, is_kept = run(x)
        assert is_kept.shape == (2, 1, 4, 8, 9)
        assert torch.equal(noisy, x * is_kept)


@pytest.mark.parametrize(
    "function",
    [
        *(module_type() for module_type in MODULES),
        noise.ImpulseNoise(0.5),
        noise.PoissonGaussianNoise(0.1),
        lambda x: noise.bernoulli_noise(x, 0.5),
        lambda x: noise.sensor_noise(x, 0.1, planes_per_row=2),
    ],
)
def test_five_axes_require_spatial_dims(function):
    with pytest.raises(ValueError, match=r"spatial_dims is required .* \(2, 2, 4, 5, 6\)"):
        function(torch.zeros(2, 2, 4, 5, 6))


def test_five_axes_need_no_spatial_dims_if_it_has_no_effect():
    x = torch.zeros(2, 2, 4, 5, 6)
    assert noise.GaussianNoise(0.1)(x).all()
    assert noise.sensor_noise(x, 0.1, 0.1).all()
