import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastdenoise import SwitchNorm2d, _native, backend_for, backends, use_backend
from fastdenoise.conv import conv3x3, downsample
from fastdenoise.functional import gaussian_noise, patch_ohem_loss
from tests.support.processes import run_python


def test_a_request_is_scoped_and_belongs_to_one_thread():
    x = torch.ones(1)
    with use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert backend_for(x) == "reference"
        assert pool.submit(backend_for, x).result() == "cpu"
    assert backend_for(x) == "cpu"


def test_other_devices_get_the_reference():
    assert backend_for(torch.ones(1, device="meta")) == "reference"


def test_a_backend_that_cannot_run_raises():
    with use_backend("cuda"), pytest.raises(RuntimeError, match="'cuda' backend cannot run switch_norm"):
        backend_for(torch.ones(1))


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="'fast'"), use_backend("fast"):
        pass
    with pytest.raises(ValueError, match="'conv'"):
        backend_for(torch.ones(1), "conv")
    monkeypatch.setenv("FASTDENOISE_ISA", "mmx")
    with pytest.raises(ValueError, match="'mmx'"):
        _native.get_instruction_set()


def test_a_failed_build_warns_once_with_the_cause(monkeypatch):
    def broken(family):
        raise ImportError("libstdc++.so.6 is missing")

    monkeypatch.setattr(_native, "load_cpu_kernels", broken)
    backends.resolve_backend.cache_clear()
    with pytest.warns(UserWarning, match="so.6 is missing") as caught:
        chosen = [backend_for(torch.ones(1)) for _ in range(2)]
    backends.resolve_backend.cache_clear()
    assert chosen == ["reference"] * 2
    assert len(caught) == 1


def test_kernels_that_were_not_built_say_how_to_get_them():
    assert "not built: install again with a C++ compiler" in backends.get_unavailability_reason("cpu", "absent", "cpu")


RUN_RANGE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
THREAD_POOL = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, RUN_RANGE, ctypes.c_void_p)


@pytest.mark.parametrize(
    ("family", "op"),
    [
        ("norm", lambda x: SwitchNorm2d(32)(x)),
        ("ohem", lambda x: patch_ohem_loss(x, x.detach().flip(0), 8)),
        ("noise", lambda x: gaussian_noise(x, 0.1, seed=0)),
        ("conv", lambda x: conv3x3(x, x[0, :, :24, :12].reshape(32, 32, 3, 3))),
        ("conv", lambda x: downsample(x, x[0, :, :16, :8].reshape(32, 32, 2, 2))),
    ],
)
def test_kernels_use_the_pool_that_they_are_given_and_need_no_ranks_to_run_at_once(family, op, monkeypatch):
    def values_and_gradient():
        y = op(x)
        return y, *torch.autograd.grad(y.square().sum(), x)

    @THREAD_POOL
    def last_rank_first(begin, end, grain, run, context):
        team_sizes.add(end - begin)
        for rank in reversed(range(begin, end)):
            run(rank, rank + 1, context)
        return 0

    x, team_sizes = torch.rand(4, 32, 96, 96, requires_grad=True), set()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    expected = values_and_gradient()
    _native.load_cpu_kernels(family).use_thread_pool(ctypes.cast(last_rank_first, ctypes.c_void_p).value)
    try:
        found = values_and_gradient()
    finally:
        _native.load_cpu_kernels(family).use_thread_pool(_native._find_torch_parallel_for())
    assert team_sizes == {3}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_environment_names_a_backend():
    code = "import torch, fastdenoise; print(fastdenoise.backend_for(torch.ones(1)))"
    assert run_python("-c", code, FASTDENOISE_BACKEND="reference").stdout == "reference\n"


@pytest.mark.private_torch_api
def test_a_cpu_op_loads_nothing_that_it_does_not_need():
    code = """
import sys, fastdenoise
assert "torch" not in sys.modules
import torch
fastdenoise.SwitchNorm2d(2)(torch.randn(2, 2, 4, 4)).sum().backward()
print([name for name in ("triton", "typer", "rich", "torch._dynamo") if name in sys.modules])
"""
    result = run_python("-c", code)
    assert result.stdout == "[]\n", result.stderr
