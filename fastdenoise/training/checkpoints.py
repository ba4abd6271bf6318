"""Checkpoints: model files that also hold the state of the recipe, the optimizers and validation."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastdenoise.models import serialization
from fastdenoise.training.config import Training
from fastdenoise.training.optimizers import MUON, OptimizerSet
from fastdenoise.training.recipe import Recipe

_RECIPE_PREFIX, _OPTIMIZER_PREFIX, _BEST_PREFIX = (
    f"{serialization.TRAINING_PREFIX}{name}/" for name in ("recipe", "optimiser", "best")
)
# The settings of a run whose checkpoint does not name them, as those of 0.3.0 do not.
_IMPLICIT_SETTINGS = {"optimizer": MUON, "mosaic": "none"}
_CHANGE_DESCRIPTIONS = {"image checksum": "the images differ"}


@dataclass
class TrainerState:
    step: int = 0
    seconds: float = 0.0
    best_weights: dict[str, Tensor] | None = None


def read_run_settings(training: Training) -> dict[str, Any]:
    """The settings of the run that `training` resumes, or {} for a new run."""
    if not (training.resume and training.checkpoint):
        return {}
    header = serialization.read_header(Path(training.checkpoint))
    if not isinstance(header.get("run"), dict):
        raise ValueError(f"{training.checkpoint} is a finished model, not a checkpoint")
    return _IMPLICIT_SETTINGS | header["run"]


def check_run_settings(path: Path, stored: dict[str, Any], current: dict[str, Any]) -> None:
    if changes := list(_describe_changes(stored, json.loads(json.dumps(current)))):
        raise ValueError(f"{path} is from a run with other settings: {'; '.join(changes)}")


def _describe_changes(stored: dict[str, Any], current: dict[str, Any]) -> Iterator[str]:
    """Compares the settings that both runs have."""
    for name, value in current.items():
        if isinstance(value, dict) and isinstance(stored.get(name), dict):
            yield from _describe_changes(stored[name], value)
        elif stored.get(name, value) != value:
            yield _CHANGE_DESCRIPTIONS.get(name, f"{name} was {stored[name]}, not {value}")


def _iterate_parameter_states(optimizers: OptimizerSet) -> Iterator[tuple[str, Optimizer, Tensor]]:
    """Yields the prefix of the stored names of each parameter's state."""
    for optimizer_index, optimizer in enumerate(optimizers.optimizers):
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            if optimizer.state.get(parameter):
                yield f"{_OPTIMIZER_PREFIX}{optimizer_index}/{index}/", optimizer, parameter


def _add_prefix(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}


def _select_prefix(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def save_checkpoint(
    path: Path, recipe: Recipe, optimizers: OptimizerSet, state: TrainerState, settings: dict[str, Any]
) -> None:
    values = dict(recipe.model.state_dict()) | _add_prefix(_RECIPE_PREFIX, recipe.get_state())
    values |= _add_prefix(_BEST_PREFIX, state.best_weights or {})
    for prefix, optimizer, parameter in _iterate_parameter_states(optimizers):
        values |= _add_prefix(prefix, optimizer.state[parameter])
    header = {
        **serialization.describe_architecture(recipe.model),
        "run": settings,
        "position": {"step": state.step, "seconds": state.seconds},
        "scalars": {name: value for name, value in values.items() if not isinstance(value, Tensor)},
    }
    for name, value in header["scalars"].items():
        if not isinstance(value, (int, float, str, type(None))):
            raise ValueError(f"a checkpoint holds only tensors and scalars, but {name} is a {type(value).__name__}")
    serialization.write_file(path, {name: value for name, value in values.items() if isinstance(value, Tensor)}, header)


def _check_values(stored: dict[str, Any], expected: dict[str, Any]) -> None:
    """Fused optimizers do not check their state, and would write out of bounds."""
    if missing := expected.keys() - stored.keys():
        raise ValueError(f"{min(missing)} is missing")
    if unexpected := stored.keys() - expected.keys():
        raise ValueError(f"{min(unexpected)} is unexpected")
    for name, value in stored.items():
        actual, required = (
            f"a tensor of shape {tuple(x.shape)}" if isinstance(x, Tensor) else "a scalar"
            for x in (value, expected[name])
        )
        if actual != required:
            raise ValueError(f"{name} must be {required}, got {actual}")
        if isinstance(value, Tensor) and value.is_floating_point() != expected[name].is_floating_point():
            raise ValueError(f"{name} must have dtype {expected[name].dtype}, got {value.dtype}")
        # A buffer, such as an attention mask, may hold infinities by design.
        if isinstance(value, Tensor) and not value.isfinite().all() and expected[name].isfinite().all():
            raise ValueError(f"{name} is not finite")
        is_unsigned = name.startswith(_OPTIMIZER_PREFIX) and name.endswith(("/step", "/exp_avg_sq"))
        if is_unsigned and (torch.as_tensor(value) < 0).any():
            raise ValueError(f"{name} is negative")


def _describe_optimizer_state(values: dict[str, Any], recipe: Recipe, optimizers: OptimizerSet) -> dict[str, Any]:
    """The state that a valid checkpoint with these values has."""
    optimizers.allocate_state()
    stored_prefixes = {name[: name.rfind("/") + 1] for name in values if name.startswith(_OPTIMIZER_PREFIX)}
    # A parameter that has not had a gradient has no state.
    may_have_unused = recipe.trains_in_stages or not serialization.describe_architecture(recipe.model)
    expected: dict[str, Any] = {}
    for prefix, optimizer, parameter in _iterate_parameter_states(optimizers):
        if stored_prefixes and may_have_unused and prefix not in stored_prefixes:
            del optimizer.state[parameter]
        else:
            expected |= _add_prefix(prefix, optimizer.state[parameter])
    return expected


def load_checkpoint(path: Path, recipe: Recipe, optimizers: OptimizerSet) -> TrainerState:
    """Validates everything before it changes a weight."""
    tensors, header = serialization.read_file(path)
    weights = recipe.model.state_dict()
    try:
        values = tensors | header.get("scalars", {})
        state = TrainerState(header["position"]["step"], header["position"]["seconds"])
        if not (isinstance(state.step, int) and state.step >= 0 and state.seconds >= 0):
            raise ValueError(f"position must be non-negative, got {header['position']}")
        state.best_weights = _select_prefix(_BEST_PREFIX, values) or None
        expected = dict(weights) | _add_prefix(_RECIPE_PREFIX, recipe.get_state())
        expected |= _add_prefix(_BEST_PREFIX, weights if state.best_weights else {})
        if state.step:
            expected |= _describe_optimizer_state(values, recipe, optimizers)
        else:
            values = {name: value for name, value in values.items() if not name.startswith(_OPTIMIZER_PREFIX)}
        _check_values(values, expected)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt or does not match the network: {error}") from None

    recipe.model.load_state_dict({name: values[name] for name in weights})
    recipe.load_state(_select_prefix(_RECIPE_PREFIX, values))
    for prefix, optimizer, parameter in _iterate_parameter_states(optimizers) if state.step else ():
        # In place, which keeps the device and the memory layout that the optimizer chose.
        for name, value in optimizer.state[parameter].items():
            stored = values[prefix + name]
            optimizer.state[parameter][name] = value.copy_(stored) if isinstance(value, Tensor) else stored
    return state
