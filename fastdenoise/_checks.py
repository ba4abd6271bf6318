"""Argument checks that every op family shares. Each error names the argument and its value."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
UNBOUNDED = 1e300


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums, statistics and losses of such input are kept in."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'nested' if value.is_nested else value.layout}")


def check_float_tensor(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {value.dtype}")


def check_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {value.device}")


def check_broadcasts(name: str, value: Tensor, shape: Sequence[int]) -> None:
    sizes = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.dim() > len(shape) or any(own != 1 and own != expected for own, expected in sizes):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}, got shape {tuple(value.shape)}")


def check_no_gradient(name: str, value: Tensor) -> None:
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient, but has requires_grad=True: detach it")


def create_graph_input(number: Any, like: Tensor) -> Tensor:
    """A float that reaches an op is baked into a compiled graph. One that multiplies a tensor is not."""
    return torch.ones((), dtype=get_accumulation_dtype(like.dtype), device=like.device) * number


def check_is_number(name: str, value: float) -> None:
    if not isinstance(value, (float, int, torch.SymFloat, torch.SymInt)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")


def check_number(name: str, value: float, low: float = 0.0, high: float = UNBOUNDED) -> None:
    """Requires a finite Python number in [low, high]."""
    check_is_number(name, value)
    if not low <= value <= high:
        bounds = f"between {low:g} and {high:g}" if high < UNBOUNDED else f"finite and at least {low:g}"
        raise ValueError(f"{name} must be {bounds}, got {value!r}")


def validate_integer(name: str, value: int, low: int = 1, high: int = 2**62) -> int:
    """Requires an integer in [low, high]. Returns NumPy's as a Python one, and a symbolic size as it is."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = int(value)
    if value < low:
        raise ValueError(f"{name} must be at least {low}, got {value!r}")
    if value > high:
        raise ValueError(f"{name} must be at most {high}, got {value!r}")
    return value


def check_module(name: str, value: object) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(value).__name__}")
