"""The layers. Their constructors and state dicts are those of the paper's authors."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fastdenoise._checks import check_number, get_accumulation_dtype, validate_integer
from fastdenoise._torch_internals import create_attribute_getter
from fastdenoise.norm import initial_mixture
from fastdenoise.norm.checks import check_settings, validate_group_count
from fastdenoise.norm.constants import DEFAULT_NEGATIVE_SLOPE, Activation
from fastdenoise.norm.ops import call_switch_norm, switch_norm

Device = torch.device | str | int | None
_BUFFERS = "running_mean", "running_var"
_get_tensors = create_attribute_getter(("weight", "bias", "mean_weight", "var_weight"), _BUFFERS)
_LAYOUTS = {2: "(N, C)", 3: "(N, C, L)", 4: "(N, C, H, W)", 5: "(N, C, D, H, W)"}


class SwitchNorm(nn.Module):
    """The base of every switchable normalization layer. On its own it takes input with up to three spatial axes."""

    ranks: tuple[int, ...] = (4, 2, 3, 5)  # of the input; the first decides the shapes of parameters and buffers
    is_synchronized = False
    running_mean: Tensor | None
    running_var: Tensor | None
    # Layers that version 0.3.0 pickled get these values.
    negative_slope, num_groups, unbiased, affine = DEFAULT_NEGATIVE_SLOPE, 1, True, True
    is_frozen = False  # set by freeze_normalization
    # Set by conversion: the index of the replaced statistic's logit, and the lead that was requested for it.
    source_index: int | None = None
    source_logit: float | None = None
    may_lack_statistics = False  # see initial_mixture.mask_untrained_mixture

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        using_moving_average: bool = True,
        using_bn: bool = True,
        last_gamma: bool = False,
        *,
        activation: Activation = None,
        negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
        num_groups: int = 1,
        unbiased: bool = True,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_features = validate_integer("num_features", num_features)
        check_number("momentum", momentum, 0.0, 1.0)
        check_settings(eps, momentum, activation, negative_slope)
        self.num_groups = validate_group_count(num_groups, self.num_features)
        self.eps = eps
        self.momentum = momentum
        self.using_moving_average = using_moving_average
        self.using_bn = using_bn
        self.last_gamma = last_gamma
        self.activation = activation
        self.negative_slope = negative_slope
        self.unbiased = unbiased
        self.affine = affine

        rank = self.ranks[0]
        self.using_in = rank > 2
        per_channel = (1, num_features) + (1,) * (rank - 2)
        logits = self.using_in + 1 + bool(using_bn)
        self.weight = nn.Parameter(torch.empty(per_channel, device=device, dtype=dtype), requires_grad=affine)
        self.bias = nn.Parameter(self.weight.new_empty(per_channel), requires_grad=affine)
        self.mean_weight = nn.Parameter(self.weight.new_empty(logits))
        self.var_weight = nn.Parameter(self.weight.new_empty(logits))
        for name in _BUFFERS:
            buffer = self.weight.new_empty(per_channel[:3], dtype=get_accumulation_dtype(self.weight.dtype))
            self.register_buffer(name, buffer if using_bn else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        for buffer in self.buffers(recurse=False):
            buffer.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        nn.init.constant_(self.weight, 0.0 if self.last_gamma else 1.0)
        nn.init.zeros_(self.bias)
        nn.init.ones_(self.mean_weight)
        nn.init.ones_(self.var_weight)

    def flatten_tensors(self) -> Self:
        """Gives `weight`, `bias` and the buffers the shape (C,), which optimizer factories exempt from decay."""
        for name in "weight", "bias":
            parameter = getattr(self, name)
            setattr(self, name, nn.Parameter(parameter.detach().flatten().clone(), parameter.requires_grad))
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer.flatten().clone())
        return self

    def train(self, mode: bool = True) -> Self:
        if self.may_lack_statistics and not mode:
            self.may_lack_statistics = initial_mixture.are_placeholders(self.running_mean, self.running_var)
        return super().train(mode and not self.is_frozen)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns activation(norm(input) + residual), with the input's shape, dtype and memory format.

        Args:
            input: (N, C, ...), with the layer's number of spatial axes.
            residual: has the input's shape, dtype and device.

        Raises:
            TypeError: if a dtype is not floating-point, or float64 meets another dtype.
            ValueError: if the rank, the channel count or a device is wrong. No buffer has changed then.
        """
        if isinstance(input, torch.fx.Proxy) and (path := input.tracer.path_of_module(self)):
            # Stay one node, as BatchNorm does, so that train() and eval() still work after tracing.
            arguments = (input,) if residual is None else (input, residual)
            return input.tracer.create_proxy("call_module", path, arguments, {})
        return self.normalize(input, residual, self.activation, self.negative_slope)

    def normalize(
        self, input: Tensor, residual: Tensor | None, activation: Activation, negative_slope: float
    ) -> Tensor:
        """`forward`, with another activation than the layer's own."""
        if isinstance(input, Tensor) and input.dim() not in self.ranks:
            layouts = " or ".join(_LAYOUTS[rank] for rank in sorted(self.ranks))
            raise ValueError(f"input must have shape {layouts}, got {tuple(input.shape)}")
        weight, bias, mean_weight, var_weight, running_mean, running_var = _get_tensors(self)
        training = self.training or running_mean is None
        momentum = self.momentum if self.using_moving_average else None
        if not training and self.may_lack_statistics:
            mean_weight, var_weight = initial_mixture.mask_untrained_mixture(
                mean_weight, var_weight, running_mean, running_var
            )
        operands = input, weight, bias, mean_weight, var_weight, residual, running_mean, running_var
        if not (self.is_synchronized or has_torch_function(operands)):  # spares the keyword arguments' repacking
            options = training, momentum, self.eps, activation, negative_slope, self.num_groups, self.unbiased
            return call_switch_norm(operands, (*options, self.using_in, None))
        return switch_norm(
            input, weight, bias, mean_weight, var_weight,
            residual=residual, running_mean=running_mean, running_var=running_var, training=training,
            momentum=momentum, eps=self.eps, activation=activation, negative_slope=negative_slope,
            num_groups=self.num_groups, unbiased=self.unbiased, using_in=self.using_in,
            process_group=self._get_process_group(),
        )  # fmt: skip

    def _get_process_group(self) -> "torch.distributed.ProcessGroup | None":
        return None

    def extra_repr(self) -> str:
        names = ["eps", "momentum", "using_moving_average", "using_bn", "activation"]
        optional = "negative_slope", "num_groups", "unbiased", "affine", "is_frozen"
        names += [name for name in optional if getattr(self, name) != getattr(SwitchNorm, name)]
        return ", ".join([str(self.num_features), *(f"{name}={getattr(self, name)!r}" for name in names)])

    # In half precision a running average stalls, because small updates round away. So the buffers stay
    # float32 through .half(), .bfloat16() and the loading of such a state dict.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, after in list(self.named_buffers(recurse=False)):
            if after.dtype is not get_accumulation_dtype(after.dtype):
                setattr(self, name, before[name].to(after.device, torch.float32))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        # Per-channel tensors have the shape (C,) after conversion, and (1, C, ...) otherwise. Each loads as the other.
        for name in "weight", "bias", *_BUFFERS:
            own, stored = getattr(self, name, None), state_dict.get(prefix + name)
            if own is not None and isinstance(stored, Tensor) and stored.shape != own.shape:
                is_per_channel = stored.numel() == own.numel() and stored.squeeze().dim() <= 1
                state_dict[prefix + name] = stored.reshape(own.shape) if is_per_channel else stored
        if self.source_index is not None:
            initial_mixture.complete_checkpoint(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
        if self.may_lack_statistics:
            self.may_lack_statistics = initial_mixture.are_placeholders(self.running_mean, self.running_var)
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer.to(get_accumulation_dtype(buffer.dtype)))


