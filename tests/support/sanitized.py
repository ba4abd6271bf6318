"""The pytest plugin of .ci/sanitize: loads only the sanitized kernels, and selects the tests that strain them."""

import ctypes
import math
from pathlib import Path

import pytest
import torch

from fastdenoise import _native
from fastdenoise.conv import memory
from tests.support.backends import Backend

# Besides the tests that name an instruction set. These run on the widest.
WHOLE_FILES = "noise/test_arguments.py", "test_bad_input.py", "ohem/test_crops.py", "test_repeated_calls.py"


def pytest_addoption(parser):
    parser.addoption("--kernels", type=Path, required=True, help="the directory of the sanitized modules")
    parser.addoption("--emulated-avx512", action="store_true", help="their AVX-512 build needs only AVX2")


def _ends_in_a_red_zone(tensor):
    return ctypes.CDLL(None)["__asan_address_is_poisoned"](ctypes.c_void_p(tensor.data_ptr() + tensor.nbytes))


def pytest_configure(config):
    _native.__path__[:] = [str(config.option.kernels)]
    if config.option.emulated_avx512:
        _native.list_instruction_sets = lambda: ("baseline", "avx2", "avx512")
    memory.MIN_POOLED_BYTES = math.inf  # the sanitizer does not know where a recycled block ends

    for library in config.option.kernels.glob("*.so"):
        code = library.read_bytes()
        if b"__asan_report" not in code or b"__ubsan_handle" not in code:
            raise pytest.UsageError(f"{library} was built without the sanitizers")
    if not all(map(_ends_in_a_red_zone, [torch.empty(3), memory.create_allocator(torch.empty(3, 999, 999))()])):
        raise pytest.UsageError("tensors do not come from the sanitizer's allocator, so overruns would not show")


def _strains_the_kernels(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    backends = [value for value in parameters if isinstance(value, Backend)]
    if backends:
        return any(backend.instruction_set for backend in backends)
    return any(map(item.path.match, WHOLE_FILES))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _strains_the_kernels(item)])
    items[:] = filter(_strains_the_kernels, items)
