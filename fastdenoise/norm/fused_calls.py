"""Calls a sequence of modules, and folds each add and activation into the SwitchNorm layer before it.

Every fold is decided at the time of the call. So a hook, a replaced child or a mode that comes later takes effect.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from fastdenoise._torch_internals import is_plain_call
from fastdenoise.norm.constants import DEFAULT_NEGATIVE_SLOPE, Activation
from fastdenoise.norm.modules import SwitchNorm

_ACTIVATIONS: dict[type, Activation] = {
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.ReLU6: "relu6",
    nn.Hardswish: "hardswish",
    nn.SiLU: "silu",
    nn.GELU: "gelu",
}
# By module and class name: the attribute that holds the probability. With 0, or in eval mode, these do nothing.
_DROPOUTS = {
    ("torch.nn.modules.dropout", "Dropout"): "p",
    ("torch.nn.modules.dropout", "Dropout2d"): "p",
    ("torchvision.ops.stochastic_depth", "StochasticDepth"): "p",
    ("timm.layers.drop", "DropPath"): "drop_prob",
    ("timm.layers.drop", "DropBlock2d"): "drop_prob",
}


class Chain:
    """A module that may do nothing but call some of its children in order."""

    def get_chain(self) -> Iterable[nn.Module] | None:
        raise NotImplementedError


def get_drop_probability(module: nn.Module) -> float | None:
    """0 for Identity, and None for a module that is no kind of dropout."""
    kind = type(module)
    if kind is nn.Identity:
        return 0.0
    attribute = _DROPOUTS.get((kind.__module__, kind.__name__))
    return None if attribute is None else getattr(module, attribute)


def get_activation(module: nn.Module) -> Activation:
    activation = _ACTIVATIONS.get(type(module))
    return None if activation == "gelu" and module.approximate != "none" else activation


def is_open_norm(module: nn.Module) -> bool:
    """Whether `module` is a SwitchNorm layer whose output is the normalized value itself."""
    return isinstance(module, SwitchNorm) and type(module).forward is SwitchNorm.forward and module.activation is None


def _flatten(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Expands chains, and leaves out the modules that do nothing."""
    steps: list[nn.Module] = []
    for module in modules:
        if isinstance(module, Chain):
            chain = module.get_chain() if is_plain_call(module) else None
            steps += [module] if chain is None else _flatten(chain)
            continue
        probability = get_drop_probability(module)
        if probability is None or (probability and module.training) or not is_plain_call(module):
            steps.append(module)
    return steps


def _fold(norm: Any, x: Tensor, residual: Tensor | None, later: list[nn.Module]) -> Tensor:
    """Removes the activation from the start of `later`, if there is one to fold."""
    activation = get_activation(later[0]) if later else None
    if activation is None or not is_plain_call(later[0]):
        return norm.normalize(x, residual, None, DEFAULT_NEGATIVE_SLOPE)
    module: Any = later.pop(0)
    negative_slope = module.negative_slope if activation == "leaky_relu" else DEFAULT_NEGATIVE_SLOPE
    return norm.normalize(x, residual, activation, negative_slope)


def _run_steps(x: Any, steps: list[nn.Module]) -> Any:
    while steps:
        module = steps.pop(0)
        x = _fold(module, x, None, steps) if is_open_norm(module) and is_plain_call(module) else module(x)
    return x


def call_chain(x: Any, modules: Iterable[nn.Module]) -> Any:
    return _run_steps(x, _flatten(modules))


def call_residual_chain(
    x: Any, before: Sequence[nn.Module], residual: Any, is_in_place: bool, after: Sequence[nn.Module]
) -> Any:
    """after(before(x) + residual)"""
    steps, later = _flatten(before), _flatten(after)
    norm = steps.pop() if steps and is_open_norm(steps[-1]) and is_plain_call(steps[-1]) else None
    x = _run_steps(x, steps)
    if norm is not None:
        # An add may also broadcast or promote, which the kernels do not.
        if isinstance(residual, Tensor) and residual.shape == x.shape and residual.dtype == x.dtype:
            return _run_steps(_fold(norm, x, residual, later), later)
        x = norm(x)
    return _run_steps(operator.iadd(x, residual) if is_in_place else x + residual, later)
