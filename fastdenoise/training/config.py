"""The options that every recipe takes, and what callbacks receive. Imports no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    import torch

    from fastdenoise.data.datasets import Images


class TrainingMetrics(NamedTuple):
    """What a callback receives for each step. `validation_psnr` is None for a step without validation."""

    step: int
    seconds: float
    loss: float
    validation_psnr: float | None


def _check_positive(name: str, value: float | None, allows_infinity: bool = False) -> None:
    if value is not None and not (value > 0 and (allows_infinity or value < math.inf)):
        raise ValueError(f"{name} must be a positive number, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Training:
    """Training configuration: duration, optimizer, validation, reporting and checkpointing.

    Args:
        steps: the number of steps. On a CPU, this gives the same weights on every run.
        minutes: or the duration. With neither, the recipe chooses.
        seed: determines the initial weights, the crops and the noise.
        device: by default the accelerator, if there is one.
        learning_rate: the peak of the schedule. The default depends on the recipe and the network; with
            `optimizer`, it is the optimizer's own.
        optimizer: a callable from the parameters to an optimizer, such as `torch.optim.AdamW`, or an optimizer.
        gradient_clip_norm: the maximum global L2 norm of the gradients. The default is 1 for a custom network, 1.5 in
            `train_built_in`, and otherwise `math.inf`, which disables clipping.
        validation: held-out images, in any form that the recipe's `images` takes. The weights with the highest
            validation PSNR are returned.
        callbacks: callables that each receive every step's `TrainingMetrics`.
        log_directory: write TensorBoard curves and sample images here. Needs the `tensorboard` extra.
        checkpoint: a file that is rewritten at intervals and on Ctrl-C.
        checkpoint_seconds: that interval.
        resume: continue from `checkpoint`.
        progress_bar: show the loss and the remaining time.

    Raises:
        TypeError: if `optimizer` or a callback is not callable.
        ValueError: if a number is not positive, `steps` and `minutes` are both given, or `resume` finds no checkpoint.
    """

    steps: int | None = None
    minutes: float | None = None
    seed: int = 0
    device: "str | torch.device | None" = None
    learning_rate: float | None = None
    optimizer: "Callable[..., torch.optim.Optimizer] | torch.optim.Optimizer | None" = None
    gradient_clip_norm: float | None = None
    validation: "Images | None" = None
    callbacks: Sequence[Callable[[TrainingMetrics], object]] = ()
    log_directory: str | Path | None = None
    checkpoint: str | Path | None = None
    checkpoint_seconds: float = 60.0
    resume: bool = False
    progress_bar: bool = True

    def __post_init__(self) -> None:
        if self.steps is not None and self.minutes is not None:
            raise ValueError(
                f"steps and minutes are mutually exclusive, got steps={self.steps}, minutes={self.minutes}"
            )
        if self.steps is not None and (not isinstance(self.steps, int) or self.steps < 1):
            raise ValueError(f"steps must be a positive integer, got {self.steps!r}")
        _check_positive("minutes", self.minutes)
        _check_positive("learning_rate", self.learning_rate)
        _check_positive("gradient_clip_norm", self.gradient_clip_norm, allows_infinity=True)
        if not (self.optimizer is None or callable(self.optimizer) or hasattr(self.optimizer, "param_groups")):
            raise TypeError(f"optimizer must be an optimizer or a callable that returns one, got {self.optimizer!r}")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise TypeError(f"callbacks must be a sequence of callables, got {self.callbacks!r}")
        if self.resume and not (self.checkpoint and Path(self.checkpoint).is_file()):
            raise ValueError(f"there is no checkpoint to resume from at {self.checkpoint}")

    def with_default_duration(self, *, steps: int | None = None, minutes: float | None = None) -> Self:
        """These options, with the given duration if they have none."""
        return self if self.steps or self.minutes else replace(self, steps=steps, minutes=minutes)
