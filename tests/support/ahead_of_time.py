"""Compiles, with no GPU, the launches that the Triton launchers really make.

The interpreter accepts programs that the compiler rejects, and says nothing about spills or load widths.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

import pytest

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}

# Each target takes minutes, so the default run compiles for one.
each_target = pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[pytest.mark.slow] * (name != "sm_90")) for name in TARGETS]
)


@dataclass(frozen=True)
class CompiledLaunch:
    kernel: str
    grid: tuple
    registers: int
    spilled_bytes: int
    has_16_byte_loads: bool
    assembly: str


def compile_launches(target, scenarios):
    """Maps each name in `scenarios` to the launches that it makes, compiled for `target`.

    A scenario is a picklable function that calls ops on CPU tensors. No kernel runs. Each is
    called twice, to check that the portable replay repeats exactly what Triton did the first time.
    """
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(_compile_here, target, scenarios).result()


def _compile_here(target, scenarios):
    import triton
    from triton.backends.compiler import GPUTarget

    from fastdenoise import _native, backends, use_backend

    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget(*TARGETS[target])
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    triton.runtime.driver.set_active(driver)
    calls = []

    def record_launches(compiled):
        def record(*arguments):
            # The grid, then six arguments of Triton's own, then the kernel's.
            calls.append((compiled, arguments[:3], [getattr(value, "dtype", value) for value in arguments[9:]]))

        compiled._run = record

    launches = {}
    with (
        mock.patch.object(triton.compiler.CompiledKernel, "_init_handles", record_launches),
        mock.patch.object(backends, "get_unavailability_reason", return_value=None),
        mock.patch.object(_native, "load_launcher", side_effect=ImportError),
        use_backend("triton"),
    ):
        for name, scenario in scenarios.items():
            scenario()
            first, calls[:] = calls[:], []
            scenario()
            assert calls == first, f"{name}: a repeated launch, which bypasses Triton's dispatch, differs"
            calls.clear()
            launches[name] = [_inspect(compiled, grid) for compiled, grid, _ in first]
    return launches


def _inspect(compiled, grid):
    import triton

    if "amdgcn" in compiled.asm:
        assembly = compiled.asm["amdgcn"]
        registers = re.search(r"\.vgpr_count:\s+(\d+)", assembly)
        spilled = re.search(r"\.private_segment_fixed_size:\s+(\d+)", assembly)
        wide_loads = re.search(r"(global|buffer)_load_dwordx4", assembly)
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            usage = subprocess.check_output(command, text=True)
        assembly = compiled.asm["ptx"]
        registers, spilled = re.search(r"REG:(\d+)", usage), re.search(r"STACK:(\d+)", usage)
        wide_loads = re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64|v8\.b32|v4\.b64)", assembly)
    return CompiledLaunch(compiled.name, grid, int(registers[1]), int(spilled[1]), bool(wide_loads), assembly)
