"""Lets timm's models take `norm_layer=SwitchNorm2d`.

Its EfficientNets and RegNets look the layer's name up in a table of layers that include an activation, and timm has
no function that adds to it. Importing timm takes seconds, so the entry is added whenever the program imports it.
"""

import importlib.util
import sys
from collections import OrderedDict
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

from fastdenoise.norm.modules import SwitchNorm2d, SwitchNormAct

_TABLE_MODULE = "timm.layers.create_norm_act"


def create_norm_act(
    num_features: int, *, apply_act: bool = True, act_layer: Any = nn.ReLU, act_kwargs: dict[str, Any] | None = None,
    inplace: bool = True, drop_layer: Any = None, **options: Any,
) -> SwitchNormAct:  # fmt: skip
    """Takes the arguments that timm gives to its combined layers. `options` are SwitchNorm2d's."""
    create_act_layer = importlib.import_module("timm.layers").create_act_layer
    act = create_act_layer(act_layer, **{"inplace": inplace, **(act_kwargs or {})}) if apply_act else None
    norm, drop = SwitchNorm2d(num_features, **options).flatten_tensors(), (drop_layer or nn.Identity)()
    return SwitchNormAct(OrderedDict(norm=norm, drop=drop, act=nn.Identity() if act is None else act))


def _add_table_entry(module: ModuleType) -> None:
    """A release of timm without these tables must still import. It then rejects the layer with its own error."""
    vars(module).get("_NORM_TO_NORM_ACT_MAP", {})[SwitchNorm2d.__name__.lower()] = create_norm_act
    vars(module).get("_NORM_ACT_REQUIRES_ARG", set()).add(create_norm_act)


class _ImportObserver:
    """An entry of `sys.meta_path` that removes itself when timm's table is imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _TABLE_MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _TABLE_MODULE:
                _add_table_entry(module)

        spec.loader.exec_module = execute_and_register
        return spec


def register_with_timm() -> None:
    if _TABLE_MODULE in sys.modules:
        _add_table_entry(sys.modules[_TABLE_MODULE])
    else:
        sys.meta_path.insert(0, _ImportObserver())
