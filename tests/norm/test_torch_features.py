"""The layer under torch.compile, export, tracing, torch.func, checkpointing and pickling."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdenoise.functional as FD
from fastdenoise import SwitchNorm1d, SwitchNorm2d, SwitchNorm3d, use_backend
from tests.norm.oracle import assert_agree, check_layer, expected_step, random_input, random_layer, step
from tests.support.backends import DEVICES
from tests.support.compiling import create_recording_backend

SHAPE = (3, 5, 7, 7)
devices = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@devices
@pytest.mark.parametrize(("training", "backend"), [(True, "inductor"), (True, None), (False, None)])
def test_one_compiled_graph_holds_the_fused_op_and_serves_every_size(device, training, backend):
    layer = random_layer(SHAPE, device, activation="relu").train(training)
    graphs, recording_backend = create_recording_backend()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend or recording_backend)
    check_layer(layer, random_input((3, 5, 7, 8), device), forward=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_layer(layer, random_input((4, 5, 6, 9), device), forward=compiled)
    assert backend or "fastdenoise.switch_norm" in graphs[0]


@devices
def test_a_compiled_model_matches_eager_whatever_layout_the_compiler_picks(device):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), random_layer((1, 8, 1, 1)), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3), SwitchNorm2d(8)
    ).to(device, torch.float64)
    twin, x = copy.deepcopy(model), torch.randn(2, 3, 12, 12, device=device, dtype=torch.float64)
    compiled = torch.compile(model, fullgraph=True, options={"force_layout_optimization": True})
    with use_backend("cpu" if device == "cpu" else "triton"):  # or inputs this small would be traced
        for forward in compiled, twin:
            forward(x).sin().sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@devices
@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(device, channels_last):
    layer = random_layer(SHAPE, device).requires_grad_(False)
    x = random_input(SHAPE, device, channels_last=channels_last)
    settings = "instance_layer_batch", True, "relu", 0.01, 1, 1, 1e-5, 0.9, None, "cpu" if device == "cpu" else "triton"
    arguments = x, *layer.parameters(), -x, *layer.buffers(), *settings
    torch.library.opcheck(torch.ops.fastdenoise.switch_norm_updating.default, arguments)
    in_eval = x, *layer.parameters(), None, *layer.buffers(), settings[0], False, *settings[2:]
    torch.library.opcheck(torch.ops.fastdenoise.switch_norm.default, in_eval)
    y, statistics = torch.ops.fastdenoise.switch_norm_updating(*arguments)
    arguments = x, *layer.parameters(), statistics, y, y, *settings
    torch.library.opcheck(torch.ops.fastdenoise.switch_norm_backward.default, arguments)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = random_layer(SHAPE, activation="silu")

    def forward(self, x):
        return x + self.norm(x)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_an_exported_residual_block_has_only_torch_ops_and_the_right_gradients(strict, training):
    block = Residual().train(training)
    block(random_input(SHAPE))  # an eager call first must not leave a shortcut for export to take
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(copy.deepcopy(block), (random_input(SHAPE),), dynamic_shapes=(sizes,), strict=strict)
    assert not [node for node in program.graph.nodes if "fastdenoise" in str(node.target)]
    exported, x = program.module(), random_input((2, 5, 9, 4))
    expected = step(block.norm, x, x, block)
    torch.testing.assert_close(step(exported.norm, x, x, exported), expected, rtol=1e-4, atol=1e-4)


def test_a_traced_layer_still_switches_between_training_and_eval():
    block, x = Residual(), random_input(SHAPE)
    traced = torch.fx.symbolic_trace(copy.deepcopy(block))
    for training in True, False:
        assert torch.equal(traced.train(training)(x), block.train(training)(x))


def test_the_function_traces_to_one_node():
    layer, x = random_layer(SHAPE), random_input(SHAPE)
    traced = torch.fx.symbolic_trace(copy.deepcopy(layer))
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [FD.switch_norm]
    assert torch.equal(traced(x), layer(x))


def test_torch_func_and_forward_mode():
    layer = random_layer(SHAPE, dtype=torch.float64).eval()
    x, grad, tangent = (random_input(SHAPE, dtype=torch.float64) for _ in range(3))
    expected = expected_step(layer, x, grad)
    torch.testing.assert_close(torch.func.grad(lambda x: (layer(x) * grad).sum())(x), expected["x"])
    torch.testing.assert_close(torch.vmap(layer)(x[:, None])[:, 0], expected["y"])
    with torch.autograd.forward_ad.dual_level():
        y = layer(torch.autograd.forward_ad.make_dual(x, tangent))
        pushed = torch.autograd.forward_ad.unpack_dual(y).tangent
    torch.testing.assert_close((pushed * grad).sum(), (expected["x"] * tangent).sum())


def test_batched_gradients():
    layer, x = random_layer((2, 2, 2, 2)), random_input((2, 2, 2, 2))
    jacobians = [torch.autograd.functional.jacobian(layer, x, vectorize=vectorize) for vectorize in (True, False)]
    torch.testing.assert_close(*jacobians)


@devices
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_gives_the_same_gradients_and_updates_the_buffers_twice(device, reentrant):
    layer, x = random_layer(SHAPE, device), random_input(SHAPE, device).requires_grad_()
    twin = copy.deepcopy(layer)
    checkpoint(lambda x: layer(x).sin(), x, use_reentrant=reentrant).backward(x.detach())
    step(twin, x, x)
    found = {"x": x.grad, **{name: p.grad for name, p in layer.named_parameters()}, **dict(layer.named_buffers())}
    expected = step(twin, x, x, lambda x: twin(x).sin())
    torch.testing.assert_close(found, {name: expected[name] for name in found})


def test_inference_mode(backend):
    layer, x = random_layer(SHAPE, backend.device).eval(), random_input(SHAPE, backend.device)
    expected = expected_step(layer, x, x)
    with torch.inference_mode():
        outputs = [layer(x.clone()) for _ in range(2)]
    assert_agree({"y": outputs[1]}, {"y": expected["y"]})
    check_layer(layer, x)


def test_pickling_and_deepcopy():
    layer, x = random_layer(SHAPE, activation="relu", eps=0.1).eval(), random_input(SHAPE)
    expected, file = layer(x), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(x), expected)
    assert torch.equal(copy.deepcopy(layer)(x), expected)


@pytest.mark.parametrize(
    ("kind", "momentum", "affine", "buffers", "logits"),
    [
        (SwitchNorm1d, 0.997, (1, 4), (1, 4), 2),
        (SwitchNorm2d, 0.9, (1, 4, 1, 1), (1, 4, 1), 3),
        (SwitchNorm3d, 0.997, (1, 4, 1, 1, 1), (1, 4, 1), 3),
    ],
)
def test_a_new_layer_starts_as_the_authors_does(kind, momentum, affine, buffers, logits):
    expected = {
        "weight": torch.ones(affine),
        "bias": torch.zeros(affine),
        "mean_weight": torch.ones(logits),
        "var_weight": torch.ones(logits),
        "running_mean": torch.zeros(buffers),
        "running_var": torch.zeros(buffers),
    }
    torch.testing.assert_close(dict(kind(4).state_dict()), expected)
    assert kind(4).momentum == momentum


def test_last_gamma_and_building_on_the_meta_device():
    layer = SwitchNorm2d(4, last_gamma=True, device="meta")
    assert layer(torch.empty(2, 4, 3, 3, device="meta")).shape == (2, 4, 3, 3)
    layer.to_empty(device="cpu").reset_parameters()
    assert not layer(torch.randn(2, 4, 3, 3)).any()


@pytest.mark.parametrize("training", [True, False])
def test_only_training_increments_the_versions_of_the_buffers(backend, training):
    layer, x = random_layer(SHAPE, backend.device).train(training), random_input(SHAPE, backend.device)
    for _ in range(2):
        versions = [buffer._version for buffer in layer.buffers()]
        layer(x)
        assert [buffer._version > version for buffer, version in zip(layer.buffers(), versions, strict=True)] == [
            training
        ] * 2


def test_checkpointing_inside_a_compiled_function_updates_the_buffers_once():
    layer, x = random_layer((2, 4, 3, 3)), random_input((2, 4, 3, 3)).requires_grad_()
    expected = copy.deepcopy(layer)
    expected(x)
    run = torch.compile(lambda x: checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False), backend="aot_eager")
    with use_backend("cpu"):
        run(x).sum().backward()
    torch.testing.assert_close(layer.state_dict(), expected.state_dict())
