"""Which implementation serves a tensor, and why."""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch

from fastdenoise import _native
from fastdenoise._requests import BACKENDS as BACKENDS
from fastdenoise._requests import get_requested_backend
from fastdenoise._requests import use_backend as use_backend
from fastdenoise._torch_internals import mark_constant_under_compile

FAMILY_OF_OP = {
    "switch_norm": "norm",
    "patch_loss": "ohem",
    "patch_ohem_loss": "ohem",
    "hardest_crops": "ohem",
    "ohem_cross_entropy": "ohem",
    "ohem_loss": "ohem",
    "select_hard_rois": "ohem",
    "gaussian_noise": "noise",
    "poisson_gaussian_noise": "noise",
    "sensor_noise": "noise",
    "bernoulli_noise": "noise",
    "impulse_noise": "noise",
    "conv3x3": "conv",
}
# Each family's backends for a GPU, the fastest first.
GPU_BACKENDS = {"norm": ("triton",), "ohem": ("triton",), "noise": ("triton", "cuda"), "conv": ()}


def backend_for(tensor: torch.Tensor, op: str = "switch_norm") -> str:
    """Returns the name of the backend that would run an op: "cpu", "triton", "cuda" or "reference".

    Args:
        tensor: the op's input. Only its device matters.
        op: a name from `fastdenoise.functional`.

    Raises:
        ValueError: if `op` is unknown.
        RuntimeError: if a requested backend cannot run the op on that device.
    """
    return _resolve_under_compile(op, tensor.device.type, get_requested_backend())


@mark_constant_under_compile
def _resolve_under_compile(op: str, device_type: str, requested: str | None) -> str:
    return resolve_backend(op, device_type, requested)


@functools.cache
def resolve_backend(op: str, device_type: str, requested: str | None) -> str:
    """Raises if the `requested` backend cannot run. Warns, once, if no fused backend of a CPU or GPU can."""
    if op not in FAMILY_OF_OP:
        raise ValueError(f"op must be one of {tuple(FAMILY_OF_OP)}, got {op!r}")
    family = FAMILY_OF_OP[op]
    if requested is not None:
        if reason := get_unavailability_reason(requested, family, device_type):
            raise RuntimeError(f"the {requested!r} backend cannot run {op} on {device_type}: {reason}")
        return requested
    reasons = []
    for backend in {"cpu": ("cpu",), "cuda": GPU_BACKENDS[family]}.get(device_type, ()):
        if not (reason := get_unavailability_reason(backend, family, device_type)):
            return backend
        reasons.append(f"{backend}: {reason}")
    if reasons:
        warnings.warn(f"{op} runs on the slow reference backend ({'; '.join(reasons)})", stacklevel=2)
    return "reference"


def get_unavailability_reason(backend: str, family: str, device_type: str) -> str | None:
    """Why `backend` cannot serve an op family on a type of device, or None if it can."""
    if backend == "reference":
        return None
    if backend == "cpu" and device_type != "cpu":
        return "it serves only CPU tensors"
    if backend != "cpu" and backend not in GPU_BACKENDS[family]:
        return "it has no kernels for this op"
    is_interpreted = backend == "triton" and device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if backend != "cpu" and device_type != "cuda" and not is_interpreted:
        return "it serves only GPU tensors"
    try:
        if backend == "triton":
            get_launcher_module(family, backend)
        else:
            (_native.load_cpu_kernels if backend == "cpu" else _native.load_cuda_kernels)(family)
    except ImportError as error:
        return str(error)
    if backend == "triton" and device_type == "cuda" and torch.cuda.is_available():
        return _get_triton_driver_error()
    return None


@functools.cache
def _get_triton_driver_error() -> str | None:
    """Triton compiles its driver module on first use, which needs a C compiler and Python's headers."""
    import triton

    try:
        driver = triton.runtime.driver.active
        driver.utils.get_device_properties(driver.get_current_device())
    except Exception as error:  # the type depends on which tool is missing, and on Triton's version
        return f"Triton cannot build its launcher, which needs a C compiler and Python's headers: {error}"
    return None


def get_launcher_module(family: str, backend: str) -> ModuleType:
    """The module whose `plan_*` functions add a fused backend's kernels to a plan."""
    name = f"triton_kernels.{family}" if backend == "triton" else f"{family}.native"
    return importlib.import_module(f"fastdenoise.{name}")
