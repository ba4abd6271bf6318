"""The interface between the trainer and a training method."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastdenoise.data.datasets import Images
from fastdenoise.data.loading import Pair


class Recipe(nn.Module):
    """A network and its training method."""

    method_name: str
    """Stored in checkpoints."""
    model: nn.Module
    settings: dict[str, Any]
    """JSON values that must be the same when a run is resumed. The keys are stored in checkpoints."""
    learning_rate: float
    gradient_clip_norm = math.inf
    """The default for fastdenoise's own networks."""
    uses_muon = True
    """Train the inner convolutions of fastdenoise's own networks with Muon."""
    round_count = 1
    """The number of cycles of the learning rate schedule."""
    trains_in_stages = False
    """Some steps leave some of the model's parameters unused."""
    allows_bfloat16 = False
    """Use autocast on a GPU. It rounds the network's input to steps of up to 1/512, which suits only 8-bit data."""
    error_floor = 1e-12
    """Added to mean squared errors when the final weights are compared with the initial ones."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def prepare(self, step: int, progress: float) -> None:
        """Runs before each step, for work that takes no gradient. Ctrl-C may interrupt it."""

    def forward(self, progress: float) -> Tensor:
        """The loss on a new batch. `progress` rises from 0 to 1 over the run."""
        raise NotImplementedError

    def predict(self, source: Tensor) -> Tensor:
        return self.model(source)

    def sample_training_pairs(self) -> list[Pair]:
        """A few batches like those of training, on which to score the model. Empty if it is not a denoiser."""
        return []

    def sample_validation_pairs(self, images: Images) -> list[Pair]:
        raise ValueError("validation is supported only by train_noise2noise and train_smsda")

    def get_state(self) -> dict[str, Tensor]:
        """What a checkpoint holds besides the model and the optimizers. The keys are stored."""
        return {}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """`state` has the keys and shapes of `get_state`."""
