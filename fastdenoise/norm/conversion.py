"""Replaces a model's normalization layers with SwitchNorm layers."""

import warnings
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from fastdenoise._checks import check_module, check_number
from fastdenoise._torch_internals import AnyBatchNorm, AnyInstanceNorm
from fastdenoise.norm import initial_mixture
from fastdenoise.norm.modules import SwitchNorm, SwitchNorm1d, SwitchNorm2d, SwitchNorm3d, SwitchNormAct
from fastdenoise.norm.reporting import format_layers, get_qualified_name
from fastdenoise.norm.synchronised import SyncSwitchNorm

_COUNTERPARTS: dict[type[nn.Module], type[SwitchNorm]] = {
    nn.BatchNorm1d: SwitchNorm1d,
    nn.BatchNorm2d: SwitchNorm2d,
    nn.BatchNorm3d: SwitchNorm3d,
    nn.SyncBatchNorm: SyncSwitchNorm,
    nn.InstanceNorm1d: SwitchNorm,  # SwitchNorm1d has no instance statistics
    nn.InstanceNorm2d: SwitchNorm2d,
    nn.InstanceNorm3d: SwitchNorm3d,
    nn.GroupNorm: SwitchNorm,
}
CONVERTIBLE_TYPES = AnyBatchNorm, AnyInstanceNorm, nn.GroupNorm
# Their forward is the base class's, then self.drop, then self.act.
_TIMM_ACTIVATED_FORWARDS = {
    f"timm.layers.norm_act.{name}.forward"
    for name in ("BatchNormAct2d", "SyncBatchNormAct", "GroupNormAct", "GroupNorm1Act")
}
_TIMM_PLAIN_FORWARDS = {"timm.layers.norm.GroupNorm.forward", "timm.layers.norm.GroupNorm1.forward"}
_TENSORS = "weight", "bias", "running_mean", "running_var"


def convert_normalization(model: nn.Module, *, batch_logit: float | None = None, using_bn: bool = False) -> nn.Module:
    """Replaces every BatchNorm, InstanceNorm and GroupNorm layer of `model`, in place, and returns the model.

    It is `convert_batchnorm` for all three kinds. One warning names the normalization layers of any other kind,
    which stay.

    Args:
        model: any module. For a bare layer, use the value returned.
        batch_logit: how far the logits of the replaced statistic start above the others. By default each layer gets
            a lead that keeps the model's predictions. 0 is the paper's equal start, for training from scratch.
        using_bn: whether InstanceNorm and GroupNorm layers gain batch statistics. Without them, samples stay
            independent and eval mode equals training mode.

    Raises:
        ValueError: if a layer cannot be converted, such as a subclass with its own `forward`. It names each such
            layer, and nothing has changed.
    """
    converted = _convert_layers(model, CONVERTIBLE_TYPES, "BatchNorm, InstanceNorm or GroupNorm", batch_logit, using_bn)
    unconverted = {
        name: type(layer).__name__
        for name, layer in converted.named_modules()
        if "Norm" in type(layer).__name__ and not isinstance(layer, SwitchNorm) and not list(layer.children())
    }
    if unconverted:
        warnings.warn(f"these layers are of other kinds, and stay:{format_layers(unconverted)}", stacklevel=2)
    return converted


def convert_batchnorm(model: nn.Module, *, batch_logit: float | None = None) -> nn.Module:
    """Replaces every BatchNorm layer of `model`, in place, and returns the model.

    Affine parameters, running statistics, eps, momentum, device, dtype, mode, frozen parameters, hooks and
    sharing carry over. The parameters are new objects, so create the optimizer afterwards.

    Args:
        model: any module. For a bare BatchNorm layer, use the value returned.
        batch_logit: how far the BN logits start above the others. By default each layer gets a lead, of at least 8,
            that keeps the model's predictions. 0 is the paper's equal start, for training from scratch.

    Raises:
        ValueError: if a layer cannot be converted, such as a subclass with its own `forward`. It names each such
            layer, and nothing has changed.
    """
    return _convert_layers(model, (AnyBatchNorm,), "BatchNorm", batch_logit, using_bn=True)


def _convert_layers(
    model: nn.Module, types: tuple[Any, ...], type_names: str, logit: float | None, using_bn: bool
) -> nn.Module:
    check_module("model", model)
    if logit is not None:
        check_number("batch_logit", logit)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, types)}
    if not layers:
        warnings.warn(f"{type(model).__name__} has no {type_names} layer to convert", stacklevel=3)
    others = [module for module in model.modules() if not isinstance(module, types)]
    foreign = {id(tensor) for module in others for tensor in (*module.parameters(False), *module.buffers(False))}
    obstacles = [
        f"{name or 'the model'} ({type(layer).__name__}) {obstacle}"
        for name, layer in layers.items()
        if (obstacle := _find_obstacle(layer, foreign))
    ]
    if obstacles:
        raise ValueError("nothing was converted, because:\n  " + "\n  ".join(obstacles))

    copies: dict[int, Tensor] = {}
    example = next(model.parameters(), None)
    replacements = {
        id(layer): _wrap_replacement(layer, _create_switch_norm(layer, logit, using_bn, copies, example))
        for layer in layers.values()
    }
    for parent in others:
        # named_children() would skip the second name of a shared layer.
        for name, child in list(parent._modules.items()):
            if id(child) in replacements:
                setattr(parent, name, replacements[id(child)])
    return replacements.get(id(model), model)