class SwitchNorm2d(SwitchNorm):
    """Switchable normalization of (N, C, H, W) input.

    Args:
        num_features: the number of channels, C.
        eps: added to the mixed variance.
        momentum: the fraction of the running statistics that a step keeps, the opposite of torch's meaning.
        using_moving_average: False makes the buffers accumulate sums, for a batch average.
        using_bn: False mixes only instance and layer statistics, and keeps no buffers.
        last_gamma: start `weight` at zero, as for the last layer of a residual block.
        activation: "relu", "leaky_relu", "relu6", "hardswish", "silu" or "gelu", fused into both directions.
        negative_slope: of "leaky_relu".
        num_groups: the layer statistics pool each run of C / num_groups channels, as GroupNorm does.
        unbiased: False divides each variance by its count, as torch's layers do, instead of by the count minus 1.
        affine: False freezes `weight` and `bias` at their initial values.
        device, dtype: of the parameters. The buffers are float32, or float64 with such parameters.

    Raises:
        ValueError: if a number is out of range, `num_groups` does not divide C, or `activation` is unknown.
    """

    ranks = (4,)


class SwitchNorm3d(SwitchNorm):
    """Switchable normalization of (N, C, D, H, W) input, with the arguments and errors of `SwitchNorm2d`."""

    ranks = (5,)

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.997, *arguments: bool, **options: Any
    ) -> None:
        super().__init__(num_features, eps, momentum, *arguments, **options)


class SwitchNorm1d(SwitchNorm):
    """Switchable normalization of (N, C) or (N, C, L) input, by layer and batch statistics only.

    It has the arguments and errors of `SwitchNorm2d`. Each variance is the unbiased one of all the values that it
    covers.
    """

    ranks = (2, 3)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.997,
        using_moving_average: bool = True,
        *,
        activation: Activation = None,
        negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
        num_groups: int = 1,
        unbiased: bool = True,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, using_moving_average, activation=activation, negative_slope=negative_slope,
            num_groups=num_groups, unbiased=unbiased, affine=affine, device=device, dtype=dtype,
        )  # fmt: skip


class SwitchNormAct(nn.Sequential):
    """`norm`, `drop` and `act`, in place of one of timm's layers that combine the three."""

    @property
    def weight(self) -> Tensor:
        return self.get_parameter("norm.weight")

    @property
    def bias(self) -> Tensor:
        return self.get_parameter("norm.bias")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        for name in "weight", "bias", *_BUFFERS, "num_batches_tracked":  # where timm's layer has them
            if prefix + name in state_dict:
                state_dict[f"{prefix}norm.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
