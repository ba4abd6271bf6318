"""The mixture of a converted layer: near enough to the replaced statistic to keep the model's predictions."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MIN_LEAD, _MAX_LEAD = 8.0, 64.0
_MASKING_LEAD = 1000.0  # the other weights underflow to 0
# For a layer with no stored statistics to derive a lead from, such as GroupNorm.
_PER_SAMPLE_LEAD = 13.0
# Untrained networks without shortcuts, such as MobileOne, amplify the error of a layer by up to 500 times.
_MAX_LAYER_DRIFT = 2e-6


def _is_readable(tensor: Tensor | None) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor is not None and not tensor.is_meta


def _detect_placeholders(running_mean: Tensor, running_var: Tensor) -> Tensor:
    return ((running_mean == 0) & (running_var == 1)).all()


def are_placeholders(running_mean: Any, running_var: Any) -> bool:
    """Whether the statistics may still be BatchNorm's initial 0 and 1."""
    if running_mean is None or running_var is None:
        return False
    return not _is_readable(running_var) or bool(_detect_placeholders(running_mean, running_var))


def mask_untrained_mixture(
    mean_weight: Tensor, var_weight: Tensor, running_mean: Tensor, running_var: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits for eval mode: the batch component alone, for as long as the running statistics are placeholders.

    Placeholders do not normalize, so activations grow exponentially with depth, and any weight on their measured
    variance outweighs the stored 1. A lead that covered this would stop the mixture from learning.
    """
    lead = _MASKING_LEAD * _detect_placeholders(running_mean, running_var).to(mean_weight.dtype)
    offsets = F.pad(lead.view(1), (mean_weight.numel() - 1, 0))
    return mean_weight + offsets, var_weight + offsets


def _estimate_sensitivity(weight: Tensor, mean: Tensor, var: Tensor, eps: float) -> float:
    """The relative change of the output for each unit of weight on the layer statistics."""
    weight, mean, var = (tensor.detach().flatten().cpu().double() for tensor in (weight, mean, var))
    gaps, scale = mean - mean.mean(), weight * (var + eps).rsqrt()
    amplitudes, layer_var = scale * var.sqrt(), var.mean() + gaps.square().mean()
    changes = torch.cat([scale * gaps, 0.5 * amplitudes * layer_var / (var + eps)])
    return float((changes.norm() / amplitudes.norm()).nan_to_num(nan=0.0, posinf=0.0))


def compute_logits(layer: Any, weight: Any, running_mean: Any, running_var: Any) -> Tensor:
    """For a converted layer with these tensors. Channels of very unequal scale need a larger lead."""
    lead, count = layer.source_logit, layer.mean_weight.numel()
    if lead is None:
        replaces_batch_norm = layer.using_bn and layer.source_index == count - 1
        lead = _MIN_LEAD if replaces_batch_norm and running_var is not None else _PER_SAMPLE_LEAD
        is_readable = all(map(_is_readable, (weight, running_mean, running_var)))
        if replaces_batch_norm and is_readable and not are_placeholders(running_mean, running_var):
            sensitivity = _estimate_sensitivity(weight, running_mean, running_var, layer.eps)
            lead = min(max(lead, math.log1p(sensitivity / _MAX_LAYER_DRIFT)), _MAX_LEAD)
    values = [1 + lead * (index == layer.source_index) for index in range(count)]
    return torch.tensor(values, dtype=layer.mean_weight.dtype, device="cpu")


def complete_checkpoint(layer: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """If `state_dict` is of the layer that `layer` replaced, adds what that layer lacks and drops its counter."""
    stored = {name: state_dict.get(prefix + name) for name in ("weight", "running_mean", "running_var")}
    example = next((tensor for tensor in stored.values() if isinstance(tensor, Tensor)), None)
    if example is None or prefix + "mean_weight" in state_dict or prefix + "var_weight" in state_dict:
        return
    state_dict.pop(prefix + "num_batches_tracked", None)
    own = {name: tensor.detach() for name, tensor in (*layer.named_parameters(), *layer.named_buffers())}
    absent = ["mean_weight", "var_weight"]
    absent += [name for name in ("weight", "bias") if not getattr(layer, name).requires_grad and not layer.affine]
    if layer.using_bn and layer.source_index < layer.mean_weight.numel() - 1:
        absent += ["running_mean", "running_var"]
    if type(layer.mean_weight) is nn.Parameter:  # a sharded mixture stays as it is
        weight = own["weight"] if stored["weight"] is None else stored["weight"]
        logits = compute_logits(layer, weight, stored["running_mean"], stored["running_var"]).to(example.device)
        own |= {"mean_weight": logits, "var_weight": logits.clone()}
    for name in absent:
        state_dict.setdefault(prefix + name, own[name])
