"""Bad input raises an error that names it."""

import pytest
import torch

from fastdenoise import use_backend
from fastdenoise.noise import (
    BernoulliNoise,
    ImpulseNoise,
    PoissonGaussianNoise,
    SensorNoise,
    bernoulli_noise,
    gaussian_noise,
    impulse_noise,
    poisson_gaussian_noise,
    sensor_noise,
)

X = torch.ones(2, 3, 4, 4)
NAN, INF = float("nan"), float("inf")
ERRORS = [
    (lambda: gaussian_noise(X, -0.1), ValueError, "sigma .* got -0.1"),
    (lambda: gaussian_noise(X, NAN), ValueError, "sigma .* got nan"),
    (lambda: poisson_gaussian_noise(X, INF, 0), ValueError, "shot .* got inf"),
    (lambda: poisson_gaussian_noise(X, 1, -1), ValueError, "read_var .* got -1"),
    (lambda: sensor_noise(X, 1, tukey_lambda=-2), ValueError, "tukey_lambda must be between -1 and 1"),
    (lambda: impulse_noise(X, 1.5), ValueError, "p must be between 0 and 1, got 1.5"),
    (lambda: gaussian_noise(X, "0.1"), TypeError, "sigma must be a number"),
    (lambda: gaussian_noise(X.short(), 1), TypeError, "x must be float32.* got torch.int16"),
    (lambda: gaussian_noise(X.byte(), X.clone().requires_grad_()), ValueError, "sigma gets no gradient"),
    (lambda: impulse_noise(X, 0.5, spatial_dims=1), ValueError, "spatial_dims .* got 1"),
    (lambda: impulse_noise(X[0, 0], 0.5, spatial_dims=3), ValueError, r"spatial_dims=3 requires .* got \(4, 4\)"),
    (lambda: impulse_noise(X, X, spatial_dims=3), ValueError, r"p must broadcast to \(1, 3, 4, 4\)"),
    (lambda: sensor_noise(X, 1, planes_per_row=3, spatial_dims=3), ValueError, r"divide C in \(..., C, D, H, W\)"),
    (lambda: SensorNoise(spatial_dims=4), ValueError, "spatial_dims .* got 4"),
    (lambda: gaussian_noise(X.numpy(), 1), TypeError, "x must be a tensor, got ndarray"),
    (lambda: gaussian_noise(X.to_sparse(), 1), TypeError, "x must be a dense tensor"),
    (lambda: gaussian_noise(X, X.long()), TypeError, "sigma .* got torch.int64"),
    (lambda: gaussian_noise(X, X.to("meta")), ValueError, "sigma must be on the input's device"),
    (lambda: gaussian_noise(X, torch.ones(3)), ValueError, r"sigma must broadcast to \(2, 3, 4, 4\), got shape \(3,\)"),
    (lambda: gaussian_noise(X[0], X), ValueError, "sigma must broadcast"),
    (lambda: bernoulli_noise(X, X), ValueError, r"p must broadcast to \(2, 1, 4, 4\)"),
    (lambda: sensor_noise(X, X.clone().requires_grad_()), ValueError, "shot gets no gradient"),
    (lambda: sensor_noise(X, 1, planes_per_row=2), ValueError, "planes_per_row must divide"),
    (lambda: sensor_noise(X, 1, planes_per_row=0), ValueError, "planes_per_row .* got 0"),
    (lambda: gaussian_noise(X, 1, draws=0), ValueError, "draws .* got 0"),
    (lambda: gaussian_noise(X, 1, draws=2.0), TypeError, "draws must be an integer"),
    (lambda: gaussian_noise(X, 1, clip=True), TypeError, "clip must be a pair"),
    (lambda: gaussian_noise(X, 1, clip=(1, 0)), ValueError, r"clip .* got \(1, 0\)"),
    (lambda: gaussian_noise(X, 1, clip=(NAN, 1)), ValueError, "clip"),
    (lambda: gaussian_noise(X, 1, seed=-1), ValueError, "seed .* got -1"),
    (lambda: gaussian_noise(X, 1, seed=1, generator=torch.Generator()), ValueError, "either generator or seed"),
    (lambda: gaussian_noise(X, 1, generator=7), TypeError, "generator must be a torch.Generator"),
    (lambda: PoissonGaussianNoise(shot=(0, 0.1)), ValueError, "log scale"),
    (lambda: PoissonGaussianNoise(read_var=(-1, 1)), ValueError, "read_var .* got -1"),
    (lambda: PoissonGaussianNoise()(X.long()), TypeError, "got torch.int64"),
    (lambda: SensorNoise(row_sigma=(2, 1)), ValueError, "row_sigma"),
    (lambda: BernoulliNoise(2), ValueError, "p must be between"),
    (lambda: ImpulseNoise(draws=0), ValueError, "draws"),
]


@pytest.mark.parametrize(("call", "error", "message"), ERRORS, ids=[message for *_, message in ERRORS])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_call_that_passed_before_is_still_checked_and_differentiated():
    x, level = torch.ones(64), torch.full((64,), 0.1)
    for _ in range(2):
        assert not gaussian_noise(x, level).requires_grad
        assert torch.equal(poisson_gaussian_noise(x, 0.0, level * 0), x)
        assert not torch.equal(poisson_gaussian_noise(x, level, 0.0), x)
    with pytest.raises(ValueError, match="shot"):
        poisson_gaussian_noise(x, -1.0, level)
    with pytest.raises(ValueError, match="broadcast"):
        gaussian_noise(x, level[:5])
    level.requires_grad_()
    with torch.no_grad():
        gaussian_noise(x, level)
    assert gaussian_noise(x, level).requires_grad


def test_cuda_refuses_cpu_tensors():
    with use_backend("cuda"), pytest.raises(RuntimeError, match="serves only GPU tensors"):
        gaussian_noise(X, 1)


def test_the_cuda_module_says_whether_it_can_run():
    kernels = pytest.importorskip("fastdenoise._native.noise_cuda")
    assert (kernels.get_unavailability_reason() == "") == (torch.cuda.is_available() and torch.version.hip is None)
