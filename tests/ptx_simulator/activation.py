"""Switches a process, and the Python processes that it starts, to the simulator."""

import ctypes
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

STARTUP_DIRECTORY = Path(__file__).resolve().parent / "startup"


@functools.cache
def get_unavailability_reason():
    """Why the simulator cannot run in this process, or None if it can. Imports torch."""
    import torch

    if os.environ.get("GPU_SIMULATOR_DISABLE"):
        return "GPU_SIMULATOR_DISABLE is set"
    if torch.cuda.is_available():
        return "this host has a GPU"
    if (sys.platform, platform.machine(), platform.libc_ver()[0]) != ("linux", "x86_64", "glibc"):
        return "it needs Linux on x86-64, with glibc"
    if not shutil.which("g++") or int(subprocess.check_output(["g++", "-dumpversion"]).split(b".")[0]) < 12:
        return "it needs g++ 12 or newer"
    if not importlib.util.find_spec("triton") or torch.version.hip:
        return "Triton for NVIDIA GPUs is not installed"
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
    return None if hasattr(driver, "set_hardware_register_count") else "NVIDIA's libcuda.so.1 is already loaded"


def create_environment():
    """The variables that make a new Python process call `install_import_hooks`."""
    paths = [str(STARTUP_DIRECTORY), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    # The triton backend accepts CPU tensors under TRITON_INTERPRET=1. The hook switches the interpreter itself off.
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)), "TRITON_INTERPRET": "1"}


def activate():
    """Call this before Triton is imported and before the kernels' tensors are allocated."""
    os.environ.update(create_environment())
    install_import_hooks()


@functools.cache
def load_driver():
    """From then on, dlopen("libcuda.so.1") finds the simulator by its soname."""
    from .build import build_driver

    return ctypes.CDLL(str(build_driver()))


def _track_allocations():
    from .build import build_allocation_tracker

    start = ctypes.CDLL(str(build_allocation_tracker())).start_tracking_allocations
    start.restype = ctypes.c_bool
    if not start():
        raise RuntimeError("cannot track tensor bounds: libc10.so does not import posix_memalign and free")


def _hide_driver_from_inductor():
    """Its cache key asks Triton for a driver, which would load the simulator into every torch.compile on the CPU."""

    def raise_no_driver():
        raise RuntimeError("torch.compile has no Triton driver on the simulator")

    importlib.import_module("torch.utils._triton").triton_backend = raise_no_driver


def _prepare_torch():
    _track_allocations()
    _hide_driver_from_inductor()


def _import_torch(execute, module):
    execute(module)
    _prepare_torch()


def _import_triton(execute, module):
    from .triton_driver import install_driver

    os.environ["TRITON_INTERPRET"] = "0"  # Triton's own library functions must be compiled too
    try:
        execute(module)
    finally:
        os.environ["TRITON_INTERPRET"] = "1"
    install_driver(load_driver)


class _ImportHook(importlib.abc.MetaPathFinder):
    # The tests and sitecustomize.py import this module under different names, so isinstance cannot identify it.
    is_simulator_hook = True

    def find_spec(self, name, path, target=None):
        wrapper = {"torch": _import_torch, "triton": _import_triton}.get(name)
        if not wrapper or os.environ.get("TRITON_INTERPRET") != "1":
            return None
        if spec := importlib.machinery.PathFinder.find_spec(name, path):
            spec.loader.exec_module = functools.partial(wrapper, spec.loader.exec_module)
        return spec


def install_import_hooks():
    if any(hasattr(finder, "is_simulator_hook") for finder in sys.meta_path):
        return
    if "triton" in sys.modules:
        raise RuntimeError("the simulator must be activated before triton is imported")
    if "torch" in sys.modules:
        _prepare_torch()
    sys.meta_path.insert(0, _ImportHook())
