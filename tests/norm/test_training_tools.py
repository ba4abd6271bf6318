import copy
import pickle

import pytest
import timm
import torch
from torch import nn

from fastdenoise import (
    SwitchNorm2d,
    SyncSwitchableNorm2d,
    calibrate_batch_average,
    convert_batchnorm,
    convert_sync_switchnorm,
    freeze_normalization,
    get_parameter_groups,
    mixture_weights,
)
from tests.support.processes import run_python


def test_parameter_groups():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), SwitchNorm2d(4), SwitchNorm2d(4, affine=False), nn.Conv2d(4, 4, 1))
    model.no_weight_decay = lambda: {"3.weight"}
    names = {parameter: name for name, parameter in model.named_parameters()}
    optimizer = torch.optim.AdamW(get_parameter_groups(model, weight_decay=0.1, mixture_learning_rate=0.3), lr=0.01)
    assert [(g["weight_decay"], g["lr"], [names[p] for p in g["params"]]) for g in optimizer.param_groups] == [
        (0.1, 0.01, ["0.weight"]),
        (0, 0.01, ["0.bias", "1.weight", "1.bias", "3.weight", "3.bias"]),
        (0, 0.3, ["1.mean_weight", "1.var_weight", "2.mean_weight", "2.var_weight"]),
    ]
    with pytest.raises(ValueError, match="weight_decay"):
        get_parameter_groups(model, weight_decay=-1)


@pytest.mark.parametrize("transform", [lambda model: pickle.loads(pickle.dumps(model)), convert_batchnorm])
def test_frozen_layers_stay_frozen_in_training(transform):
    x = torch.randn(4, 3, 5, 5)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), SwitchNorm2d(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4))
    model(x).sin().sum().backward()
    model = transform(freeze_normalization(model))
    before, expected = copy.deepcopy(model.state_dict()), model.eval()(x)
    output = model.train()(x)
    assert torch.equal(output, expected)
    output.sin().sum().backward()
    torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.1).step()
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {"0.weight", "0.bias"}
    with pytest.raises(ValueError, match="not frozen"):
        calibrate_batch_average(model, [x])


def test_torchs_sync_conversion_leaves_the_layers():
    model = nn.Sequential(SwitchNorm2d(4), convert_batchnorm(nn.BatchNorm2d(4)), nn.BatchNorm2d(4))
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert [type(layer) for layer in converted] == [SwitchNorm2d, SwitchNorm2d, nn.SyncBatchNorm]


def test_the_authors_synchronized_layer():
    layer = convert_sync_switchnorm(SyncSwitchableNorm2d(8, 1e-3, 0.8, True))
    assert (layer.num_features, layer.eps, layer.momentum, layer.using_moving_average) == (8, 1e-3, 0.8, True)
    assert not layer.weight.any()


@pytest.mark.parametrize("name", ["efficientnet_b0", "regnety_002", "resnet10t"])
def test_timm_builds_its_models_with_the_layer(name):
    original, model = timm.create_model(name), timm.create_model(name, norm_layer=SwitchNorm2d)
    assert len(mixture_weights(model)) == sum(isinstance(layer, nn.BatchNorm2d) for layer in original.modules())
    for kind in nn.ReLU, nn.SiLU:
        assert sum(type(m) is kind for m in model.modules()) == sum(type(m) is kind for m in original.modules())
    assert model(torch.randn(2, 3, 32, 32)).isfinite().all()


@pytest.mark.parametrize("imports", ["timm, fastdenoise.norm", "fastdenoise.norm, timm"])
def test_timm_may_be_imported_first_or_last(imports):
    run_python("-c", f"import {imports}; timm.layers.ConvNormAct(3, 4, norm_layer=fastdenoise.SwitchNorm2d)")
