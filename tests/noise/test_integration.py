"""The ops inside torch's own machinery."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fastdenoise import use_backend
from fastdenoise.noise import (
    BernoulliNoise,
    PoissonGaussianNoise,
    SensorNoise,
    gaussian_noise,
    poisson_gaussian_noise,
)
from fastdenoise.noise.constants import NO_CLIP
from tests.noise.samplers import SAMPLERS, agrees
from tests.support.backends import DEVICES
from tests.support.compiling import create_recording_backend


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class LearnedNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.sigma = nn.Parameter(torch.full((3, 1, 1), 0.5))

    def forward(self, x):
        return x + gaussian_noise(x, self.sigma)


def check_gradients_match_the_noise(module, x):
    y = module(x.requires_grad_())
    grad_x, grad_sigma = torch.autograd.grad(y.sum(), [x, *module.parameters()])
    assert (y - 2 * x).std().item() == pytest.approx(0.5, rel=0.3)
    assert agrees(grad_x, torch.full_like(x, 2))
    assert agrees(grad_sigma, ((y - 2 * x) / 0.5).sum_to_size(3, 1, 1), 1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_with_dynamic_shapes(device):
    compiled = torch.compile(LearnedNoise().to(device), fullgraph=True, dynamic=True)
    check_gradients_match_the_noise(compiled, torch.rand(2, 3, 8, 9, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.rand(4, 3, 11, 7, device=device)
        check_gradients_match_the_noise(compiled, x)
        assert not torch.equal(compiled(x), compiled(x))


def test_a_compiled_graph_holds_the_fused_op_once_for_each_call():
    def pair(x, sigma):
        return gaussian_noise(x, sigma), gaussian_noise(x, sigma)

    graphs, backend = create_recording_backend()
    assert not torch.equal(*torch.compile(pair, fullgraph=True, backend=backend)(torch.zeros(90_000), 0.1))
    assert graphs[0].count("torch.ops.fastdenoise.noise") == 2


def test_new_numbers_and_seeds_do_not_recompile_for_ever():
    compiled = torch.compile(
        lambda x, sigma, seed: gaussian_noise(x, sigma, seed=seed), fullgraph=True, backend="aot_eager"
    )
    x = torch.zeros(9)
    for step in range(2, 14):
        assert torch.equal(compiled(x, step / 10, step), gaussian_noise(x, step / 10, seed=step))


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(
    "module",
    [PoissonGaussianNoise(draws=2, clip=(0, 1)), SensorNoise(planes_per_row=2), BernoulliNoise(return_mask=True)],
    ids=lambda module: type(module).__name__,
)
def test_compiled_modules_match_eager_ones(module, name):
    x = torch.rand(2, 4, 6, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    results = []
    for run in (module, torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")):
        torch.manual_seed(1)
        with use_backend(name):
            y = run(x)
        y = y[0] * y[1] if isinstance(y, tuple) else y
        results.append((y, *torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_gradients_and_holds_only_aten(strict):
    batch = {"x": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(LearnedNoise(), (torch.rand(2, 3, 8, 8),), dynamic_shapes=batch, strict=strict)
    assert "fastdenoise" not in str(program.graph)
    check_gradients_match_the_noise(program.module(), torch.rand(5, 3, 8, 8))


def test_an_exported_module_draws_fresh_noise():
    x = torch.rand(2, 4, 8, 8)
    exported = torch.export.export(nn.Sequential(PoissonGaussianNoise(), SensorNoise(planes_per_row=2)), (x,)).module()
    assert 0 < (exported(x) - exported(x)).std() < 0.2


def test_fx_records_one_node():
    traced = torch.fx.symbolic_trace(nn.Sequential(LearnedNoise(), PoissonGaussianNoise()))
    assert "gaussian_noise" in traced.code
    assert traced(torch.zeros(2, 3, 16, 16)).std().item() == pytest.approx(0.5, rel=0.1)


def test_torch_func_and_forward_mode():
    x, sigma = torch.zeros(4, 50), torch.tensor(0.5)
    rows = torch.vmap(lambda row: poisson_gaussian_noise(row + 1, 0.1, 0.0), randomness="different")(x)
    assert not torch.equal(rows[0], rows[1])
    gradient, total = torch.func.grad_and_value(lambda sigma: gaussian_noise(x, sigma, seed=1).sum())(sigma)
    assert agrees(gradient * sigma, total)
    with forward_ad.dual_level():
        y, tangent = forward_ad.unpack_dual(gaussian_noise(x, forward_ad.make_dual(sigma, torch.tensor(1.0))))
    assert agrees(tangent * sigma, y)


@pytest.mark.parametrize("draws", [1, 2])
def test_opcheck(draws):
    x = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    operands = x, torch.rand(3, 1, 1), *[None] * 4, torch.tensor([7]), 0, [0.0, 0.1, 0.0, 0.0, 0.0, *NO_CLIP]
    settings, grad = ("poisson_gaussian", "cpu", draws, 1), torch.rand(draws, *x.shape).squeeze(0)
    forward = torch.library.opcheck(torch.ops.fastdenoise.noise.default, (*operands, *settings))
    backward = torch.library.opcheck(
        torch.ops.fastdenoise.noise_backward.default, (grad, *operands, *settings, True, True, False)
    )
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_noise_again(device, reentrant):
    x = torch.rand(64, device=device, requires_grad=True)
    y = checkpoint(lambda x: gaussian_noise(x, 1.0).exp(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert agrees(x.grad, y)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SAMPLERS)
def test_autocast_and_inference_mode_change_nothing(device, name):
    x = torch.rand(3, 8, 8, device=device)
    expected = SAMPLERS[name](x, 0.1, seed=1)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        assert torch.equal(SAMPLERS[name](x.clone(), 0.1, seed=1), expected)


def test_distributed_data_parallel():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, x = nn.parallel.DistributedDataParallel(LearnedNoise()), torch.zeros(2, 3, 8, 8)
        for _ in range(2):
            model.zero_grad()
            (y := model(x)).sum().backward()
            assert agrees(model.module.sigma.grad, (y / 0.5).sum_to_size(3, 1, 1), 1e-4)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", SAMPLERS)
def test_meta_tensors(name):
    assert SAMPLERS[name](torch.empty(3, 4, 5, device="meta"), 0.1, draws=2, seed=1).shape == (2, 3, 4, 5)


def test_the_reference_compiles_for_channels_last_counts():
    x = torch.full((2, 3, 40, 50), 4.0).contiguous(memory_format=torch.channels_last)
    with use_backend("reference"):
        counts = torch.compile(poisson_gaussian_noise, fullgraph=True)(x, 1.0, 0.0)
    assert counts.var().item() == pytest.approx(4, rel=0.1)
