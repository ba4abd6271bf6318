"""Values against the authors' golden numbers and a float64 oracle, on every backend."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdenoise
from tests.norm.oracle import check_layer, random_input, random_layer, step
from tests.support.layouts import copy_to_layout

GOLDEN = dict(np.load(Path(__file__).parents[1] / "data" / "switchnorm_golden.npz"))
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["planar", "channels_last"])


def golden(case, group):
    prefix = f"{case}/{group}/"
    return {key.removeprefix(prefix): torch.from_numpy(GOLDEN[key]) for key in GOLDEN if key.startswith(prefix)}


@pytest.mark.parametrize("case", sorted({key.partition("/")[0] for key in GOLDEN}))
def test_golden_values(backend, case):
    config = json.loads(str(GOLDEN[f"{case}/config"]))
    layer = getattr(fastdenoise, config["module"])(**config["kwargs"]).to(backend.device, torch.float64)
    assert list(layer.state_dict()) == list(golden(case, "before"))
    layer.train(config["training"]).load_state_dict(golden(case, "before"))
    x, grad, y = (torch.from_numpy(GOLDEN[f"{case}/{name}"]) for name in ("x", "grad_y", "y"))
    results = step(layer, x.to(backend.device), grad.to(backend.device))
    expected = {"y": y, **golden(case, "grad"), **golden(case, "after")}
    torch.testing.assert_close(results, expected, rtol=0, atol=1e-9, check_device=False)


@pytest.mark.sanitize
@layouts
@pytest.mark.parametrize(
    "shape",
    [(3, 5, 7, 7), (2, 3, 97, 101), (70, 9, 1, 1), (1, 70, 13, 11), (2, 1, 1, 3)],
    ids=str,
)
def test_odd_shapes(backend, shape, channels_last):
    check_layer(random_layer(shape, backend.device), random_input(shape, backend.device, channels_last=channels_last))


@layouts
@pytest.mark.parametrize("shape", [(1, 2, 400, 400), (2, 520, 2, 2), (5, 7, 33), (2, 3, 4, 5, 6), (67, 19)], ids=str)
def test_other_sizes_and_ranks(backend, shape, channels_last):
    check_layer(random_layer(shape, backend.device), random_input(shape, backend.device, channels_last=channels_last))


@layouts
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_dtypes(backend, dtype, channels_last):
    shape = (3, 16, 12, 10)
    x = random_input(shape, backend.device, dtype, channels_last)
    check_layer(random_layer(shape, backend.device, dtype), x)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu"])
@pytest.mark.parametrize(
    ("shape", "dtype", "channels_last"),
    [
        ((3, 5, 7, 7), torch.float64, False),
        ((3, 5, 7, 7), torch.float32, True),
        ((6, 11), torch.float32, False),
    ],
    ids=["planar", "channels_last", "points"],
)
def test_activations(backend, activation, shape, dtype, channels_last):
    layer = random_layer(shape, backend.device, dtype, activation=activation)
    check_layer(layer, random_input(shape, backend.device, dtype, channels_last))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{"using_bn": False}, {"using_moving_average": False}, {"eps": 0, "momentum": 0}], ids=str
)
def test_options(backend, options, training):
    shape = (3, 5, 7, 7)
    check_layer(random_layer(shape, backend.device, **options).train(training), random_input(shape, backend.device))


@pytest.mark.parametrize("layout", ["cropped", "stepped", "transposed"])
@pytest.mark.parametrize("shape", [(67, 3), (3000, 19), (5, 7, 3), (3, 5, 67, 71), (2, 3, 4, 5, 6)], ids=str)
def test_views_are_normalized_in_their_copy(instruction_set, shape, layout):
    rng = random.Random(f"{shape} {layout}")
    for dtype in DTYPES:
        x = copy_to_layout(random_input(shape, "cpu", dtype), layout, "cpu", rng)
        original = x.clone()
        check_layer(random_layer(shape, "cpu", dtype), x)
        assert torch.equal(x, original)


def test_any_shape_strides_and_dtype(backend):
    # Each new shape compiles Triton kernels, or takes the interpreter a second.
    @settings(max_examples=4 if backend.name == "triton" else 60)
    @given(
        shape=st.tuples(st.integers(2, 9), st.integers(2, 35), st.integers(1, 19), st.integers(2, 19)),
        order=st.permutations(range(4)),
        stride=st.integers(1, 2),
        offset=st.integers(0, 3),
        dtype=st.sampled_from(DTYPES),
        expanded_grad=st.booleans(),
    )
    def check(shape, order, stride, offset, dtype, expanded_grad):
        torch.manual_seed(0)
        values = random_input(shape, backend.device, dtype)
        storage = values.new_full((offset + stride * values.numel(),), torch.nan)
        x = storage[offset::stride].view([shape[dim] for dim in order]).movedim((0, 1, 2, 3), order)
        grad = torch.randn_like(values)
        grad = grad[:1, :, :1].expand(shape) if expanded_grad else grad
        check_layer(random_layer(shape, backend.device, dtype), x.copy_(values), grad)

    check()