def _has_timm_activation(layer: nn.Module) -> bool:
    return get_qualified_name(type(layer).forward) in _TIMM_ACTIVATED_FORWARDS


def _find_obstacle(layer: Any, foreign: set[int]) -> str | None:
    """Why converting this layer would change what it does, if it would."""
    if any(map(nn.parameter.is_lazy, (*layer.parameters(), *layer.buffers()))):
        return "is not initialized yet: run one batch through the model first"
    base = next((kind for kind in _COUNTERPARTS if isinstance(layer, kind)), None)
    if base is None:
        return "is not a BatchNorm1d, 2d, 3d or SyncBatchNorm, nor an InstanceNorm1d, 2d or 3d"
    is_timm_layer = get_qualified_name(type(layer).forward) in _TIMM_ACTIVATED_FORWARDS | _TIMM_PLAIN_FORWARDS
    for method in "forward", "train", "__call__":
        is_known = getattr(type(layer), method) is getattr(base, method) or (is_timm_layer and method == "forward")
        if not is_known or method in vars(layer):
            return f"has its own {method}(), which would be lost"
    if "weight" not in layer._parameters or "bias" not in layer._parameters:
        return "has pruned or parametrized weights"
    if not _has_timm_activation(layer) and list(layer.children()):
        return "has submodules, which would be lost"
    if isinstance(layer, AnyInstanceNorm) and layer.track_running_stats:
        return "has track_running_stats=True, so it uses other statistics in eval mode than in training"
    if isinstance(layer, AnyBatchNorm) and layer.momentum is None and layer.track_running_stats:
        return "has momentum=None, a cumulative average that SwitchNorm does not keep: give it a momentum"
    if any(id(getattr(layer, name, None)) in foreign for name in _TENSORS):
        return "shares a tensor with a layer of another kind"
    return None


def _wrap_replacement(old: nn.Module, new: nn.Module) -> nn.Module:
    if _has_timm_activation(old):
        new = SwitchNormAct(OrderedDict(norm=new, drop=old.get_submodule("drop"), act=old.get_submodule("act")))
        new.training = old.training
    # The same dictionaries, so that handles to the hooks still remove them.
    hooks = {name: value for name, value in vars(old).items() if "hook" in name and "state_dict" not in name}
    vars(new).update(hooks)
    return new


def _get_options(old: Any, using_bn: bool) -> dict[str, Any]:
    """The constructor's arguments that depend on the kind of the replaced layer."""
    if isinstance(old, nn.GroupNorm):
        return {"num_features": old.num_channels, "num_groups": old.num_groups, "using_bn": using_bn, "unbiased": False}
    if isinstance(old, AnyInstanceNorm):
        return {"num_features": old.num_features, "using_bn": using_bn, "unbiased": False}
    options = {"process_group": old.process_group} if isinstance(old, nn.SyncBatchNorm) else {}
    momentum = 1 - (old.momentum or 0) if old.track_running_stats else 1.0
    return options | {"num_features": old.num_features, "momentum": momentum}


def _create_switch_norm(
    old: Any, logit: float | None, using_bn: bool, copies: dict[int, Tensor], example: Tensor | None
) -> SwitchNorm:
    tensors = {name: tensor for name in _TENSORS if (tensor := getattr(old, name, None)) is not None}
    options, is_batch_norm = _get_options(old, using_bn), isinstance(old, AnyBatchNorm)
    # A layer with no tensors of its own goes where the rest of the model is.
    if (example := next(iter(tensors.values()), example)) is not None:
        options |= {"device": example.device, "dtype": example.dtype}
    kind = next(new for base, new in _COUNTERPARTS.items() if isinstance(old, base))
    new = kind(eps=old.eps, affine="weight" in tensors and "bias" in tensors, **options)
    new.is_frozen = getattr(old, "is_frozen", False)
    new.flatten_tensors().train(old.training)
    if isinstance(old, nn.InstanceNorm1d):
        new.ranks = (3,)  # its input of rank 2 is one sample, not a batch

    for name, source in tensors.items():
        own = getattr(new, name)
        own.detach().copy_(source.detach())
        setattr(new, name, copies.setdefault(id(source), own.requires_grad_(source.requires_grad)))
    if is_batch_norm and "running_mean" not in tensors:
        new.running_mean = new.running_var = None  # batch statistics in eval too

    new.source_index = new.mean_weight.numel() - 1 if is_batch_norm else int(isinstance(old, nn.GroupNorm))
    new.source_logit = logit
    if is_batch_norm and logit is None:
        new.may_lack_statistics = initial_mixture.are_placeholders(new.running_mean, new.running_var)
    logits = initial_mixture.compute_logits(new, new.weight, new.running_mean, new.running_var)
    is_frozen = old.affine and not any(parameter.requires_grad for parameter in old.parameters(False))
    for parameter in new.mean_weight, new.var_weight:
        parameter.requires_grad_(not is_frozen).detach().copy_(logits)
    return new
