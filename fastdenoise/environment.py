"""Describes the machine and the state of each backend, for `fastdenoise info` and benchmark records."""

import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from fastdenoise import _native
from fastdenoise.backends import GPU_BACKENDS, get_unavailability_reason


def _get_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_machine() -> dict[str, str]:
    return {
        "fastdenoise": _get_version("fastdenoise"),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": _get_version("triton"),
        "cpu": f"{torch.cpu.get_capabilities()['cpu_name']} ({platform.machine()})",
        "instruction set": _native.get_instruction_set(),
        "threads": str(torch.get_num_threads()),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }


def list_backend_states() -> Iterator[tuple[str, str, str]]:
    """(op family, backend, "ready" or the reason why not) for each fused backend."""
    for family, gpu_backends in GPU_BACKENDS.items():
        yield family, "cpu", get_unavailability_reason("cpu", family, "cpu") or "ready"
        for backend in gpu_backends:
            without_reason = "ready" if torch.cuda.is_available() else "installed, but torch sees no GPU"
            yield family, backend, get_unavailability_reason(backend, family, "cuda") or without_reason
