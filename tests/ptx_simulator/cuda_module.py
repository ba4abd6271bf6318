"""Builds CUDA C++ sources, host code included, into a Python module whose kernels run on the simulator."""

import importlib.util
import os
import re
import sysconfig

from .activation import load_driver
from .build import CXX, SOURCE_DIRECTORY, build_cached, build_driver, run_compiler, run_compilers

RUNTIME_SOURCE = SOURCE_DIRECTORY / "runtime" / "cuda_runtime.cpp"
# As in setup.py, but for sm_90 only.
NVCC = ["nvcc", "-std=c++20", "-O3", "--expt-relaxed-constexpr"]
PTX_FLAGS = ["-gencode=arch=compute_90,code=compute_90", "--no-compress", "-Xcompiler=-fPIC,-fvisibility=hidden"]


def load_cuda_module(name, sources, include_directory):
    """`sources` are .cu files, and .cpp files that define the pybind11 module `name`."""
    import pybind11

    includes = [f"-I{path}" for path in (include_directory, pybind11.get_include(), sysconfig.get_path("include"))]
    headers = [path for path in include_directory.rglob("*") if path.suffix in (".h", ".cuh")]
    dependencies = [*sources, *headers, RUNTIME_SOURCE]
    settings = NVCC, PTX_FLAGS, run_compiler("nvcc", "--version")

    def build_module(path):
        objects = {source: path.with_name(f"{source.name}.o") for source in (*sources, RUNTIME_SOURCE)}
        run_compilers(
            [*(NVCC + PTX_FLAGS if source.suffix == ".cu" else CXX), *includes, "-c", source, "-o", output]
            for source, output in objects.items()
        )
        run_compiler(*CXX, "-shared", *objects.values(), build_driver(), "-o", path)

    def build_resource_report(path):
        flags = "-arch=sm_90", "-cubin", "--resource-usage", "-o", path.with_suffix(".cubin")
        reports = run_compilers([*NVCC, *includes, *flags, source] for source in sources if source.suffix == ".cu")
        path.write_text("".join(reports))

    driver = load_driver()
    if os.environ.get("GPU_SIMULATOR_PROFILE"):  # only the profile needs ptxas, for the register counts
        report = build_cached(f"{name}_resources.txt", dependencies, settings, build_resource_report).read_text()
        for kernel, count in re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", report, re.DOTALL):
            driver.set_hardware_register_count(kernel.encode(), int(count))
    path = build_cached(name + sysconfig.get_config_var("EXT_SUFFIX"), dependencies, settings, build_module)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
