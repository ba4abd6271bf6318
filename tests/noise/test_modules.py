import copy
import math
import pickle

import pytest
import torch
from scipy import stats

from fastdenoise.noise import BernoulliNoise, GaussianNoise, ImpulseNoise, PoissonGaussianNoise, SensorNoise
from tests.support.backends import DEVICES

MODULES = [GaussianNoise, PoissonGaussianNoise, SensorNoise, BernoulliNoise, ImpulseNoise]


def test_default_levels_are_those_of_real_cameras():
    shot, read_var = (
        level.flatten().log() for level in PoissonGaussianNoise().sample_levels(torch.empty(20_000, 1, 1, 1))
    )
    assert stats.kstest(shot, stats.uniform(math.log(1e-4), math.log(120)).cdf).pvalue > 1e-4
    assert stats.kstest(read_var - 2.18 * shot, stats.norm(1.2, 0.26).cdf).pvalue > 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("exact", [True, False])
def test_each_image_and_both_its_draws_get_the_drawn_level(device, exact):
    module, x = PoissonGaussianNoise(exact=exact, draws=2), torch.full((6, 3, 64, 64), 0.5, device=device)
    torch.manual_seed(1)
    shot, read_var = module.sample_levels(x)
    torch.manual_seed(1)
    ratio = (module(x) - x).square().mean((2, 3, 4), keepdim=True) / (shot * 0.5 + read_var)
    assert shot.unique().numel() == 6
    assert (ratio - 1).abs().max() < 0.07


def test_the_sensors_variance_is_the_sum_of_its_parts():
    y = SensorNoise(0.01, 0.04, 0.14, 0.07, 0.25)(torch.full((8, 4, 1024, 32), 0.5))
    expected = 0.01 * 0.5 + stats.tukeylambda(0.14, scale=0.04).var() + 0.07**2 + 0.25**2 / 12
    assert y.var().item() == pytest.approx(expected, rel=0.015)
    assert y.mean().item() == pytest.approx(0.5, abs=0.002)


def test_each_image_draws_its_own_share_of_pixels():
    x = torch.full((300, 3, 64, 64), 2.0)
    y, kept = BernoulliNoise((0.2, 0.6), return_mask=True)(x)
    assert torch.equal(y, x * kept)
    for replaced in (~kept, ImpulseNoise((0.2, 0.6))(x) != 2):
        assert stats.kstest(replaced.float().mean((1, 2, 3)), stats.uniform(0.2, 0.4).cdf).pvalue > 1e-4


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("shape", [(9, 9), (3, 9, 9), (2, 3, 9, 9), (2, 2, 3, 9, 9)])
def test_copies_hold_no_state(kind, shape):
    module, x = kind(spatial_dims=2), torch.rand(shape, dtype=torch.float16)
    copies, results = [module, copy.deepcopy(module).eval(), pickle.loads(pickle.dumps(module))], []
    for twin in copies:
        torch.manual_seed(1)
        results.append(twin(x))
    assert (results[0].shape, results[0].dtype) == (x.shape, x.dtype)
    assert all(torch.equal(results[0], result) for result in results[1:])
    assert not torch.equal(results[0], module(x))
    assert not module.state_dict()


@pytest.mark.parametrize("kind", MODULES)
def test_torchvision_compose(kind):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), kind(draws=2), v2.RandomCrop(16)]
    first, second = v2.Compose(steps)(torch.full((3, 20, 20), 128, dtype=torch.uint8))
    assert first.shape == (3, 16, 16)
    assert not torch.equal(first, second)


def test_the_repr_shows_the_settings():
    assert repr(BernoulliNoise(0.5)) == "BernoulliNoise(draws=1, spatial_dims=None, p=0.5, return_mask=False)"
