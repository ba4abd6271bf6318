"""Checks of the arguments that the function and the layers share."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdenoise._checks import (
    UNBOUNDED,
    check_device,
    check_float_tensor,
    check_number,
    get_accumulation_dtype,
    validate_integer,
)
from fastdenoise.norm.constants import ACTIVATIONS, INSTANCE_LAYER, INSTANCE_LAYER_BATCH, LAYER_BATCH, Activation

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def check_process_group(process_group: "ProcessGroup | None") -> None:
    if process_group is not None and not isinstance(process_group, torch.distributed.ProcessGroup):
        raise TypeError(f"process_group must be a ProcessGroup, got {process_group!r}")


def check_settings(eps: float, momentum: float | None, activation: Activation, negative_slope: float) -> None:
    check_number("negative_slope", negative_slope, -UNBOUNDED)
    check_number("eps", eps)
    if momentum is not None:
        check_number("momentum", momentum, 0.0, 1.0)
    if not (activation is None or (isinstance(activation, str) and activation in ACTIVATIONS)):
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")


def validate_group_count(num_groups: int, channel_count: int) -> int:
    group_count = validate_integer("num_groups", num_groups)
    if channel_count % group_count:
        raise ValueError(f"num_groups must divide the channel count, {channel_count}, got {num_groups}")
    return group_count


def check_residual(residual: Tensor | None, input: Tensor) -> None:
    if residual is None:
        return
    check_float_tensor("residual", residual)
    check_device("residual", residual, input.device)
    if residual.shape != input.shape:
        raise ValueError(f"residual must have input's shape, {tuple(input.shape)}, got {tuple(residual.shape)}")
    if residual.dtype is not input.dtype:
        raise TypeError(f"residual must have input's dtype, {input.dtype}, got {residual.dtype}")


def validate_mixture(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean_weight: Tensor,
    var_weight: Tensor,
    using_in: bool | None,
) -> str:
    """Returns the mixture that the logits stand for."""
    check_float_tensor("input", input)
    if input.dim() < 2:
        raise ValueError(f"input must have shape (N, C, ...), got {tuple(input.shape)}")
    device = input.device
    named = ("weight", weight), ("bias", bias), ("mean_weight", mean_weight), ("var_weight", var_weight)
    for name, parameter in named:
        check_float_tensor(name, parameter)
        check_device(name, parameter, device)
        if parameter.dtype is not weight.dtype:
            raise TypeError(f"{name} must have weight's dtype, {weight.dtype}, got {parameter.dtype}")
    if get_accumulation_dtype(weight.dtype) is not get_accumulation_dtype(input.dtype):
        raise TypeError(f"input is {input.dtype} but weight is {weight.dtype}: float64 goes only with float64")
    _check_per_channel("weight", weight, input)
    _check_per_channel("bias", bias, input)

    logit_count = mean_weight.numel()
    if var_weight.numel() != logit_count:
        raise ValueError(f"var_weight must have as many logits as mean_weight, {logit_count}, got {var_weight.numel()}")
    if not (input.dim() > 2 if using_in is None else using_in):
        if logit_count != 2:
            raise ValueError(
                f"mean_weight must have 2 logits, [LN, BN], without instance statistics, got {logit_count}"
            )
        return LAYER_BATCH
    if logit_count != 2 and logit_count != 3:
        raise ValueError(f"mean_weight must have 3 logits, [IN, LN, BN], or 2, [IN, LN], got {logit_count}")
    return INSTANCE_LAYER_BATCH if logit_count == 3 else INSTANCE_LAYER


def _check_per_channel(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.numel() != input.shape[1]:
        raise ValueError(
            f"input has {input.shape[1]} channels (shape {tuple(input.shape)}), but {name} is for {tensor.numel()}"
        )


def check_buffers(
    input: Tensor, mean: Tensor | None, var: Tensor | None, mixture: str, uses_batch_statistics: bool
) -> None:
    if mean is None and var is None and (uses_batch_statistics or mixture == INSTANCE_LAYER):
        return
    if mixture == INSTANCE_LAYER:
        raise ValueError("running_mean and running_var were given, but the logits [IN, LN] leave the batch out")
    if mean is None or var is None:
        raise ValueError("running_mean and running_var go together, and training=False needs them; got None")
    device, dtype = input.device, get_accumulation_dtype(input.dtype)
    for name, buffer in ("running_mean", mean), ("running_var", var):
        check_float_tensor(name, buffer)
        check_device(name, buffer, device)
        _check_per_channel(name, buffer, input)
        if buffer.dtype is not dtype:
            raise TypeError(f"{name} must be {dtype} for {input.dtype} input, got {buffer.dtype}")
        if not buffer.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {buffer.stride()}")
        if buffer.requires_grad:
            raise ValueError(f"{name} gets no gradient, but has requires_grad=True")
