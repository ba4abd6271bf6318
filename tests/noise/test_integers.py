"""uint8 and uint16 images get the noise of the floating-point ones, clamped and rounded."""

import math

import pytest
import torch
from hypothesis import given, settings
from scipy import stats

from fastdenoise import noise, use_backend
from fastdenoise.noise import checks
from tests.noise.backends import on_cpu_kernels
from tests.noise.samplers import SAMPLERS
from tests.noise.test_layouts import calls, moved

DTYPES = [torch.uint8, torch.uint16]
parametrize_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=["uint8", "uint16"])


def convert_strided(x, dtype):
    """Values in [0, 1] as integers, with the same strides and storage offset."""
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).double()
    integers = (storage * torch.iinfo(dtype).max).to(torch.int32).to(dtype)
    return integers.as_strided(x.shape, x.stride(), x.storage_offset())


def check_against_float(device, name, x, level, oracle_context=on_cpu_kernels, **options):
    white = torch.iinfo(x.dtype).max
    actual = SAMPLERS[name](moved(x, device), moved(level, device), seed=1, **options).cpu()
    with oracle_context():
        expected = SAMPLERS[name]((x.double() / white).float(), level.float(), seed=1, **options)
    assert (actual.dtype, actual.shape) == (x.dtype, expected.shape)
    errors = (actual.double() - expected.double().clamp(0, 1) * white).abs()
    # Rounding in the rate can change a Poisson count.
    max_outlier_count = math.ceil(0.002 * errors.numel()) if name in ("poisson", "sensor") else 0
    assert (errors > 0.5 + 3e-6 * white).sum() <= max_outlier_count


@parametrize_dtypes
def test_any_shape_and_strides(instruction_set, dtype):
    @settings(max_examples=40)
    @given(calls())
    def check(call):
        name, x, level, _, options = call
        check_against_float("cpu", name, convert_strided(x, dtype), level, **options)

    check()


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "memory_format", "options"),
    [
        ("gaussian", torch.uint8, (2, 3, 32, 32), torch.contiguous_format, {"draws": 2}),
        ("gaussian", torch.uint16, (2, 3, 23, 29), torch.channels_last, {"clip": (0.2, 0.7)}),
        ("impulse", torch.uint8, (2, 3, 23, 29), torch.channels_last, {}),
        ("poisson", torch.uint8, (2, 3, 7, 9), torch.contiguous_format, {}),
    ],
)
def test_fused_backends_agree(fused_backend, name, dtype, shape, memory_format, options):
    x = convert_strided(torch.rand(shape).contiguous(memory_format=memory_format), dtype)
    check_against_float(fused_backend.device, name, x, torch.tensor([0.02, 0.4]).view(2, 1, 1, 1), **options)


@parametrize_dtypes
@pytest.mark.parametrize("name", SAMPLERS)
def test_reference_matches_its_float_result(name, dtype):
    x = convert_strided(torch.rand(2, 3, 9, 11), dtype)
    x = x if name not in ("poisson", "sensor") else torch.full_like(x, torch.iinfo(dtype).max)  # the same exact rate
    with use_backend("reference"):
        check_against_float("cpu", name, x, torch.tensor(0.1), lambda: use_backend("reference"))


@parametrize_dtypes
def test_every_value_is_unchanged_without_noise(backend, dtype):
    x = torch.arange(torch.iinfo(dtype).max + 1, dtype=torch.int32, device=backend.device).to(dtype)
    assert torch.equal(noise.gaussian_noise(x, 0.0), x)


def test_rounding_is_unbiased_and_clamping_does_not_wrap():
    x = torch.tensor([0, 128, 255], dtype=torch.uint8)[:, None].expand(-1, 200_000)
    for value, row in zip([0, 128, 255], noise.gaussian_noise(x, 1.5 / 255), strict=True):
        cumulative = torch.from_numpy(stats.norm(value, 1.5).cdf(torch.arange(255) + 0.5))
        assert (row.long().bincount(minlength=256).cumsum(0)[:-1] / len(row) - cumulative).abs().max() < 0.005


def test_transposed_input_keeps_its_values():
    check_against_float("cpu", "gaussian", convert_strided(torch.rand(2, 40, 33).mT, torch.uint16), torch.tensor(0.1))


def test_mask_matches_the_result():
    x = torch.randint(1, 256, (2, 3, 9, 9), dtype=torch.uint8)
    noisy, is_kept = noise.bernoulli_noise(x, 0.5, return_mask=True)
    assert torch.equal(noisy, x * is_kept)
    assert 0 < is_kept.sum() < is_kept.numel()


@pytest.mark.parametrize("value", [-1.0, math.nan, math.inf])
def test_invalid_level_tensor_is_an_error_on_the_cpu(value):
    x, sigma = torch.zeros(2, dtype=torch.uint8), torch.tensor([0.1, 0.1])
    noise.gaussian_noise(x, sigma)
    with pytest.raises(ValueError, match=f"sigma .* got {value}"):
        noise.gaussian_noise(x, sigma.index_fill(0, torch.tensor(1), value))


def test_invalid_level_gives_0_where_the_host_does_not_check(backend, monkeypatch):
    monkeypatch.setattr(checks, "check_level_values", lambda *_: None)
    x = torch.full((4,), 200, dtype=torch.uint8, device=backend.device)
    assert noise.gaussian_noise(x, torch.tensor([0, -1, math.nan, 0], device=x.device)).tolist() == [200, 0, 0, 200]


def test_nothing_is_allocated_but_the_key_and_the_result():
    x = torch.zeros(4, 3, 32, 32, dtype=torch.uint8)
    for _ in range(2):  # planning allocates a result
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            noisy = noise.gaussian_noise(x, 0.1)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == noisy.nbytes + 8


@parametrize_dtypes
def test_compile_and_export(dtype):
    white, module = torch.iinfo(dtype).max, noise.GaussianNoise((0.05, 0.05))
    x = torch.full((2, 3, 32, 32), white // 2, dtype=dtype)
    torch.compiler.reset()
    for run in torch.compile(module, fullgraph=True, backend="aot_eager"), torch.export.export(module, (x,)).module():
        noisy = run(x)
        assert noisy.dtype == dtype
        assert noisy.double().std().item() == pytest.approx(0.05 * white, rel=0.05)
