"""What torch.compile makes of an op: the formula for a small input, and otherwise a call behind few guards."""

import pytest
import torch
from torch.testing import assert_close

import fastdenoise.functional as FD
from fastdenoise import PatchOHEMLoss, SwitchNorm2d, use_backend
from tests.support.compiling import create_recording_backend

SMALL, LARGE = (2, 4, 6, 6), (2, 4, 160, 160)
LAYER = SwitchNorm2d(4, using_bn=False, activation="silu")
TRACED_OPS = {
    "switch_norm": LAYER,
    "patch_loss": lambda x: FD.patch_loss(x, x.detach().flip(0), 4, loss="l2"),
    "gaussian_noise": lambda x: FD.gaussian_noise(x, 0.0, clip=(0.2, 0.9)),  # no noise, so that all backends agree
}
each_op = pytest.mark.parametrize("op", TRACED_OPS.values(), ids=TRACED_OPS)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def check_against_eager(compiled, op, shape):
    x = torch.rand(shape, requires_grad=True)
    results = [(y := run(x), *torch.autograd.grad(y.square().sum(), x)) for run in (compiled, op)]
    assert_close(*results, rtol=1e-4, atol=1e-4)


@each_op
@pytest.mark.parametrize(
    ("shape", "requested", "holds_op"), [(SMALL, None, False), (SMALL, "cpu", True), (LARGE, None, True)]
)
def test_only_a_small_input_on_the_default_backend_is_traced(op, shape, requested, holds_op):
    graphs, backend = create_recording_backend()
    compiled = torch.compile(op, backend=backend, fullgraph=True)
    with use_backend(requested) if requested else torch.enable_grad():
        check_against_eager(compiled, op, shape)
    assert ("fastdenoise" in graphs[0]) == holds_op


@each_op
def test_sizes_on_both_sides_of_the_limit_compile_twice(op):
    graphs, backend = create_recording_backend()
    compiled = torch.compile(op, backend=backend, fullgraph=True)
    for side in 6, 7, 150, 9, 201, 12:
        check_against_eager(compiled, op, (2, 4, side, side + 1))
    assert len(graphs) == 2


def test_seeded_noise_keeps_its_stream():
    x = torch.rand(SMALL)
    compiled = torch.compile(lambda x: FD.gaussian_noise(x, 0.5, seed=3), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), FD.gaussian_noise(x, 0.5, seed=3))


@pytest.mark.parametrize(("module", "operand_count"), [(SwitchNorm2d(4), 1), (PatchOHEMLoss(4), 2)])
def test_validation_adds_no_guards(module, operand_count):
    explanation = torch._dynamo.explain(module)(*torch.rand(operand_count, *LARGE))
    assert explanation.graph_count == 1
    assert not [guard.name for guard in explanation.out_guards if "check" in guard.name]
    assert len(explanation.out_guards) < 100  # most are dynamo's own, on the module's attributes


def test_a_bad_argument_is_named():
    with pytest.raises(Exception, match="ratio must be in"):
        torch.compile(lambda x: FD.patch_ohem_loss(x, x, ratio=2.0), backend="aot_eager")(torch.rand(SMALL))


@pytest.mark.parametrize("requested", ["cpu", "reference"])
def test_eval_mode_does_not_write_the_buffers(requested):
    with torch.inference_mode():
        layer = SwitchNorm2d(4).eval()
    x = torch.rand(SMALL)
    with torch.no_grad(), use_backend(requested):
        assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
