import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fastdenoise import use_backend
from fastdenoise.bench.measure import measure_saved_bytes
from fastdenoise.ohem import (
    OHEMCrossEntropyLoss,
    PatchOHEMLoss,
    ohem_cross_entropy,
    patch_loss,
    patch_ohem_loss,
)
from tests.ohem.steps import FUSED_OP, Step, batch, each_loss, loss_and_gradients
from tests.support.backends import DEVICES
from tests.support.compiling import create_recording_backend


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return create_recording_backend()


@each_loss
def test_one_compiled_graph_holds_the_fused_op_for_every_shape(name, graphs):
    recorded, compiler = graphs
    model = Step(name)
    compiled = torch.compile(model, backend=compiler, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 9, 14), (5, 3, 21, 11)]:
        inputs = batch(shape=shape)
        assert_close(loss_and_gradients(compiled, *inputs), loss_and_gradients(model, *inputs))
    assert len(recorded) == 1
    assert f"fastdenoise.{FUSED_OP[name]}" in recorded[0]


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_with_channels_last(device):
    def both(x, target, labels):
        loss, kept, _ = patch_ohem_loss(x, target, 4, return_selection=True)
        return loss + ohem_cross_entropy(x, labels), kept

    x, target = batch(device)
    inputs = x.contiguous(memory_format=torch.channels_last), target, target.argmax(1)
    results = [function(*inputs) for function in (torch.compile(both, fullgraph=True), both)]
    assert_close(*[(loss, kept, torch.autograd.grad(loss, inputs[0])) for loss, kept in results])


@pytest.mark.parametrize(("wrap", "max_graph_count"), [(float, 2), (torch.tensor, 1)])
def test_an_annealed_exponent_does_not_recompile(graphs, wrap, max_graph_count):
    recorded, compiler = graphs
    criterion, inputs = PatchOHEMLoss(4, loss="l0", loss_parameter=wrap(2.0)), batch()
    compiled = torch.compile(criterion, backend=compiler, fullgraph=True)
    for exponent in (2.0, 1.7, 1.3, 0.9, 0.4, 0.1):
        criterion.loss_parameter = wrap(exponent)
        assert_close(loss_and_gradients(compiled, *inputs), loss_and_gradients(criterion, *inputs))
    assert len(recorded) <= max_graph_count


@each_loss
def test_an_exported_model_has_the_same_gradients_and_none_of_our_ops(name):
    model, inputs = Step(name), batch()
    program = torch.export.export(model, inputs)
    assert not any("fastdenoise" in str(node.target) for node in program.graph.nodes)
    inputs = batch()
    assert_close(loss_and_gradients(program.module(), *inputs), loss_and_gradients(model, *inputs))


