"""The selection kernels against a stable sort, on distributions that defeat a sample or a histogram."""

import math

import pytest
import torch

from tests.ohem import oracle
from tests.ohem.steps import select_hardest

DISTRIBUTIONS = {
    "signed": lambda x: x,
    "narrow": lambda x: 3 + x * 1e-5,
    "many octaves": lambda x: (20 * x).exp(),
    "constant": lambda x: torch.full_like(x, 0.7),
    "mostly zero": lambda x: (x - 1.5).relu(),
    "ties in the middle": lambda x: torch.where(x.abs() < 0.5, 0.01, x),
    "ties that are never adjacent": lambda x: torch.where(torch.arange(x.shape[1]) % 2 == 0, 1.0, 1 + x * 1e-4),
    "rare outliers": lambda x: torch.where(x > 3, x * 1e20, 1 + x * 1e-3),
    "not finite": lambda x: torch.where(x > 2, math.nan, torch.where(x.abs() > 1, x * math.inf, x)),
}


def check_selection(backend, scores, validity, ratio, min_kept=1):
    losses = torch.rand_like(scores)
    candidates = tuple(t.to(backend.device) for t in (losses, scores, validity.to(scores.dtype)))
    kept, mean, count = select_hardest(backend.name, candidates, len(scores), (ratio, min_kept, math.inf))

    expected = torch.zeros_like(validity)
    for group, (values, is_valid) in enumerate(zip(scores.tolist(), validity, strict=True)):
        indices = is_valid.nonzero().flatten().tolist()
        indices.sort(key=lambda index: (0, 0) if math.isnan(values[index]) else (1, -values[index]))
        nan_count = sum(math.isnan(values[index]) for index in indices)
        expected[group, indices[: max(math.ceil(ratio * len(indices)), min_kept, nan_count)]] = True
    assert torch.equal(kept.cpu(), expected)
    assert count.item() == expected.sum()
    oracle.assert_near(mean, losses.double()[expected].sum() / expected.sum().clamp(min=1))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 5000), torch.float32), ((1, 20_001), torch.float32), ((2, 9000), torch.float64)]
)
def test_distributions(fused_backend, name, shape, dtype):
    scores = DISTRIBUTIONS[name](torch.randn(shape, dtype=dtype))
    for ratio in 2**-13, 0.5, 1 - 2**-13, 1.0:
        check_selection(fused_backend, scores, torch.rand(shape) < 0.9, ratio)


@pytest.mark.parametrize("valid_count", [0, 1, 40])
def test_a_large_group_with_few_valid_candidates(fused_backend, valid_count):
    scores, validity = torch.randn(2, 70_000), torch.zeros(2, 70_000, dtype=torch.bool)
    validity[1, torch.randperm(70_000)[:valid_count]] = True
    check_selection(fused_backend, scores, validity, 0.25, min_kept=3)
