"""Makes Triton compile for sm_90 and hand the PTX to the simulator. Its launcher runs unchanged."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .build import get_cache_directory


def _is_profiling():
    return bool(os.environ.get("GPU_SIMULATOR_PROFILE"))


def _count_registers(cubin, cuobjdump_path):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([cuobjdump_path, "-res-usage", file.name], text=True)
    return int(re.search(r"REG:(\d+)", usage)[1])


def install_driver(load_library):
    """`load_library` returns the simulator's libcuda.so.1. It is called when Triton first needs a driver."""
    from triton import knobs
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import CudaDriver

    assemble, get_hash = CUDABackend.make_cubin, CUDABackend.hash

    def keep_ptx(backend, ptx, *arguments):
        # Only the profile needs ptxas, for the register count.
        count = (
            _count_registers(assemble(backend, ptx, *arguments), knobs.nvidia.cuobjdump.path) if _is_profiling() else 0
        )
        return f"//registers {count}\n{ptx}".encode()

    def create_driver():
        knobs.nvidia.libcuda_path = str(Path(load_library()._name).parent)
        driver = CudaDriver()
        driver.get_device_capability = lambda device=None: (9, 0)
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device=None: 0
        return driver

    knobs.propagate_env = False  # a child process that compiles for real GPUs must not inherit these settings
    knobs.runtime.interpret = False
    knobs.cache.dir = str(get_cache_directory() / "triton")
    CUDABackend.make_cubin = keep_ptx
    CUDABackend.hash = lambda backend: f"{get_hash(backend)}-simulator{'-profile' * _is_profiling()}"
    sys.modules["triton.runtime.driver"]._create_driver = create_driver
