"""Shapes, strides and dtypes change nothing but rounding."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdenoise.noise import bernoulli_noise, gaussian_noise, sensor_noise
from fastdenoise.noise.constants import get_pixel_shape
from tests.noise.backends import on_cpu_kernels
from tests.noise.samplers import DIFFERENTIABLE, SAMPLERS, agrees


def value_and_gradients(name, x, level, grad, **options):
    inputs = [x.requires_grad_(), *([level.requires_grad_()] if name in DIFFERENTIABLE else [])]
    y = SAMPLERS[name](x, level, seed=1, **options)
    return y, *torch.autograd.grad(y, inputs, grad)


def check_against_dense_cpu(device, name, x, level, grad, tolerance=1e-4, **options):
    """The oracle has every tensor contiguous, in full and in the type that arithmetic is done in."""
    ours = value_and_gradients(name, *(moved(tensor, device) for tensor in (x, level, grad)), **options)
    shape = x.shape if name not in ("bernoulli", "impulse") else get_pixel_shape(x.shape)
    dtype = torch.promote_types(x.dtype, torch.float32)
    with on_cpu_kernels():
        dense = [tensor.detach().to(dtype).contiguous() for tensor in (x, level.expand(shape), grad)]
        expected = value_and_gradients(name, *dense, **options)
    assert [result.dtype for result in ours] == [x.dtype, x.dtype, level.dtype][: len(ours)]
    assert agrees(ours[0], expected[0], tolerance)
    assert agrees(ours[1], expected[1], tolerance)
    assert len(ours) == 2 or agrees(ours[2], expected[2].sum_to_size(level.shape), tolerance)


def moved(tensor, device):
    """With its strides and its storage offset."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@st.composite
def strided(draw, shape, dtype, expandable=True):
    order = draw(st.permutations(range(len(shape))))
    strides, extent = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = extent * draw(st.sampled_from([1, 1, 1, 1, 2, 0] if expandable else [1, 1, 2]))
        extent = max(extent, strides[axis] * shape[axis])
    offset = draw(st.integers(0, 2))
    return (0.05 + 0.9 * torch.rand(extent + offset)).to(dtype).as_strided(shape, strides, offset)


@st.composite
def calls(draw):
    torch.manual_seed(0)
    name = draw(st.sampled_from(list(SAMPLERS)))
    rank = draw(st.sampled_from([4, 4, 4, 3, 2, 1, 0, 5, 7, 9]))
    shape = tuple(draw(st.sampled_from([3, 1, 2, 4, 7, 12] if rank < 5 else [2, 1, 3])) for _ in range(rank))
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.float16]))
    full = get_pixel_shape(shape) if name in ("bernoulli", "impulse") else shape
    level_shape = tuple(size if draw(st.booleans()) else 1 for size in full[draw(st.integers(0, rank)) :])
    options = {"draws": draw(st.sampled_from([1, 2]))}
    if name in ("sensor", "bernoulli", "impulse"):
        options["spatial_dims"] = 2
    if name == "sensor" and rank >= 3:
        options["planes_per_row"] = draw(st.sampled_from([n for n in (2, 3, 1) if shape[-3] % n == 0]))
    level = draw(strided(level_shape, draw(st.sampled_from([dtype, torch.float32]))))
    grad = draw(strided((2, *shape) if options["draws"] == 2 else shape, dtype))
    return name, draw(strided(shape, dtype)), level, grad, options


def test_any_shape_strides_and_dtype(fused_backend):
    # Each example compiles Triton kernels, or takes the interpreter as long.
    @settings(max_examples=120 if fused_backend.name != "triton" else 10 if fused_backend.emulated else 3)
    @given(calls())
    def check(call):
        name, x, level, grad, options = call
        tolerance = 2e-3 if x.dtype == torch.float16 else 1e-4
        check_against_dense_cpu(fused_backend.device, name, x, level, grad, tolerance, **options)

    check()


