"""The optimizers of a run, their default settings and the learning rate schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdenoise.models.serialization import describe_architecture
from fastdenoise.training.config import Training
from fastdenoise.training.muon import Muon, is_muon_parameter
from fastdenoise.training.recipe import Recipe

# Stored in checkpoints.
MUON, ADAM = "muon", "adam"

_WARM_UP_RATIO, _DECAY_RATIO = 0.03, 0.7
# The defaults for a custom network.
_CUSTOM_LEARNING_RATE, _CUSTOM_FAN_IN = 1e-3, 64 * 9
_CUSTOM_WARM_UP_STEPS = 20
_CUSTOM_GRADIENT_CLIP_NORM = 1.0


def compute_schedule_factor(progress: float) -> float:
    return min(0.02 + progress / _WARM_UP_RATIO, 1.0, (1 - progress) / _DECAY_RATIO)


def _compute_max_learning_rate(parameters: list[Tensor]) -> float:
    """Adam moves each weight by about the learning rate, so a layer's output moves in proportion to its fan-in."""
    fan_in = max((math.prod(parameter.shape[1:]) for parameter in parameters), default=1)
    return _CUSTOM_LEARNING_RATE * min(_CUSTOM_FAN_IN / fan_in, 1)


def _create_custom_optimizer(source: Any, parameters: list[Tensor], model: nn.Module) -> Optimizer:
    optimizer = source if isinstance(source, Optimizer) else source(parameters)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must return a torch.optim.Optimizer, got {type(optimizer).__name__}")
    if not set(model.parameters()) >= {parameter for group in optimizer.param_groups for parameter in group["params"]}:
        raise ValueError("optimizer has parameters that are not the trained network's; pass a callable that creates it")
    return optimizer


class OptimizerSet:
    """Muon and Adam for fastdenoise's networks, Adam for a custom one, or the caller's optimizer.

    `stored_name` is the `name` of the run that is being resumed.
    """

    def __init__(self, recipe: Recipe, training: Training, stored_name: str | None = None) -> None:
        self._recipe, self._learning_rate = recipe, training.learning_rate
        self._parameters: list[Tensor] = [p for p in recipe.model.parameters() if p.requires_grad]
        if not self._parameters:
            raise ValueError("the network has no parameters that require a gradient")
        is_custom = not describe_architecture(recipe.model)
        self._max_learning_rate = _compute_max_learning_rate(self._parameters) if is_custom else math.inf
        self._warm_up_steps = _CUSTOM_WARM_UP_STEPS if is_custom else 1
        self._clip_norm = training.gradient_clip_norm or (
            _CUSTOM_GRADIENT_CLIP_NORM if is_custom else recipe.gradient_clip_norm
        )
        if training.optimizer is None:
            self.name = MUON if stored_name == MUON or not is_custom else ADAM
            self.optimizers = self._create_default_optimizers(self.name == MUON and recipe.uses_muon)
        else:
            self.optimizers = [_create_custom_optimizer(training.optimizer, self._parameters, recipe.model)]
            self.name = type(self.optimizers[0]).__name__
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self._initial_rates = [group["lr"] for group in self._groups]
        self._uses_initial_rates = training.optimizer is not None and training.learning_rate is None

    def _create_default_optimizers(self, uses_muon: bool) -> list[Optimizer]:
        inner = [p for p in self._parameters if uses_muon and is_muon_parameter(p)]
        others = [p for p in self._parameters if not (uses_muon and is_muon_parameter(p))]
        adam = torch.optim.Adam([{"params": others}], 0.0, (0.9, 0.99), eps=1e-12, fused=True)
        return [adam, Muon(inner, 0.0)] if inner else [adam]

    def _update_weights(self, learning_rates: list[float]) -> None:
        for group, learning_rate in zip(self._groups, learning_rates, strict=True):
            group["lr"] = learning_rate
        for optimizer in self.optimizers:
            optimizer.step()
        for group, learning_rate in zip(self._groups, self._initial_rates, strict=True):
            group["lr"] = learning_rate  # the caller's optimizer may serve another run

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self, step: int, progress: float) -> None:
        """Clips the gradients and updates the weights."""
        if self._clip_norm < math.inf:
            nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
        factor = min(compute_schedule_factor(progress * self._recipe.round_count % 1), (step + 1) / self._warm_up_steps)
        peak = self._learning_rate or min(self._recipe.learning_rate, self._max_learning_rate)
        self._update_weights([factor * (rate if self._uses_initial_rates else peak) for rate in self._initial_rates])

    def close(self) -> None:
        self.clear_gradients()
        for optimizer in self.optimizers:
            if isinstance(optimizer, Muon):
                optimizer.release_parameters()

    def allocate_state(self) -> None:
        """Makes each optimizer create its state, by a step with zero gradients and a learning rate of zero."""
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        self._update_weights([0.0] * len(self._groups))
