"""Streams, graphs and launches, on both GPU backends."""

from unittest import mock

import pytest
import torch

from fastdenoise.noise import PoissonGaussianNoise, gaussian_noise
from fastdenoise.noise.keys import _matches_randint
from tests.noise.backends import on_cpu_kernels
from tests.noise.samplers import SAMPLERS, agrees
from tests.noise.test_layouts import check_against_dense_cpu
from tests.support.backends import CUDA_GPU, TRITON_GPU, activated


@pytest.fixture(params=[CUDA_GPU, TRITON_GPU])
def gpu_backend(request):
    with activated(request.param):
        yield request.param


def training_step(x, sigma):
    y = gaussian_noise(x, sigma)
    return y.detach(), *torch.autograd.grad(y, sigma, torch.ones_like(y))


def test_the_current_stream_is_used(gpu_backend):
    x, stream = torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    expected = gaussian_noise(x + 5, 0.1, seed=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        y = gaussian_noise(x.add_(5), 0.1, seed=1)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


def test_a_cuda_graph_draws_fresh_noise_on_each_replay(gpu_backend):
    x, sigma = torch.zeros(1024, device="cuda"), torch.full((1024,), 0.5, device="cuda", requires_grad=True)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        training_step(x, sigma)
    with torch.cuda.graph(graph, stream=stream):
        y, normals = training_step(x, sigma)
    replays = []
    for signal in (1, 2):
        x.fill_(signal)
        graph.replay()
        assert agrees(y, signal + 0.5 * normals)
        replays.append(normals.clone())
    assert torch.corrcoef(torch.stack(replays))[0, 1].abs() < 0.15


def test_nothing_waits_for_the_device(gpu_backend):
    x = torch.rand(2, 4, 16, 16, device="cuda")
    sigma = x.clone().requires_grad_()

    def everything():
        return *training_step(x, sigma), gaussian_noise(x, sigma, seed=1), PoissonGaussianNoise()(x)

    everything()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = everything()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


def test_nothing_is_allocated_but_the_key_and_the_result(gpu_backend):
    x = torch.rand(2, 4, 16, 16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = gaussian_noise(x, x)
    assert torch.cuda.max_memory_allocated() - before <= y.nbytes + 512


@pytest.mark.parametrize("name", ["gaussian", "poisson"])
def test_a_large_odd_batch_agrees_with_the_cpu(gpu_backend, name):
    x = torch.rand(5, 3, 321, 481) * 4
    ours = SAMPLERS[name](x.cuda(), 0.1, seed=1)
    with on_cpu_kernels():
        assert agrees(ours, SAMPLERS[name](x, 0.1, seed=1), 1e-4, flips=1e-4)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [((2, 3, 5, 7), torch.bfloat16, 2e-2), ((3, 1, 3, 4), torch.float32, 1e-4), ((1, 2, 3, 3), torch.float64, 1e-9)],
    ids=["odd", "aligned", "double"],
)
@pytest.mark.parametrize("kernels", [CUDA_GPU])
def test_every_cuda_kernel_stays_in_bounds(kernels, shape, dtype, tolerance):
    x, grad = torch.rand(shape).to(dtype), torch.rand(2, *shape).to(dtype)
    with activated(kernels):
        for name in SAMPLERS:
            level = torch.full((shape[0], 1, 1, 1), 0.05, dtype=dtype)
            check_against_dense_cpu("cuda", name, x, level, grad, tolerance, draws=2)


@pytest.mark.sanitize
@pytest.mark.parametrize("kernels", [TRITON_GPU])
def test_the_triton_kernel_stays_in_bounds(kernels):
    with activated(kernels):
        for shape in ((2, 3, 5, 7), (2, 1, 3, 4)):
            x, grad = torch.rand(shape), torch.rand(2, *shape)
            check_against_dense_cpu("cuda", "heteroscedastic", x, torch.rand(2, 1, 1, 1), grad, draws=2)


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_key_drawn_on_the_host_is_the_one_that_randint_draws(gpu_backend, own_generator):
    x = torch.zeros(1024, device="cuda")
    generator = torch.Generator("cuda") if own_generator else torch.cuda.default_generators[0]
    generator.manual_seed(2**63 + 11)
    assert _matches_randint(x.device)
    keys = [int(torch.randint(2**63 - 1, (1,), generator=generator, device="cuda")) for _ in range(3)]
    generator.manual_seed(2**63 + 11)
    # Without Generator.philox_state, a key is drawn on the host only in a program with one thread.
    with mock.patch("threading.active_count", return_value=1), mock.patch("torch.randint", side_effect=AssertionError):
        for key in keys:
            assert torch.equal(
                gaussian_noise(x, 1.0, generator=generator if own_generator else None), gaussian_noise(x, 1.0, seed=key)
            )