@pytest.mark.parametrize("criterion", [PatchOHEMLoss(4), OHEMCrossEntropyLoss()], ids=["patch", "pixel"])
def test_export_with_a_dynamic_batch(criterion):
    def inputs(images):
        x, target = batch(shape=(images, 3, 9, 14))
        return x, target if isinstance(criterion, PatchOHEMLoss) else target.argmax(1)

    exported = torch.export.export(criterion, inputs(2), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2).module()
    larger = inputs(5)
    assert_close(exported(*larger), criterion(*larger))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(layout):
    ops = torch.ops.fastdenoise
    x, y = (t.detach().contiguous(memory_format=layout) for t in batch())
    images, window = (x, y, y[:, :1] > 0.1, None), (1, 4, 4, 1, 2, 2)
    settings, rule = (*window, "huber", 0.5, "cpu"), (0.5, 1, 9.0)
    mining = *images, torch.rand(1), *settings, *rule, 0.3, True
    mean, kept, count, _, counts = ops.mine_patches(*mining)
    pixels = x, y.argmax(1), None
    pixel_settings = -100, 0.1, "cpu", *rule, True
    _, kept_pixels, pixel_count, _, *saved = ops.mine_pixels(*pixels, *pixel_settings)
    for op, arguments in [
        (ops.patch_losses, (*images, *settings)),
        (ops.mine_patches, mining),
        (ops.patch_gradients, (*images, counts, kept, count, mean, *settings, True, True)),
        (ops.extract_crops, (*images[:3], kept, *window, 0, 1, 2, 1, 1, 1, 30, "cpu")),
        (ops.mine_pixels, (*pixels, *pixel_settings)),
        (ops.pixel_gradients, (*pixels, kept_pixels, pixel_count, *saved, mean, *pixel_settings)),
        (ops.mine_losses, (x, y, y[:, :1] > 0.1, "cpu", *rule, True)),
        (ops.loss_gradients, (y > 0.5, count, mean, "cpu", layout is torch.channels_last)),
        (ops.select_regions, (torch.rand(9), torch.rand(9, 4), torch.arange(9) % 2, "cpu", 2, 0.5)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@each_loss
def test_first_and_second_derivatives_match_finite_differences(name):
    model = Step(name).double()
    x, target = (t.double() for t in batch(shape=(1, 3, 6, 7)))
    assert torch.autograd.gradcheck(lambda x: model(x, target), x, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: model(x, target), x, fast_mode=True)


@each_loss
def test_per_sample_gradients_with_torch_func(name):
    model, (x, target) = Step(name), batch()
    found = torch.func.vmap(torch.func.grad(model))(x[:, None], target[:, None])
    assert_close(found, torch.stack([loss_and_gradients(model, x[[n]], target[[n]])[1] for n in range(2)]))


@each_loss
def test_checkpointing_copies_and_other_modes_change_nothing(name):
    model, inputs = Step(name), batch()
    expected = loss_and_gradients(model, *inputs)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(loss_and_gradients(twin, *inputs), expected, rtol=0, atol=0)
    loss = checkpoint(model, *inputs, use_reentrant=False)
    assert_close(torch.autograd.grad(loss, [inputs[0], model.gain]), expected[1:], rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(model(*inputs), expected[0])
    assert model.to("meta")(*batch("meta")).shape == ()


def test_fx_records_each_function_as_one_call():
    def losses(x, y, labels):
        return patch_loss(x, y, 4), patch_ohem_loss(x, y, 4), ohem_cross_entropy(x, labels)

    traced, (x, y) = torch.fx.symbolic_trace(losses), batch()
    calls = [node.target for node in traced.graph.nodes if node.op == "call_function"]
    assert calls == [patch_loss, patch_ohem_loss, ohem_cross_entropy]
    assert_close(traced(x, y, y.argmax(1)), losses(x, y, y.argmax(1)))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_gives_a_float32_loss(device):
    x, target = batch(device)
    with torch.autocast(device, torch.bfloat16):
        prediction = x @ torch.eye(14, device=device)
        found = patch_ohem_loss(prediction, target, 4), ohem_cross_entropy(prediction, target.argmax(1))
    assert prediction.dtype == torch.bfloat16
    with use_backend("reference"):
        wide = prediction.float()
        assert_close(found, (patch_ohem_loss(wide, target, 4), ohem_cross_entropy(wide, target.argmax(1))))


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        for name in FUSED_OP:
            model, inputs = Step(name), batch()
            parallel = torch.nn.parallel.DistributedDataParallel(model)
            parallel(*inputs).backward()
            assert_close(model.gain.grad, loss_and_gradients(model, *inputs)[2])
    finally:
        dist.destroy_process_group()


def test_backward_keeps_only_the_inputs_and_a_few_values_per_candidate():
    x, target = batch(shape=(2, 19, 32, 32))
    labels = target.argmax(1)
    assert measure_saved_bytes(lambda: patch_ohem_loss(x, target, 8)) == 2 * x.nbytes + 5 * 32 + 4
    assert measure_saved_bytes(lambda: ohem_cross_entropy(x, labels)) == x.nbytes + 17 * labels.numel() + 4


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_only_the_gradient_is_as_large_as_an_image(layout):
    x, target = batch(shape=(2, 19, 32, 32))
    x, labels = x.detach().to(torch.bfloat16, memory_format=layout).requires_grad_(), target.argmax(1)
    for loss in (lambda: patch_ohem_loss(x, target, 8, stride=4), lambda: ohem_cross_entropy(x, labels)):
        with torch.profiler.profile():  # planning allocates a result, and frees it
            torch.autograd.grad(loss(), x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
            torch.autograd.grad(loss(), x)
        assert [e.self_cpu_memory_usage for e in run.events() if e.self_cpu_memory_usage > x.numel()] == [x.nbytes]


def test_modules_show_their_settings_and_hold_their_weights():
    assert "patch_size=8" in repr(PatchOHEMLoss(8))
    assert not PatchOHEMLoss().state_dict()
    assert list(OHEMCrossEntropyLoss(weight=torch.ones(3)).state_dict()) == ["weight"]
