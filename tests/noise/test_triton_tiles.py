"""The Triton kernel's tiles, its index arithmetic and its scalar arguments."""

import pytest
import torch

from fastdenoise.noise import gaussian_noise, layout
from fastdenoise.noise.constants import MAX_LEVELS, get_pixel_shape
from tests.noise.backends import on_cpu_kernels
from tests.noise.samplers import agrees
from tests.noise.test_layouts import check_against_dense_cpu
from tests.support.backends import TRITON_GPU, TRITON_ON_CPU, activated

pytest.importorskip("triton")

NCHW, NHWC = torch.contiguous_format, torch.channels_last


@pytest.fixture(params=[TRITON_ON_CPU, TRITON_GPU])
def device(request, poisoned_allocations):
    with activated(request.param):
        yield request.param.device


def create_tensor(shape, dtype=torch.float32, memory_format=NCHW, storage_offset=0):
    strides = torch.empty(shape, memory_format=memory_format).stride()
    storage = 0.05 + 0.9 * torch.rand(torch.Size(shape).numel() + storage_offset)
    return storage.to(dtype).as_strided(shape, strides, storage_offset)


def create_plan(x, model="gaussian"):
    inputs = [(x.shape, x.stride(), x.dtype), *[None] * (MAX_LEVELS + 1)]
    return layout.group_into_quads(layout.create_iteration_plan(model, 1, 1, inputs, x.stride(), (x.dtype, None, None)))


def select_arguments(x, model="gaussian"):
    from fastdenoise.triton_kernels.noise.config import select_launch_config

    return select_launch_config(create_plan(x, model)).arguments


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "formats", "storage_offset", "level_shape", "draws"),
    [
        ("gaussian", (3, 3, 37, 41), torch.float16, (NHWC, NHWC), 0, None, 1),
        ("gaussian", (3, 3, 37, 41), torch.float16, (NHWC, NCHW), 3, (3, 1, 1), 2),
        ("gaussian", (3, 3, 37, 41), torch.float16, (NCHW, NCHW), 0, (3, 1, 1, 1), 1),
        ("gaussian", (2, 16, 15, 17), torch.float32, (NHWC, NHWC), 0, (1, 16, 15, 17), 2),
        ("heteroscedastic", (3, 5, 21, 23), torch.float32, (NHWC, NHWC), 0, (1, 5, 21, 23), 1),
        ("heteroscedastic", (2, 2, 33, 35), torch.float64, (NHWC, NCHW), 1, (2, 1, 33, 35), 1),
        ("bernoulli", (3, 3, 45, 47), torch.float16, (NCHW, NHWC), 0, None, 1),
        ("impulse", (3, 3, 37, 41), torch.float32, (NHWC, NHWC), 0, (3, 1, 1, 1), 2),
    ],
)
def test_flat_tiles_match_the_cpu_kernels(device, name, shape, dtype, formats, storage_offset, level_shape, draws):
    x = create_tensor(shape, dtype, formats[0], storage_offset)
    assert select_arguments(x, name)["CHANNELS"] == (shape[1] if formats[0] == NHWC else 1)
    level_shape = level_shape or (get_pixel_shape(shape) if name == "bernoulli" else shape)
    level = create_tensor(level_shape, dtype, formats[0] if len(level_shape) == 4 else NCHW)
    grad = create_tensor((draws * shape[0], *shape[1:]), dtype, formats[1], storage_offset)
    grad = grad.unflatten(0, (draws, -1)) if draws > 1 else grad
    check_against_dense_cpu(device, name, x, level, grad, 2e-3 if dtype == torch.float16 else 1e-4, draws=draws)


@pytest.mark.parametrize("seed", [0, 1, 16, 2**31 + 5, 2**63 + 7, 2**64 - 1])
def test_a_key_passed_by_value_gives_the_stream_of_its_seed(device, seed):
    x = torch.rand(1000, device=device)
    output = gaussian_noise(x, 0.5, seed=seed)
    with on_cpu_kernels():
        assert agrees(output, gaussian_noise(x.cpu(), 0.5, seed=seed), 1e-4)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 509, 65537, 2**29 + 1, 2**30 - 1])
def test_the_encoded_divisor_is_exact_below_the_int32_index_limit(size):
    from fastdenoise.triton_kernels.noise.indexing import MULTIPLIER_BIAS, encode_divisor

    _, multiplier, shift = (code >> 1 for code in encode_divisor(size))
    last_multiple = (2**30 - 1) // size * size
    assert 0 < multiplier < 2**30
    multiplier += MULTIPLIER_BIAS.value
    for index in (0, size - 1, size, last_multiple - 1, last_multiple, 2**30 - 1):
        assert (index << 2) * multiplier >> 32 >> shift == index // size
