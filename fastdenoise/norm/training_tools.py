"""Equivalents of the training tools that recognize only torch's own normalization layers."""

from typing import Any

from torch import nn

from fastdenoise._checks import check_module, check_number
from fastdenoise.norm.conversion import CONVERTIBLE_TYPES
from fastdenoise.norm.modules import SwitchNorm


def get_parameter_groups(
    model: nn.Module, weight_decay: float = 0.0, mixture_learning_rate: float | None = None
) -> list[dict[str, Any]]:
    """The trainable parameters of `model`, as an optimizer's parameter groups. Empty groups are left out.

    Args:
        model: any module.
        weight_decay: for the first group. The second has none: SwitchNorm's `weight` and `bias`, every parameter with
            at most one axis, and those that the model's `no_weight_decay()` names, as timm's models have.
        mixture_learning_rate: for the third group, the mixtures' logits, which have no decay either. By default it is
            the optimizer's.

    Raises:
        TypeError: if `model` is not a module.
        ValueError: if a number is negative.
    """
    check_module("model", model)
    check_number("weight_decay", weight_decay)
    groups = [{"params": [], "weight_decay": decay} for decay in (weight_decay, 0.0, 0.0)]
    decayed, undecayed, mixtures = groups
    if mixture_learning_rate is not None:
        check_number("mixture_learning_rate", mixture_learning_rate)
        mixtures["lr"] = mixture_learning_rate
    assigned = {
        parameter: mixtures if "mean_weight" in name or "var_weight" in name else undecayed
        for layer in model.modules()
        if isinstance(layer, SwitchNorm)
        for name, parameter in layer.named_parameters()
    }
    exempt_names = set(getattr(model, "no_weight_decay", tuple)())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            group: Any = assigned.get(parameter, undecayed if parameter.dim() <= 1 or name in exempt_names else decayed)
            group["params"].append(parameter)
    return [group for group in groups if group["params"]]


def keep_eval_mode(layer: nn.Module, _: Any) -> None:
    """A forward pre-hook. Pickled models refer to it by this name."""
    if getattr(layer, "is_frozen", False):
        layer.training = False


def freeze_normalization[Model: nn.Module](model: Model) -> Model:
    """Freezes the parameters and the running statistics of each normalization layer, and returns the model.

    It covers SwitchNorm, BatchNorm, InstanceNorm and GroupNorm. They keep using their running statistics after
    `model.train()`. To release a layer, set its `is_frozen` to False and call its `requires_grad_()`.

    Args:
        model: any module with such layers.

    Raises:
        ValueError: if `model` has no normalization layer.
    """
    check_module("model", model)
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, (SwitchNorm, *CONVERTIBLE_TYPES))]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no normalization layer to freeze")
    for layer in layers:
        if getattr(layer, "track_running_stats", False) and not hasattr(layer, "is_frozen"):
            layer.register_forward_pre_hook(keep_eval_mode)
        layer.is_frozen, layer.training = True, False
        for parameter in layer.parameters(recurse=isinstance(layer, SwitchNorm)):
            parameter.requires_grad_(False).grad = None  # or an optimizer would go on applying it
    return model
