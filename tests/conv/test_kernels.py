"""The kernels' values, on each instruction set and with poisoned outputs."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdenoise.conv import conv3x3, downsample, upsample
from tests.conv.oracle import KINDS, assert_matches_float64, assert_near, channels_last, problem

pytestmark = pytest.mark.usefixtures("instruction_set")
# (batch, inputs, outputs, height, width)
SHAPES = [(1, 1, 9, 1, 1), (2, 9, 3, 7, 9), (1, 12, 48, 13, 18), (1, 48, 12, 5, 83), (3, 35, 67, 9, 5)]
SEVERAL_SLABS = 3, 10, 17, 61, 65
FEW_TILES = 4, 128, 96, 4, 6


def with_gaps(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]


def at_an_odd_address(tensor):
    dense = channels_last(tensor)
    return torch.empty(tensor.numel() + 1).as_strided(dense.shape, dense.stride(), 1).copy_(dense)


def expanded(tensor):
    return tensor[:1].expand(tensor.shape)


LAYOUTS = st.sampled_from([channels_last, torch.Tensor.contiguous, with_gaps, at_an_odd_address, expanded])


def results(case, grad):
    output = case()
    return [output, *case.gradients(output, grad).values()]


def assert_same_bits(actual, expected):
    assert all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [*SHAPES, SEVERAL_SLABS, FEW_TILES], ids=str)
def test_values_and_gradients(kind, shape):
    case = problem(kind, *shape)
    assert case().is_contiguous(memory_format=torch.channels_last)
    assert_matches_float64(case)


@settings(max_examples=100)
@given(
    st.sampled_from(KINDS),
    st.tuples(st.integers(1, 3), *[st.integers(1, 70)] * 2, *[st.integers(1, 14)] * 2),
    st.data(),
)
def test_any_shape_and_strides(kind, shape, data):
    torch.manual_seed(0)
    case = problem(kind, *shape).map(lambda tensor: data.draw(LAYOUTS)(tensor))
    assert_matches_float64(case, data.draw(LAYOUTS))


@pytest.mark.parametrize("kind", ["relu", "residual", "glu", "down", "up"])
def test_any_subset_of_gradients(kind):
    case = problem(kind, 2, 9, 10, 5, 6)
    for needed in itertools.product([False, True], repeat=len(case.tensors)):
        for tensor, need in zip(case.tensors.values(), needed, strict=True):
            tensor.requires_grad_(need)
        if any(needed):
            assert_matches_float64(case)


@pytest.mark.parametrize("kind", ["relu", "residual", "down", "up"])
@pytest.mark.parametrize("shape", [SEVERAL_SLABS, FEW_TILES], ids=str)
def test_the_thread_count_changes_no_bits(kind, shape, restored_threads):
    case = problem(kind, *shape)
    grad = torch.randn_like(case())
    torch.set_num_threads(1)
    expected = results(case, grad)
    for threads in 2, 3, 7:
        torch.set_num_threads(threads)
        assert_same_bits(results(case, grad), expected)


def test_python_threads_do_not_share_memory():
    cases = [problem(kind, 2, 20 + index, 24, 20, 20) for index, kind in enumerate(KINDS)]
    grads = [torch.randn_like(case()) for case in cases]
    expected = list(map(results, cases, grads))
    with ThreadPoolExecutor(3) as pool:
        for actual, alone in zip(pool.map(results, cases * 3, grads * 3), expected * 3, strict=True):
            assert_same_bits(actual, alone)


@pytest.mark.parametrize("kind", ["plain", "relu"])
@pytest.mark.parametrize(("row", "column"), [(0, 0), (3, 4), (5, 6), (10, 10)])
def test_nan_shows_and_stays_within_the_tiles_that_read_it(kind, row, column):
    case = problem(kind, 2, 9, 9, 11, 11)
    case.tensors["input"].detach()[1, 4, row, column] = torch.nan
    output = case()
    nan = output.isnan()
    assert nan[1, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2].all()
    rows, columns = (slice(max(at - 1, 0) // 4 * 4, (at + 1) // 4 * 4 + 4) for at in (row, column))
    nan[1, :, rows, columns] = False
    assert not nan.any()
    assert case.gradients(output, torch.ones_like(output))["weight"][:, 4].isnan().any()


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_left_over_from_an_earlier_call(kind):
    stale = problem(kind, 2, 32, 32, 9, 9).map(lambda tensor: tensor.fill_(torch.nan))
    results(stale, torch.full_like(stale(), torch.nan))
    assert_matches_float64(problem(kind, 1, 3, 21, 5, 5))


def test_accuracy_on_a_smooth_positive_image():
    case = problem("plain", 1, 48, 48, 16, 16)
    case.tensors["input"].detach().mul_(0.01).add_(1)
    assert_near(case(), case.map(torch.Tensor.double).without_relu())


def test_saturated_gates_give_the_value_or_zero():
    case = problem("glu", 1, 9, 16, 6, 6)
    input, weight, bias = (tensor.detach() for tensor in case.tensors.values())
    bias[16:24], bias[24:] = 1e4, -1e4
    values = torch.nn.functional.conv2d(input, weight[:16], bias[:16], padding=1)
    assert_near(case(input, weight, bias), values * (bias[16:, None, None] > 0))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("function", "side"), [(conv3x3, 3), (downsample, 2), (upsample, 1)])
def test_the_weight_gradient_has_the_strides_that_ddp_expects(function, side, memory_format):
    weight = torch.rand(16, 12, side, side).clone(memory_format=memory_format).requires_grad_()
    function(torch.rand(1, 12, 4, 4), weight).sum().backward()
    assert weight.grad.stride() == weight.stride()
