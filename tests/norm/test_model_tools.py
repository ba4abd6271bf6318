"""calibrate_batch_average and mixture_weights."""

import copy
import math

import pytest
import torch
from torch import nn

from fastdenoise import SwitchNorm1d, SwitchNorm2d, calibrate_batch_average, mixture_weights
from tests.norm.oracle import expected_output, random_input, random_layer

SHAPE = (3, 5, 7, 7)


def state_of(model):
    settings = [
        (
            layer.training,
            getattr(layer, "momentum", None),
            getattr(layer, "using_moving_average", None),
            len(layer._forward_hooks),
        )
        for layer in model.modules()
    ]
    return settings, {name: value.tolist() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x, "label"], lambda x: {"input": x}], ids=["tensor", "pair", "dict"]
)
def test_calibration_is_the_papers_batch_average(offset, wrap):
    layer, batches = random_layer(SHAPE).eval(), [random_input(SHAPE) + offset for _ in range(4)]
    layer.running_var[0, 0] = torch.nan
    sums = SwitchNorm2d(5, using_moving_average=False).double()
    for x in batches:
        expected_output(sums, x.double())
    assert calibrate_batch_average(layer, map(wrap, batches)) == 4
    mean = sums.running_mean / 4
    torch.testing.assert_close(layer.running_mean, mean.float())
    torch.testing.assert_close(layer.running_var, (sums.running_var / 4 - mean**2).float(), rtol=1e-4, atol=0)


def test_calibration_changes_only_the_statistics_of_layers_that_ran():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(5), random_layer(SHAPE, using_moving_average=False).eval())
    model[0].unused = random_layer(SHAPE)
    settings, before = state_of(model)
    compiled, x = torch.compile(model, backend="eager"), random_input(SHAPE)
    calibrate_batch_average(compiled, [x, x[:0]])
    assert state_of(model)[0] == settings
    changed = {name for name, value in state_of(model)[1].items() if value != before[name]}
    assert changed == {"2.running_mean", "2.running_var"}
    torch.testing.assert_close(model[2].running_mean.flatten(), x.mean((0, 2, 3)), rtol=1e-4, atol=1e-6)


def interrupted():
    yield random_input(SHAPE)
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        (interrupted, KeyboardInterrupt, None),
        (list, ValueError, "batches is empty"),
        (lambda: [torch.full(SHAPE, torch.nan)], ValueError, "not finite"),
        (lambda: [torch.ones(SHAPE), torch.ones(2, 2, 2, 2)], ValueError, "2 channels"),
        (lambda: torch.ones(SHAPE), TypeError, "got one tensor"),
    ],
)
def test_a_failed_calibration_leaves_the_model_as_it_was(batches, error, message):
    model = nn.Sequential(random_layer(SHAPE), random_layer(SHAPE).eval())
    before = copy.deepcopy(state_of(model))
    with pytest.raises(error, match=message):
        calibrate_batch_average(model, batches())
    assert state_of(model) == before


def test_calibration_needs_a_layer_to_calibrate():
    with pytest.raises(ValueError, match="no SwitchNorm layer"):
        calibrate_batch_average(nn.BatchNorm2d(5), [torch.ones(SHAPE)])


def test_mixture_weights_as_numbers_a_table_and_a_plot():
    model = nn.ModuleDict({"a": SwitchNorm2d(2), "b": SwitchNorm2d(2, using_bn=False), "$c": SwitchNorm1d(2)})
    model["a"].var_weight.data = torch.tensor([0, math.log(3), math.log(6)])
    weights = mixture_weights(model)
    assert weights["a"].var == pytest.approx((0.1, 0.3, 0.6))
    assert (weights["b"].mean, weights["$c"].mean) == ((0.5, 0.5, 0), (0, 0.5, 0.5))
    assert str(weights).splitlines()[1].split() == ["a", "33.3%", "33.3%", "33.3%", "10.0%", "30.0%", "60.0%"]
    batch_bar = weights.plot().axes[1].containers[2][0]
    assert (batch_bar.get_y(), batch_bar.get_height()) == pytest.approx((0.4, 0.6))
