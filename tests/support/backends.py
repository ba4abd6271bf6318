"""The backends that tests run on."""

import contextlib
import os
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from fastdenoise import _native, use_backend
from fastdenoise._runtime.cache import plan_cache
from tests.ptx_simulator import activation
from tests.support import interpreter

USES_SIMULATOR = activation.get_unavailability_reason() is None


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"
    instruction_set: str = ""

    @property
    def emulated(self):
        """GPU code that runs on the CPU, slowly: on the simulator or in Triton's interpreter."""
        return self.name in ("triton", "cuda") and self.device == "cpu"

    @property
    def interpreted(self):
        return self.emulated and not USES_SIMULATOR


REFERENCE = pytest.param(Backend("reference"), id="reference")
CPU = [pytest.param(Backend("cpu", instruction_set=isa), id=isa) for isa in ("baseline", "avx2", "avx512")]
TRITON_ON_CPU = pytest.param(Backend("triton"), id="simulator" if USES_SIMULATOR else "interpreter")
TRITON_GPU = pytest.param(Backend("triton", "cuda"), id="triton", marks=pytest.mark.gpu)
CUDA_GPU = pytest.param(Backend("cuda", "cuda"), id="cuda", marks=pytest.mark.gpu)
FUSED = [*CPU, TRITON_ON_CPU, TRITON_GPU]
# For tests of the layers above the kernels, such as torch.compile: each device's default backend.
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextlib.contextmanager
def activated(backend):
    if backend.instruction_set and backend.instruction_set not in _native.list_instruction_sets():
        pytest.skip(f"this CPU has no {backend.instruction_set}")
    if backend.interpreted:
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("Triton runs on the GPU here")
        interpreter.streamline()
    elif backend.emulated:
        activation.load_driver()
    _clear_caches()
    try:
        with mock.patch.dict(os.environ, FASTDENOISE_ISA=backend.instruction_set), use_backend(backend.name):
            yield
    finally:
        _clear_caches()


def _clear_caches():
    """A plan holds the kernels of one instruction set."""
    _native.load_cpu_kernels.cache_clear()
    plan_cache.clear()
