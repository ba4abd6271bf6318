"""Nothing is correlated that should not be, and randomness is controlled as it is in torch."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from fastdenoise.noise import PoissonGaussianNoise, gaussian_noise, poisson_gaussian_noise
from tests.noise.samplers import SAMPLERS


def are_uncorrelated(a, b):
    """Their squares too: Box-Muller pairs and repeated attempts would show there."""
    pair = torch.stack([a.flatten(), b.flatten()]).double()
    pair -= pair.mean(1, keepdim=True)
    return all(torch.corrcoef(pair**power)[0, 1].abs() < 5.5 / a.numel() ** 0.5 for power in (1, 2))


def test_a_weak_correlation_is_caught():
    a, b = torch.randn(2, 2**17)
    assert are_uncorrelated(a, b)
    assert not are_uncorrelated(a, b + 0.03 * a)
    assert not are_uncorrelated(a, b.sign() * a.abs())


@pytest.mark.parametrize(("name", "level"), [("gaussian", 1), ("poisson", 1 / 3), ("poisson", 1 / 12)])
def test_neighbors_draws_calls_and_seeds(backend, name, level):
    x = torch.ones(2, 2, 64 if backend.interpreted else 256, 128, device=backend.device)
    y, partner = SAMPLERS[name](x, level, draws=2)
    assert are_uncorrelated(y, partner)
    for axis, lag in [(3, 1), (3, 2), (3, 3), (3, 4), (2, 1), (1, 1), (0, 1)]:
        length = y.shape[axis] - lag
        assert are_uncorrelated(y.narrow(axis, 0, length), y.narrow(axis, lag, length))
    assert are_uncorrelated(*(SAMPLERS[name](x, level) for _ in range(2)))
    assert are_uncorrelated(*(SAMPLERS[name](x, level, seed=seed) for seed in (7, 8)))


@pytest.mark.parametrize("name", ["sensor", "bernoulli", "impulse"])
def test_the_other_models_pairs(backend, name):
    x = torch.ones(1, 1, 8192, 4, device=backend.device)
    assert are_uncorrelated(*SAMPLERS[name](x, 0.3, draws=2)[..., 0])


def test_seeds_and_generators(backend):
    x = torch.zeros(1024, device=backend.device)
    state = torch.get_rng_state()
    assert torch.equal(gaussian_noise(x, 1, seed=3), gaussian_noise(x, 1, seed=3))
    generator = torch.Generator(backend.device)
    runs = [[gaussian_noise(x, 1, generator=generator) for _ in range(2)] for _ in map(generator.manual_seed, (4, 4))]
    assert torch.equal(torch.stack(runs[0]), torch.stack(runs[1]))
    assert not torch.equal(*runs[0])
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(*(gaussian_noise(x, 1) for _ in map(torch.manual_seed, (5, 5))))


def test_the_first_of_several_draws_is_the_single_draw():
    x = torch.rand(3, 9, 9)
    assert torch.equal(
        poisson_gaussian_noise(x, 0.01, 0.1, seed=1, draws=3)[0], poisson_gaussian_noise(x, 0.01, 0.1, seed=1)
    )


class GrayImages(Dataset):
    transform = PoissonGaussianNoise(0.02, 0.001)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.transform(torch.full((3, 128, 128), 0.5))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_data_loader_workers_and_epochs():
    GrayImages()[0]  # starts the thread pool, which a forked worker must not wait for
    loader = DataLoader(GrayImages(), num_workers=2, multiprocessing_context="fork", timeout=60)
    torch.manual_seed(1)
    first, second = list(loader), list(loader)
    assert are_uncorrelated(*first)
    assert are_uncorrelated(first[0], second[0])
    torch.manual_seed(1)
    assert torch.equal(torch.cat(list(loader)), torch.cat(first))
