"""What every op promises, on every backend."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastdenoise.functional as FD
from fastdenoise import SwitchNorm2d, use_backend
from fastdenoise.bench.measure import measure_saved_bytes
from tests.norm.oracle import PARAMETERS, assert_agree, check_layer, expected_output, random_input, random_layer, step
from tests.support.backends import DEVICES

SHAPE = (3, 5, 7, 7)
layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["planar", "channels_last"])


@pytest.mark.parametrize("shape", [SHAPE, (3, 5, 7), (2, 3, 4, 5, 6)], ids=str)
@layouts
def test_dense_input_is_not_copied_and_keeps_its_format(fused_backend, shape, channels_last):
    x = random_input(shape, fused_backend.device, channels_last=channels_last)
    layer, grad = random_layer(shape, fused_backend.device), torch.randn_like(x)
    results = step(layer, x, grad)
    assert results["y"].stride() == results["x"].stride() == x.stride()
    if not fused_backend.interpreted:  # the interpreter itself copies
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step(layer, x, grad)
        assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}


def test_saves_the_input_and_two_numbers_a_plane(fused_backend):
    x = random_input((4, 8, 32, 32), fused_backend.device).requires_grad_()
    layer = random_layer(x.shape, fused_backend.device, activation="relu")
    assert x.nbytes < measure_saved_bytes(lambda: layer(x)) <= x.nbytes + 4 * (2 * 4 * 8 + 100)


def test_autocast(backend):
    layer, conv = random_layer(SHAPE, backend.device), torch.nn.Conv2d(5, 5, 1, device=backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        x = conv(random_input(SHAPE, backend.device))
        assert check_layer(layer, x)["y"].dtype == torch.bfloat16


@layouts
@pytest.mark.parametrize(
    "shape", [(1, 1, 700, 300), (70, 333, 7, 7), (2, 3, 201, 203), (301, 517), (900, 37, 1, 3)], ids=str
)
def test_the_same_bits_whatever_the_thread_count(instruction_set, restored_threads, shape, channels_last):
    x = random_input(shape, channels_last=channels_last)
    layer, grad = random_layer(shape, activation="silu"), torch.randn_like(x)
    first = check_layer(copy.deepcopy(layer), x, grad)
    for count in 1, 3, 7:
        torch.set_num_threads(count)
        torch.testing.assert_close(step(copy.deepcopy(layer), x, grad), first, rtol=0, atol=0)


def test_several_python_threads_at_once():
    x = random_input((4, 16, 40, 40))
    layer = random_layer(x.shape).eval()
    expected = step(layer, x, x)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: step(layer, x, x), range(16)):
            torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("leaf_name", ["x", *PARAMETERS])
def test_each_input_alone_gets_its_gradient(backend, leaf_name):
    layer, x = random_layer(SHAPE, backend.device), random_input(SHAPE, backend.device)
    expected = step(layer, x, x)[leaf_name]
    leaf = {"x": x, **dict(layer.requires_grad_(False).named_parameters())}[leaf_name].requires_grad_()
    layer(x).backward(x.detach())
    torch.testing.assert_close(leaf.grad, expected)


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty_through_a_layer_that_runs_twice(backend, training):
    def penalty_gradients(layer, forward, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(forward(forward(x)).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()]), list(layer.buffers())

    layer = random_layer(SHAPE, dtype=torch.float64, activation="silu").train(training)
    twin, x = copy.deepcopy(layer), random_input(SHAPE, dtype=torch.float64)
    expected = penalty_gradients(twin, lambda x: expected_output(twin, x), x)
    found = penalty_gradients(layer.to(backend.device), layer, x.to(backend.device))
    torch.testing.assert_close(found, expected, check_device=False)


def test_a_gradient_penalty_on_the_parameters_of_a_layer_that_runs_twice(backend):
    layer = random_layer(SHAPE, backend.device, torch.float64)
    x = random_input(SHAPE, backend.device, torch.float64)
    loss = layer(layer(x)).sin().sum()
    with_graph = torch.autograd.grad(loss, list(layer.parameters()), create_graph=True)
    torch.testing.assert_close(with_graph, torch.autograd.grad(loss, list(layer.parameters())))


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
def test_nan_shows_in_the_output_and_the_gradient(backend, activation):
    x = random_input(SHAPE, backend.device)
    x[1, 2, 3, 4] = torch.nan
    results = step(random_layer(SHAPE, backend.device, activation=activation), x, torch.ones_like(x))
    assert results["y"][1, 2, 3, 4].isnan()
    assert results["x"][1, 2, 3, 4].isnan()
    assert results["weight"].isnan().any()


@layouts
@pytest.mark.parametrize(("training", "using_bn"), [(False, True), (True, False)])
def test_without_batch_statistics_nan_stays_in_its_sample(backend, channels_last, training, using_bn):
    layer = random_layer(SHAPE, backend.device, using_bn=using_bn).train(training)
    x = random_input(SHAPE, backend.device, channels_last=channels_last)
    clean = step(layer, x, torch.ones_like(x))
    x[1] = torch.nan
    spoiled = step(layer, x, torch.ones_like(x))
    for name in "y", "x":
        assert torch.equal(spoiled[name][::2], clean[name][::2])


def test_repeated_calls_notice_every_change(fused_backend):
    """Calls that look like an earlier one skip the checks; these only look alike."""
    device = fused_backend.device
    layer, x = random_layer(SHAPE, device), random_input(SHAPE, device)
    for view in x, x, x.transpose(2, 3), torch._neg_view(x), x.contiguous(memory_format=torch.channels_last), x:
        for grad in torch.randn_like(x), torch.randn_like(x).transpose(2, 3), torch._neg_view(x):
            check_layer(layer, view, grad)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: torch.stack([t, t], -1)[..., 0]):
        check_layer(layer, x)
    layer.eps = 0.5
    check_layer(layer, x)
    with pytest.raises(ValueError, match="3 channels"):
        layer(x.view(5, 3, 7, 7))


def test_backward_uses_the_backend_of_its_forward():
    x = random_input(SHAPE).requires_grad_()
    y = random_layer(SHAPE)(x)
    with use_backend("cuda"):
        y.backward(y.detach())
    assert x.grad.isfinite().all()


def test_the_function_takes_flat_and_strided_parameters_and_no_buffers(backend):
    layer, x = random_layer(SHAPE, backend.device), random_input(SHAPE, backend.device)
    strided = [torch.stack([parameter.flatten()] * 2, 1)[:, 0] for parameter in layer.parameters()]
    torch.testing.assert_close(FD.switch_norm(x, *strided), layer(x))


@layouts
def test_64_bit_offsets_in_triton(fused_backend, channels_last, monkeypatch):
    if fused_backend.name != "triton":
        pytest.skip("C++ offsets are always 64 bits wide")
    monkeypatch.setattr("fastdenoise.triton_kernels.common.MAX_INT32_EXTENT", 0)
    shape = (2, 3, 95, 103)
    check_layer(
        random_layer(shape, fused_backend.device),
        random_input(shape, fused_backend.device, channels_last=channels_last),
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@layouts
def test_over_two_billion_elements(device, channels_last):
    """A tiled input has the statistics of its tile, up to the unbiased variance's 1 / 65536."""
    tile = random_input((2, 8, 256, 256), device, torch.bfloat16, channels_last)
    layer = SwitchNorm2d(8, device=device)
    expected = step(copy.deepcopy(layer), tile, tile.square())
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, grad = (
        torch.empty((2, 8, 256 * 2049, 256), dtype=tile.dtype, device=device, memory_format=layout) for _ in "xg"
    )
    x.unflatten(2, (-1, 256)).copy_(tile.unsqueeze(2))
    torch.square(x, out=grad)
    assert x.numel() > 2**31
    results = step(layer, x, grad)
    for rows in slice(0, 256), slice(-256, None):
        assert_agree({name: results[name][:, :, rows] for name in "yx"}, {name: expected[name].cpu() for name in "yx"})
    torch.testing.assert_close(results["weight"] / 2049, expected["weight"], rtol=1e-3, atol=1)
