import copy
import pickle
import warnings
from unittest import mock

import pytest
import timm
import torch
import torchvision
from torch import nn

from fastdenoise import SwitchNorm2d, convert_normalization, fuse_activations
from fastdenoise._torch_internals import USES_PRIVATE_NAMES
from fastdenoise.norm import modules


def create_block():
    block = torchvision.models.resnet.BasicBlock(4, 4, downsample=nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)))
    return convert_normalization(block, batch_logit=0)


def create_pair(create=create_block):
    """A model and its fused copy."""
    model = create()
    return model, fuse_activations(copy.deepcopy(model))


def record_folds(model, x):
    """For each call of the op: whether it has a residual, and its activation."""
    with mock.patch.object(modules, "call_switch_norm", wraps=modules.call_switch_norm) as call:
        model(x)
    operands_and_options = [call.args for call in call.call_args_list]
    return [(residual is not None, options[3]) for (*_, residual, _, _), options in operands_and_options]


def assert_same_step(model, fused, x):
    results = []
    for candidate in model, fused:
        torch.manual_seed(1)
        y = candidate(x.clone())
        parameters = [parameter for parameter in candidate.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(y.sin().sum(), parameters, materialize_grads=True)
        results.append((y, gradients, list(candidate.state_dict().values())))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5 if x.dtype is torch.float32 else 1e-8)


# The numbers of folded adds and activations, counted from each architecture.
ARCHITECTURES = {
    "torchvision resnet18": (8, 17),
    "torchvision regnet_y_400mf": (16, 49),
    "torchvision mobilenet_v2": (10, 35),
    "torchvision mobilenet_v3_small": (6, 23),
    "torchvision efficientnet_b0": (9, 33),
    "timm resnet14t": (4, 15),
    "timm regnetx_002": (13, 40),
    "timm mobilenetv3_small_050": (7, 23),
    "timm efficientnet_b0": (9, 33),
}


@pytest.mark.filterwarnings("ignore:these layers stay unfused")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_real_models_keep_their_values_and_fold_everything(name):
    library, architecture = name.split()
    create = timm.create_model if library == "timm" else torchvision.models.get_model
    model, fused = create_pair(lambda: convert_normalization(create(architecture, num_classes=5), batch_logit=0))
    x = torch.randn(2, 3, 48, 48, dtype=torch.float64)
    assert list(fused.state_dict()) == list(model.state_dict())
    for training in True, False:
        assert_same_step(model.double().train(training), fused.double().train(training), x)
    if USES_PRIVATE_NAMES:
        adds, activations = zip(*record_folds(fused, x), strict=True)
        assert (sum(adds), len(list(filter(None, activations)))) == ARCHITECTURES[name]


@pytest.mark.private_torch_api
def test_nested_sequentials_fold_each_activation():
    def create_model():
        activations = nn.LeakyReLU(0.3), nn.ReLU6(), nn.GELU(), nn.Hardswish(), nn.SiLU(inplace=True)
        stages = [(nn.Sequential(nn.Conv2d(4, 4, 1), SwitchNorm2d(4)), nn.Identity(), layer) for layer in activations]
        return nn.Sequential(*sum(stages, ()), SwitchNorm2d(4, activation="relu"), nn.SiLU())

    (model, fused), x = create_pair(create_model), torch.randn(2, 4, 5, 5)
    assert_same_step(model, fused, x)
    expected = ["leaky_relu", "relu6", "gelu", "hardswish", "silu", "relu"]
    assert [activation for _, activation in record_folds(fused, x)] == expected
    torch.testing.assert_close(fused[:1](x), model[:1](x))


@pytest.mark.parametrize("name", ["bn1", "bn2", "relu", "downsample", "downsample.1"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_later_hook_sees_and_changes_the_same_values(name, kind):
    pair, seen = create_pair(), ([], [])
    for model, values in zip(pair, seen, strict=True):

        def record_and_double(_, inputs, output=None, values=values):
            values.append((inputs[0] if output is None else output).clone())
            return 2 * values[-1]

        getattr(model.get_submodule(name), f"register_{kind}")(record_and_double)
    assert_same_step(*pair, torch.randn(2, 4, 5, 5))
    assert seen[0]
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("relu", nn.Tanh()),
        ("downsample", None),
        ("bn2", nn.Identity()),
        ("downsample", nn.AdaptiveAvgPool2d(1)),
        ("downsample", nn.ReLU(inplace=True)),
    ],
    ids=str,
)
def test_a_child_may_be_replaced_later(name, value):
    pair, x = create_pair(), torch.randn(2, 4, 5, 5)
    for model in pair:
        setattr(model, name, value)
    with torch.no_grad():
        torch.testing.assert_close(*(model(x.clone()) for model in pair))


def test_an_attribute_that_decides_control_flow_may_change_later():
    pair = create_pair(lambda: convert_normalization(torchvision.models.mobilenetv2.InvertedResidual(4, 4, 1, 2)))
    for model in pair:
        model.use_res_connect = False
    assert_same_step(*pair, torch.randn(2, 4, 5, 5))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), fuse_activations]
)
def test_copies_stay_fused(duplicate):
    (model, fused), x = create_pair(), torch.randn(2, 4, 5, 5)
    twin = duplicate(fused)
    assert isinstance(twin, type(model))
    assert_same_step(model, twin, x)
    assert record_folds(twin, x) == record_folds(fused, x)


def test_compile_export_and_fx():
    (model, fused), x = create_pair(), torch.randn(2, 4, 5, 5)
    assert_same_step(model, torch.compile(fused, fullgraph=True, backend="aot_eager"), x)
    expected = model.eval()(x)
    torch.testing.assert_close(torch.export.export(fused.eval(), (x,)).module()(x), expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(fused)(x), expected)


def test_autocast_with_a_float32_shortcut():
    pair = create_pair(lambda: convert_normalization(torchvision.models.mobilenetv2.InvertedResidual(4, 4, 1, 2)))
    x = torch.randn(2, 4, 5, 5)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(*(model(x) for model in pair), atol=0.05, rtol=0.05)


class CustomBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.relu = SwitchNorm2d(4), nn.ReLU()

    def forward(self, x):
        y = self.norm(x)
        return self.relu(y) + y


@pytest.mark.private_torch_api
def test_unfused_layers_are_reported_by_name():
    layers = [SwitchNorm2d(4), nn.GELU("tanh"), SwitchNorm2d(4), nn.Dropout(), nn.ReLU(), SwitchNorm2d(4), nn.ReLU()]
    model = nn.Sequential(CustomBlock(), *layers)
    model[-1].register_forward_hook(lambda *_: None)
    fused = copy.deepcopy(model)
    with pytest.warns(
        UserWarning, match=r"(?s)CustomBlock cannot be analyzed: 0.norm\n.*tanh.*: 1\n.*: 3\n.*hook.*: 6$"
    ):
        fuse_activations(fused)
    assert_same_step(model, fused, torch.randn(2, 4, 5, 5))
    with warnings.catch_warnings(action="error"):
        create_pair()


def test_a_model_without_switchnorm_is_refused():
    with pytest.raises(ValueError, match="convert_normalization"):
        fuse_activations(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
