"""Ways to run one backend's kernels where the public switch does not reach."""

import contextlib
import functools
import shutil
from pathlib import Path
from unittest import mock

import pytest

from fastdenoise import _native, backends
from fastdenoise.noise import native
from tests.ptx_simulator import activation
from tests.support.backends import USES_SIMULATOR, Backend, activated

CUDA_ON_SIMULATOR = pytest.param(Backend("cuda"), id="cuda-simulator")


def on_cpu_kernels():
    """Inside a test of any backend, runs the SIMD kernels."""
    return activated(Backend("cpu"))


@functools.cache
def load_simulated_cuda_kernels():
    from tests.ptx_simulator.cuda_module import load_cuda_module

    source_directory = Path(__file__).parents[2] / "csrc"
    directory = source_directory / "noise" / "cuda"
    sources = [*directory.glob("*.cu"), directory / "bindings.cpp", source_directory / "common" / "module.cpp"]
    kernels = load_cuda_module("kernels", sources, source_directory)
    assert kernels.get_unavailability_reason() == ""
    return kernels


@contextlib.contextmanager
def simulate_cuda_kernels(max_reach=native.MAX_KERNEL_OFFSET):
    """Makes the "cuda" backend run CPU tensors on the simulator, in pieces with offsets of at most `max_reach`."""
    if not USES_SIMULATOR:
        pytest.skip(f"the simulator is off: {activation.get_unavailability_reason()}")
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    kernels = load_simulated_cuda_kernels()
    try:
        with (
            mock.patch.object(_native, "load_cuda_kernels", return_value=kernels),
            mock.patch.object(backends, "get_unavailability_reason", return_value=None),
            mock.patch.object(native, "MAX_KERNEL_OFFSET", max_reach),
            activated(Backend("cuda")),
        ):
            yield
    finally:
        backends.resolve_backend.cache_clear()


def activate_noise_backend(backend):
    return simulate_cuda_kernels() if backend == Backend("cuda") else activated(backend)