@pytest.mark.parametrize("name", SAMPLERS)
def test_channels_last_with_odd_planes(fused_backend, name):
    x, grad = (torch.rand(2, 3, 23, 29).contiguous(memory_format=torch.channels_last) for _ in range(2))
    check_against_dense_cpu(fused_backend.device, name, x, torch.tensor([0.02, 0.4]).view(2, 1, 1, 1), grad)


@pytest.mark.parametrize("draws", [1, 2])
def test_the_memory_format_is_kept(backend, draws):
    x = torch.rand(2, 4, 8, 8, device=backend.device)
    names = SAMPLERS if backend.name == "reference" else ["gaussian"]  # only there does the model matter
    for name, layout in itertools.product(names, (torch.contiguous_format, torch.channels_last)):
        y = SAMPLERS[name](x.contiguous(memory_format=layout), 0.1, draws=draws)
        assert (y[1] if draws > 1 else y).is_contiguous(memory_format=layout)


@pytest.mark.parametrize("name", ["gaussian", "poisson"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_sampled_in_float32_and_rounded_once(backend, name, dtype):
    x = (torch.rand(1024, device=backend.device) * 30).to(dtype)
    ours, expected = (SAMPLERS[name](tensor, 0.123, seed=1) for tensor in (x, x.float()))
    assert ours.dtype == dtype
    if backend.interpreted and dtype == torch.bfloat16:  # the interpreter truncates
        assert agrees(ours, expected, 2**-7)
    else:
        assert torch.equal(ours, expected.to(dtype))


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("shape", [(0,), (0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 4, 0)])
def test_empty_input(backend, name, shape):
    x, level = torch.rand(shape, device=backend.device), torch.tensor(0.5, device=backend.device)
    y, *gradients = value_and_gradients(name, x, level, torch.ones(2, *shape, device=backend.device), draws=2)
    assert (y.shape, gradients[0].shape) == ((2, *shape), shape)
    assert all(gradient.sum() == 0 for gradient in gradients)


def test_a_level_of_another_precision():
    x, sigma = torch.rand(9), torch.rand(9, dtype=torch.float64)
    assert torch.equal(gaussian_noise(x, sigma, seed=1), gaussian_noise(x, sigma.float(), seed=1))


def test_many_axes_keep_their_rows_and_masks():
    x = torch.rand(2, 1, 2, 3, 1, 4, 5, 6)
    flat = x.flatten(0, -4)
    rows = [sensor_noise(t, 0.1, row_sigma=1.0, planes_per_row=2, spatial_dims=2, seed=1).flatten() for t in (x, flat)]
    masks = [bernoulli_noise(t, 0.5, return_mask=True, spatial_dims=2, seed=1)[1] for t in (x, flat)]
    assert torch.equal(*rows)
    assert torch.equal(masks[0], masks[1].view(2, 1, 2, 3, 1, 1, 5, 6))


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_nothing_is_allocated_but_the_key_and_the_result(name, layout):
    x, level = torch.rand(4, 3, 32, 32).contiguous(memory_format=layout), torch.rand(4, 1, 1, 1)
    with torch.profiler.profile():  # planning allocates a result, and frees it
        SAMPLERS[name](x, level, draws=2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        y = SAMPLERS[name](x, level, draws=2)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == y.nbytes + 8


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", SAMPLERS)
def test_planes_that_take_turns_with_a_level_for_each_image(fused_backend, name, layout):
    """Their chunks reuse a level and a pixel's random word. One long plane has the same words, and reuses none."""
    x, level = torch.rand(2, 3, 23, 29).contiguous(memory_format=layout), torch.tensor([0.2, 0.7]).view(2, 1, 1, 1)
    check_against_dense_cpu(fused_backend.device, name, x, level, torch.rand(x.shape))
    if name == "bernoulli":
        on_device = x.to(fused_backend.device)
        for draws in 2, 5:
            one_plane = bernoulli_noise(on_device.new_ones(1, 2 * 23 * 29), 0.5, draws=draws, seed=1)
            expected = on_device * one_plane.view(draws, 2, 1, 23, 29)
            assert torch.equal(bernoulli_noise(on_device, 0.5, draws=draws, seed=1), expected)
