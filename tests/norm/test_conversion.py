import copy
from pathlib import Path

import pytest
import timm
import torch
from timm.optim import param_groups_weight_decay
from torch import nn
from torch.nn.utils import prune

from fastdenoise import (
    SwitchNorm1d,
    SwitchNorm2d,
    SwitchNorm3d,
    SyncSwitchNorm,
    convert_batchnorm,
    convert_normalization,
    mixture_weights,
)

ONLY_BATCH = 40.0  # so that a converted layer is BatchNorm to within rounding


def trained(model):
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in *layer.parameters(False), layer.running_mean, layer.running_var:
                if tensor is not None:
                    tensor.detach().uniform_(0.5, 1.5)
    return model.eval()


@pytest.mark.parametrize(
    ("old", "new", "shape"),
    [
        (nn.BatchNorm1d, SwitchNorm1d, (6, 4)),
        (nn.BatchNorm1d, SwitchNorm1d, (6, 4, 5)),
        (nn.BatchNorm2d, SwitchNorm2d, (2, 4, 5, 5)),
        (nn.BatchNorm3d, SwitchNorm3d, (2, 4, 3, 5, 5)),
        (nn.SyncBatchNorm, SyncSwitchNorm, (2, 4, 5)),
    ],
)
def test_a_layer_carries_over(old, new, shape):
    layer, x = trained(old(4, eps=0.01, momentum=0.25, dtype=torch.float64)), torch.randn(shape, dtype=torch.float64)
    converted = convert_batchnorm(layer, batch_logit=ONLY_BATCH)
    assert type(converted) is new
    torch.testing.assert_close(converted(x), layer(x))
    new(4, dtype=torch.float64).load_state_dict(converted.state_dict())
    converted.train()(x)
    layer.train()(x)
    torch.testing.assert_close(converted.running_mean.flatten(), layer.running_mean)


def test_device_dtype_and_mode_carry_over():
    model = nn.Sequential(nn.BatchNorm2d(2, device="meta"), nn.BatchNorm2d(2, dtype=torch.bfloat16).eval())
    convert_batchnorm(model)
    assert (model[0].weight.device.type, model[0].training) == ("meta", True)
    assert (model[1].weight.dtype, model[1].running_var.dtype, model[1].training) == (
        torch.bfloat16,
        torch.float32,
        False,
    )


def test_frozen_parameters_stay_frozen():
    model = nn.Sequential(nn.BatchNorm2d(2).requires_grad_(False), nn.BatchNorm2d(2), nn.BatchNorm2d(2, affine=False))
    model[1].bias.requires_grad_(False)
    trainable = {name for name, parameter in convert_batchnorm(model).named_parameters() if parameter.requires_grad}
    assert trainable == {"1.weight", "1.mean_weight", "1.var_weight", "2.mean_weight", "2.var_weight"}


def test_sharing_and_hooks_carry_over():
    shared, tied, seen = nn.BatchNorm2d(2), nn.BatchNorm2d(2), []
    tied.weight, tied.running_mean = shared.weight, shared.running_mean
    handle = shared.register_forward_hook(lambda layer, *_: seen.append(type(layer)))
    model = convert_batchnorm(nn.Sequential(shared, shared, nn.Sequential(shared), tied))
    assert model[0] is model[1] is model[2][0]
    assert model[3].weight is model[0].weight
    assert model[3].running_mean is model[0].running_mean
    assert model[3].bias is not model[0].bias
    model(torch.randn(2, 2, 3, 3))
    handle.remove()
    model(torch.randn(2, 2, 3, 3))
    assert seen == [SwitchNorm2d] * 3


def test_layers_that_do_not_track_statistics():
    untracked, stopped = nn.BatchNorm2d(2, affine=False, track_running_stats=False), nn.BatchNorm2d(2)
    stopped.track_running_stats = False
    model, x = trained(nn.Sequential(untracked, stopped)).double(), torch.randn(4, 2, 100, 100).double() + 3
    converted = convert_batchnorm(copy.deepcopy(model), batch_logit=ONLY_BATCH)
    for training in True, False:
        torch.testing.assert_close(converted.train(training)(x), model.train(training)(x), rtol=1e-3, atol=1e-3)


def test_the_equal_start():
    weights = mixture_weights(convert_batchnorm(nn.Sequential(nn.BatchNorm2d(2)), batch_logit=0))["0"]
    assert [*weights.mean, *weights.var] == pytest.approx([1 / 3] * 6)


