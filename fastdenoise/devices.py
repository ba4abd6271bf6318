"""Where networks run, and in which precision."""

import contextlib
import copy
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, checked; by default the accelerator, if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError:
        raise ValueError(f"device must be a name such as 'cpu', 'cuda' or 'cuda:1', got {name!r}") from None
    if device.type != "cpu" and not (
        accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    ):
        raise ValueError(f"torch sees no device {str(device)!r}")
    return device


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a CPU tensor without synchronizing with the device, which needs pinned memory on CUDA."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def get_module_on_device[Function](function: Function, device: torch.device) -> Function:
    """`function` itself, or a copy on `device` if it is a module with tensors elsewhere."""
    if not isinstance(function, torch.nn.Module):
        return function
    is_elsewhere = any(tensor.device != device for tensor in itertools.chain(function.parameters(), function.buffers()))
    return copy.deepcopy(function).to(device) if is_elsewhere else function


def has_native_bfloat16(device: torch.device) -> bool:
    """False on a CPU, where autocast would bypass the float32 Winograd convolution."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def create_autocast_context(device: torch.device, enabled: bool = True) -> torch.autocast:
    """bfloat16 autocast, if `enabled` and `device` has native bfloat16; otherwise autocast is disabled."""
    # Cached weight casts live until the outermost autocast block exits, so they would miss optimizer steps.
    return torch.autocast(device.type, torch.bfloat16, enabled and has_native_bfloat16(device), cache_enabled=False)


class _IEEEPrecisionOverride:
    """Sets torch's process-wide float32 precision to IEEE while at least one thread is inside the block."""

    def __init__(self) -> None:
        self._lock, self._entry_count, self._restore = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._override_settings()
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._restore.close()

    def _override_settings(self) -> None:
        backends: Any = torch.backends
        try:
            matmul_precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # the caller has used fp32_precision, which supersedes it
            matmul_precision = None
        # The older API writes these settings too. Parents come first: a setting that then still differs does not
        # inherit, so writing its value back restores it exactly.
        cuda_settings = backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
        cpu_settings = backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul
        for setting in (backends, *cuda_settings, *cpu_settings):
            if (precision := setting.fp32_precision) != "ieee":
                setting.fp32_precision = "ieee"
                self._restore.callback(setattr, setting, "fp32_precision", precision)
        # torch.compile reads the older matmul setting, whose getter raises if the two APIs disagree.
        if matmul_precision in ("high", "medium"):
            backends.cuda.matmul.allow_tf32 = False
            if matmul_precision == "high":  # set_float32_matmul_precision would also write the CPU's setting
                self._restore.callback(setattr, backends.cuda.matmul, "allow_tf32", True)
            else:
                self._restore.callback(torch.set_float32_matmul_precision, matmul_precision)


_ieee_precision = _IEEEPrecisionOverride()


@contextlib.contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disables autocast on `device` and the CPU, and TF32, for a block. Both round away the noise of 16-bit images."""
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        if torch.compiler.is_compiling():  # a graph cannot change process-wide settings
            yield
        else:
            with _ieee_precision:
                yield
