"""After its first call, a plan replays its Triton kernels: in one native call on NVIDIA GPUs, or one by one."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fastdenoise.functional as FD
from fastdenoise import _native, backends
from fastdenoise._runtime import plan, triton_launch
from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import ScalarSpec, create_spec
from tests.support.backends import TRITON_GPU, TRITON_ON_CPU, activated
from tests.support.processes import run_python

triton = pytest.importorskip("triton")
SHAPE = 2, 4, 72, 80  # enough pixels for the selection that takes three launches


def normalize(x):
    weight, logits = torch.linspace(1, 2, 4, device=x.device), torch.linspace(0, 1, 3, device=x.device)
    return FD.switch_norm(x, weight, weight / 2, logits, logits / 2, activation="relu")


OPS = {
    "switch_norm": normalize,
    "patch_ohem_loss": lambda x: FD.patch_ohem_loss(
        x, x.detach().flip(0), 8, stride=4, nms_iou=0.3, score_offset=x.new_zeros(())
    ),
    "ohem_cross_entropy": lambda x: FD.ohem_cross_entropy(x, x.argmin(1)),
    "gaussian_noise": lambda x: FD.gaussian_noise(x, x.detach().flip(0), seed=2**63 + 5),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@pytest.fixture(params=[TRITON_ON_CPU, TRITON_GPU])
def device(request, poisoned_allocations):
    if request.param.interpreted:
        pytest.skip("the interpreter compiles nothing")
    with activated(request.param):
        yield request.param.device


def run_step(op, x):
    y = op(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, x, y.detach())


@contextlib.contextmanager
def forbid_triton_launcher():
    with mock.patch.object(triton.compiler.CompiledKernel, "launch_metadata", side_effect=AssertionError("Triton ran")):
        yield


@each_op
def test_each_direction_is_one_native_call_with_the_bits_of_the_first(device, op):
    x = torch.rand(SHAPE, device=device)
    with mock.patch.object(plan, "TritonSequence", wraps=triton_launch.TritonSequence) as create_sequence:
        expected = run_step(op, x)
    assert create_sequence.call_count == 2
    with forbid_triton_launcher():
        assert_close(run_step(op, x.clone()), expected, rtol=0, atol=0)


@each_op
def test_the_portable_replay_gives_the_same_bits(device, op):
    x = torch.rand(SHAPE, device=device)
    with mock.patch.object(_native, "load_launcher", side_effect=ImportError):
        expected = run_step(op, x)
    assert_close(run_step(op, x.clone()), expected, rtol=0, atol=0)
    with forbid_triton_launcher(), pytest.raises(AssertionError, match="Triton ran"):
        op(x.requires_grad_())


@each_op
def test_a_misaligned_input_gets_kernels_of_its_own(device, op):
    x = torch.rand(SHAPE, device=device)
    shifted = x.new_empty(x.numel() + 1)[1:].view(SHAPE).copy_(x)
    expected = run_step(op, x), run_step(op, shifted)
    assert_close(*expected, rtol=1e-4, atol=1e-4)
    with forbid_triton_launcher():
        assert_close((run_step(op, x), run_step(op, shifted)), expected, rtol=0, atol=0)


def test_a_replay_runs_on_a_thread_without_a_context(device):
    def run_in_thread():
        with backends.use_backend("triton"):
            return FD.gaussian_noise(x, 0.25, seed=2)

    x = torch.rand(SHAPE, device=device)
    FD.gaussian_noise(x, 0.5, seed=1)
    with ThreadPoolExecutor(1) as pool, forbid_triton_launcher():
        result = pool.submit(run_in_thread).result()
    with backends.use_backend("cpu"):
        assert_close(result.cpu(), FD.gaussian_noise(x.cpu(), 0.25, seed=2), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("formats", [{"i32": "q"}, {"i32": "?"}])
def test_parameters_that_the_driver_does_not_confirm_use_the_portable_replay(device, formats):
    x = torch.rand(SHAPE, device=device)
    with mock.patch.dict(triton_launch._FORMATS, formats):
        expected = normalize(x)
    assert torch.equal(normalize(x), expected)
    with forbid_triton_launcher(), pytest.raises(AssertionError, match="Triton ran"):
        normalize(x)


def test_a_scalar_that_triton_would_specialize_is_rejected(device):
    kernel = triton.jit(store_count_kernel)
    builder = PlanBuilder(torch.device(device), "triton", 2, 0)
    with pytest.raises(TypeError, match="count changes between calls"):
        builder.add_triton_kernel(kernel, 1, pointer=create_spec(0, torch.empty(1)), count=ScalarSpec(1))


def store_count_kernel(pointer, count):
    triton.language.store(pointer, count)


def test_without_a_c_compiler_a_gpu_op_warns_once_and_uses_the_reference(tmp_path):
    code = """
import sys, warnings, torch, triton
from unittest import mock
from fastdenoise.backends import resolve_backend
triton.knobs.cache.dir = sys.argv[1]  # holds no compiled driver module
with mock.patch("torch.cuda.is_available", return_value=True), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print({resolve_backend("switch_norm", "cuda", None) for _ in range(2)})
print([str(warning.message) for warning in caught if "switch_norm" in str(warning.message)])
"""
    backend, messages = run_python("-c", code, tmp_path, CC=str(tmp_path / "absent")).stdout.splitlines()
    assert backend == "{'reference'}"
    assert messages.count("needs a C compiler") == 1
