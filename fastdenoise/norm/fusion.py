"""Makes a model fold the add and the activation after each SwitchNorm layer into that layer.

No layer changes. The module that calls the layer gets a subclass of its class, whose `forward` goes through
`fused_calls`, and falls back to the original wherever that might differ.
"""

import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastdenoise._checks import check_module
from fastdenoise._torch_internals import is_plain_call
from fastdenoise.norm.block_tracing import Program, trace_block
from fastdenoise.norm.fused_calls import Chain, call_chain, get_activation, get_drop_probability, is_open_norm
from fastdenoise.norm.modules import SwitchNorm
from fastdenoise.norm.reporting import format_layers


class _FusedModule(Chain):
    original_class: Any
    fused_program: Program | None = None  # None in a Sequential

    def get_chain(self: Any) -> Iterable[nn.Module] | None:
        if (program := self.fused_program) is None:
            return list(self) if isinstance(self, nn.Sequential) else None
        if not (program.is_chain and program.is_valid(self)):
            return None
        (names,) = program.runs
        return [getattr(self, name) for name in names]

    # A pickle holds the original class and no generated code, so it outlives a change of either library.

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self.original_class.__getstate__(self)
        return create_fused_module, (self.original_class,), {**state, "fused_program": None}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.original_class.__setstate__(self, state)
        self.fused_program = trace_block(self, self.original_class.forward)


@functools.cache
def _create_fused_class(original_class: Any) -> Any:
    original_forward, is_sequential = original_class.forward, original_class.forward is nn.Sequential.forward

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        # torch.fx and export should see each child's call.
        is_plain = len(arguments) == 1 and not options and isinstance(arguments[0], Tensor)
        if is_plain and not torch.compiler.is_exporting() and not torch.jit.is_tracing():
            if is_sequential:
                return call_chain(arguments[0], list(self))
            if self.fused_program is not None and self.fused_program.is_valid(self):
                return self.fused_program.forward(self, arguments[0])
        return original_forward(self, *arguments, **options)

    members = {"forward": functools.wraps(original_forward)(forward), "original_class": original_class}
    return type(original_class.__name__, (_FusedModule, original_class), members)


def create_fused_module(original_class: Any) -> nn.Module:
    """An empty instance. Pickled models refer to this function by name."""
    fused_class = _create_fused_class(original_class)
    return fused_class.__new__(fused_class)


class _Analysis:
    """Finds the modules to fuse, and the layers that stay unfused. It changes nothing."""

    def __init__(self, model: nn.Module) -> None:
        self.programs: dict[nn.Module, Program | None] = {}
        self.reasons: dict[nn.Module, str] = {}
        self._visited: set[nn.Module] = set()
        self._visit(model)

    def _visit(self, module: nn.Module) -> None:
        if module in self._visited:
            return
        self._visited.add(module)
        for child in module.children():
            self._visit(child)
        open_norms = [norm for child in module.children() if (norm := self._find_last_norm(child)) is not None]
        if not open_norms:
            return
        forward = getattr(module, "original_class", type(module)).forward
        if forward is nn.Sequential.forward:
            self.programs[module], runs = None, [list(module._modules)]
        elif program := trace_block(module, forward):
            self.programs[module], runs = program, list(map(list, program.runs))
        else:
            reason = f"the forward of {type(module).__name__} cannot be analyzed"
            return self.reasons.update(dict.fromkeys(open_norms, reason))
        for names in runs:
            self._check_run([leaf for name in names for leaf in self._expand(getattr(module, name))])
        return None

    def _expand(self, module: nn.Module) -> Iterator[nn.Module]:
        if module in self.programs and ((program := self.programs[module]) is None or program.is_chain):
            for name in module._modules if program is None else itertools.chain(*program.runs):
                yield from self._expand(getattr(module, name))
        elif get_drop_probability(module) != 0 or not is_plain_call(module):
            yield module

    def _find_last_norm(self, module: nn.Module) -> nn.Module | None:
        """The layer whose normalized value `module` returns, at least in eval mode."""
        layers = [layer for layer in self._expand(module) if get_drop_probability(layer) is None]
        return layers[-1] if layers and is_open_norm(layers[-1]) else None

    def _check_run(self, layers: list[nn.Module]) -> None:
        for norm, following in itertools.pairwise(layers):
            if not is_open_norm(norm):
                continue
            if get_drop_probability(following):
                self.reasons[norm] = f"{type(following).__name__} follows, so they fold only in eval mode"
            elif get_activation(following) is not None or get_drop_probability(following) == 0:
                if not (is_plain_call(norm) and is_plain_call(following)):
                    self.reasons[norm] = "a hook needs the intermediate value, for as long as it is registered"
            elif "activation" in type(following).__module__:
                self.reasons[norm] = f"{following} is not a fused activation"


def fuse_activations[Model: nn.Module](model: Model) -> Model:
    """Folds the add and the activation that follow each SwitchNorm layer into it, in place, and returns the model.

    It covers `nn.Sequential`, and the ResNets, RegNets, MobileNets and EfficientNets of torchvision and timm. Values,
    state-dict keys and parameters stay the same. A layer with a hook runs unfused for as long as it has the hook. One
    warning names the layers that stay unfused, with the reason.

    Args:
        model: any module with SwitchNorm layers.

    Raises:
        ValueError: if `model` has no SwitchNorm layer.
    """
    check_module("model", model)
    if not any(isinstance(module, SwitchNorm) for module in model.modules()):
        raise ValueError(f"{type(model).__name__} has no SwitchNorm layer: call convert_normalization() first")
    analysis = _Analysis(model)
    classes = {
        module: type(module) if isinstance(module, _FusedModule) else _create_fused_class(cast(Any, type(module)))
        for module in analysis.programs
    }
    if reasons := {name: analysis.reasons[layer] for name, layer in model.named_modules() if layer in analysis.reasons}:
        warnings.warn(f"these layers stay unfused:{format_layers(reasons)}", stacklevel=2)
    for module, program in analysis.programs.items():
        module.__class__ = classes[module]
        vars(module)["fused_program"] = program
    return model