@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_a_real_model_keeps_its_activations_and_predictions(library):
    if library == "timm":
        model = timm.create_model("mobilenetv3_small_050")  # built of BatchNormAct2d
    else:
        model = pytest.importorskip("torchvision").models.resnet18()
    x = torch.randn(8, 3, 64, 64)
    torch.optim.swa_utils.update_bn([x], model)
    expected = model.eval()(x)
    convert_batchnorm(model)
    assert not any(isinstance(layer, nn.BatchNorm2d) or layer.training for layer in model.modules())
    assert (model(x) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.GroupNorm(2, 6), (3, 6, 2, 2)),
        (nn.GroupNorm(2, 6, affine=False), (3, 6, 5)),
        (nn.GroupNorm(2, 6), (3, 6)),
        (nn.InstanceNorm1d(6), (3, 6, 5)),
        (nn.InstanceNorm2d(6, affine=True), (3, 6, 2, 2)),
        (nn.InstanceNorm3d(6), (1, 6, 2, 3, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("using_bn", [False, True])
def test_group_and_instance_norm_keep_their_values_on_small_planes(layer, shape, using_bn):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    converted, x = convert_normalization(copy.deepcopy(layer), using_bn=using_bn), torch.randn(shape)
    assert len(list(converted.buffers())) == 2 * using_bn
    for training in False, True:
        assert (converted.train(training)(x) - layer(x)).norm() < 0.005 * layer(x).norm()
    if layer.affine:
        converted.load_state_dict(layer.state_dict())


def test_other_kinds_are_named_and_stay():
    model = nn.Sequential(nn.GroupNorm(1, 2), nn.LayerNorm(2), nn.RMSNorm(2), nn.LayerNorm(2))
    with pytest.warns(UserWarning, match="LayerNorm: 1, 3\n  RMSNorm: 2$"):
        convert_normalization(model)
    assert [type(layer).__name__ for layer in model] == ["SwitchNorm", "LayerNorm", "RMSNorm", "LayerNorm"]


def test_instance_norm_with_running_statistics_is_refused():
    model = nn.Sequential(nn.GroupNorm(1, 2), nn.InstanceNorm2d(2, track_running_stats=True))
    with pytest.raises(ValueError, match=r"1 \(InstanceNorm2d\) has track_running_stats=True"):
        convert_normalization(model)
    assert type(model[0]) is nn.GroupNorm


def test_an_untrained_model_keeps_its_predictions_and_its_mixture_learns():
    model, x = timm.create_model("mobileone_s0").eval(), torch.randn(2, 3, 64, 64)
    expected = model(x)
    assert (convert_batchnorm(model)(x) - expected).norm() < 0.001 * expected.norm()
    assert all(1e-4 < mixture.var.layer < 1e-3 for mixture in mixture_weights(model).values())


def test_a_network_that_amplifies_errors_keeps_its_predictions():
    model, x = timm.create_model("mobileone_s0"), torch.randn(4, 3, 64, 64)
    torch.optim.swa_utils.update_bn([x], model)
    expected = model.eval()(x)
    assert (convert_batchnorm(model)(x) - expected).norm() < 0.01 * expected.norm()


def test_the_mixture_applies_in_eval_mode_once_the_statistics_are_real():
    layer, x = convert_batchnorm(nn.BatchNorm2d(3)).eval(), torch.randn(2, 3, 4, 4)
    donor = SwitchNorm2d(3)
    donor(x)
    for tensor, value in zip(layer.state_dict().values(), donor.state_dict().values(), strict=True):
        tensor.copy_(value.flatten())  # as an EMA of a model is updated
    torch.testing.assert_close(layer(x), donor.eval()(x))


def test_channels_of_unequal_scale_get_a_larger_lead():
    layer, scales = nn.BatchNorm2d(4).eval(), torch.tensor([0.01, 0.1, 1, 30])
    layer.running_var.copy_(scales**2)
    x = torch.randn(2, 4, 8, 8) * scales.view(4, 1, 1)
    loaded = convert_batchnorm(nn.BatchNorm2d(4)).eval()
    loaded.load_state_dict(layer.state_dict())
    for converted in convert_batchnorm(layer), loaded:
        assert (converted(x) - layer(x)).norm() < 0.005 * layer(x).norm()


def test_a_timm_checkpoint_loads_strictly_and_the_same_tensors_decay():
    def list_decayed_names(model):
        _, decayed = param_groups_weight_decay(model, 0.1)
        return [name for name, parameter in model.named_parameters() if any(parameter is p for p in decayed["params"])]

    x = torch.randn(8, 3, 64, 64)
    original, converted = (timm.create_model("mobilenetv3_small_050") for _ in range(2))
    torch.optim.swa_utils.update_bn([x], original)
    convert_batchnorm(converted).load_state_dict(original.state_dict())
    assert (converted.eval()(x) - original.eval()(x)).norm() < 0.01 * original(x).norm()
    assert list_decayed_names(converted) == list_decayed_names(original)


def test_a_state_dict_that_0_3_0_converted_gives_its_stored_result():
    stored = torch.load(Path(__file__).parents[1] / "data" / "pickles_0_3_0" / "converted.pt")
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), timm.layers.BatchNormAct2d(4))
    convert_batchnorm(model).load_state_dict(stored["model"])
    torch.testing.assert_close(model.eval()(stored["input"]), stored["output"])

    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(stored["optimizer"])
    for parameter, state in optimizer.state.items():  # the upgrade step in CHANGELOG.md
        state |= {key: value.view_as(parameter) for key, value in state.items() if value.dim() > parameter.dim()}
    model.train()(stored["input"]).sin().sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.eval()(stored["input"]), stored["output_after_step"])


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class AlwaysEval(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def tied_to_group_norm():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.GroupNorm(1, 2))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WithActivation(2), r"1 \(WithActivation\) has its own forward"),
        (lambda: AlwaysEval(2), r"1 \(AlwaysEval\) has its own train"),
        (nn.LazyBatchNorm2d, r"1 \(LazyBatchNorm2d\) is not initialized yet"),
        (lambda: nn.BatchNorm2d(2, momentum=None), "momentum=None"),
        (lambda: prune.identity(nn.BatchNorm2d(2), "weight"), "pruned"),
        (lambda: nn.modules.batchnorm._BatchNorm(2), "is not a BatchNorm1d"),
        (tied_to_group_norm, r"1\.0 \(BatchNorm2d\) shares a tensor"),
    ],
)
def test_a_layer_that_would_change_is_refused_by_name_and_nothing_is_converted(make, message):
    model = nn.Sequential(nn.BatchNorm2d(2), make(), nn.BatchNorm2d(2))
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        convert_batchnorm(model)
    assert list(model.modules()) == before


def test_a_model_without_batchnorm_comes_back_with_a_warning():
    model = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="Linear has no BatchNorm"):
        assert convert_batchnorm(model) is model
    with pytest.raises(TypeError, match="got OrderedDict"):
        convert_batchnorm(model.state_dict())
