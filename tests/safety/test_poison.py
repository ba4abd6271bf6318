"""The tests' NaN filling reaches every output, on every path that allocates one."""

import contextlib
import dataclasses
import inspect
from unittest import mock

import pytest
import torch

from fastdenoise import _native, _torch_internals, backends
from fastdenoise._checks import FLOAT_DTYPES
from fastdenoise._runtime.cache import plan_cache
from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise.conv import memory
from tests.safety.calls import CALLS

SHAPE = 2, 12, 14, 22


@contextlib.contextmanager
def idle_kernels(name):
    """Replaces the kernels of the op's family with a stub that writes nothing and reports success."""
    module, stub = _native.load_cpu_kernels(backends.FAMILY_OF_OP.get(name, "conv")), mock.Mock(return_value=True)
    binders = {kernel: lambda **_: stub for kernel, _ in inspect.getmembers(module, inspect.isbuiltin)}
    plan_cache.clear()
    try:
        with mock.patch.multiple(module, **binders):
            yield stub
    finally:
        plan_cache.clear()


@pytest.mark.parametrize("name", CALLS)
def test_what_no_kernel_writes_is_nan(instruction_set, name):
    with idle_kernels(name) as stub:
        for _ in range(2):  # a repeated call uses a cached plan
            results = CALLS[name](0, SHAPE)
            poisoned = [result.isnan() if result.is_floating_point() else result != 0 for result in results]
            assert [bool(mask.all()) for mask in poisoned] == [True] * len(results)
            for result in results:
                result.zero_()  # or the next call could inherit its NaN
    assert stub.called, "the call ran another instruction set's kernels"


@pytest.mark.parametrize("name", ["conv3x3", "conv3x3_glu", "downsample", "upsample"])
def test_recycled_memory_is_nan_too(name, monkeypatch):
    monkeypatch.setattr(memory, "MIN_POOLED_BYTES", 1)
    CALLS[name](0, SHAPE)
    with idle_kernels(name):
        assert all(result.isnan().all() for result in CALLS[name](0, SHAPE))


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.int64, torch.bool], ids=str)
def test_the_fast_allocator_in_every_dtype(dtype):
    allocate = _torch_internals.create_allocator((3, 5), (1, 3), dtype, torch.device("cpu"))
    allocate().zero_()
    assert (allocate().isnan() if dtype.is_floating_point else allocate() != 0).all()


def test_a_write_past_a_temporary_is_reported():
    builder = PlanBuilder(torch.device("cpu"), "cpu", 0, 0)
    spec = builder.add_temporary((3,), torch.float32)
    builder.add_torch_step(torch.Tensor.zero_, dataclasses.replace(spec, shape=(4,)))
    with pytest.raises(AssertionError, match="wrote to workspace"):
        builder.build([])()
