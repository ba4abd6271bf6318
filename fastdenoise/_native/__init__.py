"""Loads the compiled modules: one per op family and instruction set, as setup.py builds them."""

import ctypes
import functools
import importlib
import os
import pkgutil
from types import ModuleType

import torch

from fastdenoise._torch_internals import get_cpu_library_name

# Python started in a checkout finds this directory first; the compiled modules are in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)


def list_instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, the fastest last."""
    count = {"AVX2": 2, "AVX512": 3}.get(torch.backends.cpu.get_cpu_capability(), 1)
    return ("baseline", "avx2", "avx512")[:count]


def get_instruction_set() -> str:
    """The fastest supported instruction set, or the one that FASTDENOISE_ISA names."""
    supported = list_instruction_sets()
    chosen = os.environ.get("FASTDENOISE_ISA") or supported[-1]
    if chosen not in supported:
        raise ValueError(f"FASTDENOISE_ISA must be one of {supported} on this CPU, got {chosen!r}")
    return chosen


def _load(name: str, advice_if_missing: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError:
        raise ImportError(f"not built: {advice_if_missing}") from None


def _find_torch_parallel_for() -> int | None:
    """The address of the function, in torch's stable C interface, that runs work on its threads."""
    library = ctypes.CDLL(get_cpu_library_name())
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value


@functools.cache
def load_cpu_kernels(family: str) -> ModuleType:
    """The family's C++ module. Raises ImportError with the reason if it cannot run here."""
    module = _load(
        f"{family}_{get_instruction_set()}", "install again with a C++ compiler and without FASTDENOISE_SKIP_CPP"
    )
    module.use_thread_pool(_find_torch_parallel_for())
    return module


@functools.cache
def load_cuda_kernels(family: str) -> ModuleType:
    """The family's CUDA module. Raises ImportError with the reason if it cannot run here."""
    module = _load(f"{family}_cuda", "it needs a build from source on Linux, with a working nvcc (see pip install -v)")
    if reason := module.get_unavailability_reason():
        raise ImportError(f"built, but it cannot run here: {reason}")
    return module


@functools.cache
def load_launcher() -> ModuleType:
    """The module that launches recorded kernels on NVIDIA GPUs. Raises ImportError if it was not built."""
    return _load("launch_baseline", "it needs Linux, and an install without FASTDENOISE_SKIP_CPP")
