import copy

import pytest
import torch

import fastdenoise.functional as FD
from fastdenoise import SwitchNorm1d, SwitchNorm2d
from tests.norm.oracle import random_layer

X = torch.ones(2, 4, 3, 3)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (X[0], ValueError, r"input must have shape \(N, C, H, W\), got \(4, 3, 3\)"),
        (X[None], ValueError, r"got \(1, 2, 4, 3, 3\)"),
        (X[:, :1], ValueError, "input has 1 channels .* weight is for 4"),
        (X.long(), TypeError, "input must be float32.* got torch.int64"),
        (X.cfloat(), TypeError, "got torch.complex64"),
        (X.double(), TypeError, "input is torch.float64 but weight is torch.float32"),
        (X.to("meta"), ValueError, "weight must be on the input's device, meta, got cpu"),
        (X.to_sparse(), TypeError, "input must be a dense tensor, got torch.sparse_coo"),
        (X.numpy(), TypeError, "input must be a tensor, got ndarray"),
    ],
)
def test_a_bad_input_is_named_and_changes_nothing(x, error, message):
    layer = random_layer(X.shape)
    layer(X)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=message):
        layer(x)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"eps": -1e-5}, ValueError, "eps .* got -1e-05"),
        ({"eps": float("nan")}, ValueError, "eps .* got nan"),
        ({"eps": "small"}, TypeError, "eps must be a number, got 'small'"),
        ({"eps": [1e-5]}, TypeError, r"eps must be a number, got \[1e-05\]"),
        ({"momentum": 1.5}, ValueError, "momentum must be between 0 and 1, got 1.5"),
        ({"activation": "mish"}, ValueError, "activation .* got 'mish'"),
        ({"input": torch.ones(4)}, ValueError, r"input must have shape \(N, C, ...\), got \(4,\)"),
        ({"weight": None}, TypeError, "weight must be a tensor, got NoneType"),
        ({"bias": torch.ones(3)}, ValueError, "bias is for 3"),
        ({"bias": torch.ones(4).half()}, TypeError, "bias must have weight's dtype"),
        ({"var_weight": torch.ones(2)}, ValueError, "var_weight must have as many logits"),
        ({"mean_weight": torch.ones(4), "var_weight": torch.ones(4)}, ValueError, "mean_weight .* got 4"),
        ({"mean_weight": torch.ones(2), "var_weight": torch.ones(2)}, ValueError, "leave the batch out"),
        ({"using_in": False}, ValueError, r"\[LN, BN\].* got 3"),
        ({"running_var": None}, ValueError, "go together"),
        ({"running_mean": None, "running_var": None, "training": False}, ValueError, "training=False needs them"),
        ({"running_var": torch.ones(5)}, ValueError, "running_var is for 5"),
        ({"running_var": torch.ones(4).half()}, TypeError, "running_var must be torch.float32"),
        ({"running_var": torch.ones(1).expand(4)}, ValueError, "running_var must be contiguous"),
        ({"running_var": torch.ones(4, requires_grad=True)}, ValueError, "running_var gets no gradient"),
        ({"process_group": "world"}, TypeError, "process_group must be a ProcessGroup, got 'world'"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(change, error, message):
    arguments = {"input": X, **random_layer(X.shape).state_dict()}
    FD.switch_norm(**arguments)
    before = arguments["running_mean"].clone()
    with pytest.raises(error, match=message):
        FD.switch_norm(**arguments | change)
    assert torch.equal(arguments["running_mean"], before)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_features": 0}, ValueError, "num_features must be at least 1, got 0"),
        ({"num_features": 2.5}, TypeError, "num_features must be an integer, got 2.5"),
        ({"num_features": 2, "eps": -1}, ValueError, "eps .* got -1"),
        ({"num_features": 2, "momentum": None}, TypeError, "momentum must be a number, got None"),
        ({"num_features": 2, "activation": torch.relu}, ValueError, "activation must be one of"),
    ],
)
@pytest.mark.parametrize("kind", [SwitchNorm1d, SwitchNorm2d])
def test_a_bad_option_is_refused_by_the_constructor(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(**options)


def test_a_parameter_swapped_before_backward_is_an_error():
    layer = SwitchNorm2d(4)
    y = layer(X)
    layer.weight.data = torch.ones(1)
    with pytest.raises(RuntimeError, match="changed between forward and backward"):
        y.sum().backward()
