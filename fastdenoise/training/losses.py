"""The training losses: Noise2Noise's, and the one for images whose noise levels differ widely."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fastdenoise.functional as FD
from fastdenoise._checks import check_number
from fastdenoise.devices import get_module_on_device
from fastdenoise.ohem import PatchOHEMLoss
from fastdenoise.ohem.constants import LOSSES

# With a lower floor the clean images dominate, and the network learns to leave doubtful noise alone.
ERROR_FLOOR = 7e-5

_PATCH_SIZE = 16
# The L0 loss is (|d| + 1e-8)^exponent. On images this much smaller, the 1e-8 counts as 0.02; otherwise the few
# pixels with almost no error make up the whole gradient.
_L0_SCALE = 5e-7
_L0_ANNEALING_RATIO, _L0_FINAL_EXPONENT = 0.4, 0.05


def compute_log_error(result: Tensor, clean: Tensor, floor: Tensor | float) -> Tensor:
    """The mean of each square image's log squared error, so that a decibel counts the same at every noise level."""
    return (FD.patch_loss(result, clean, result.shape[-1], loss="l2") + floor).log().mean()


class NamedLoss:
    """One of `LOSSES`, on the hardest `ohem` of each image's patches. A second target, if given, ranks them."""

    def __init__(self, name: str, ohem: float | None) -> None:
        if name not in LOSSES:
            raise ValueError(f"loss must be one of {', '.join(LOSSES)}, or a callable, got {name!r}")
        if ohem is not None:
            check_number("ohem", ohem, 0.01, 1.0)
        self.name, self.ohem = name, ohem

    def __call__(self, result: Tensor, targets: list[Tensor], masks: list[Tensor | None], progress: float) -> Tensor:
        options: dict[str, Any] = {"loss": self.name}
        if self.name == "l0":
            exponent = max(2 - progress * (2 / _L0_ANNEALING_RATIO), _L0_FINAL_EXPONENT)
            options["loss_parameter"] = exponent
            result, targets = result * _L0_SCALE, [target * _L0_SCALE for target in targets]
        offset = None
        if len(targets) > 1:
            own, ranking = (
                FD.patch_loss(result.detach(), target, _PATCH_SIZE, mask=mask, **options)
                for target, mask in zip(targets, masks, strict=True)
            )
            offset = own - ranking
        # Within each image, or mining would only find the images with the most noise.
        options |= {"per_image": True, "mask": masks[0], "score_offset": offset}
        loss = FD.patch_ohem_loss(result, targets[0], _PATCH_SIZE, self.ohem or 1.0, **options)
        # The divisor keeps the gradient's magnitude constant while the exponent falls.
        return loss / (exponent * _L0_SCALE**exponent) if self.name == "l0" else loss


class CustomLoss:
    """A callable from (result, target) to a loss, which is averaged if it is not a scalar."""

    ohem = None

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.name = function.__name__ if inspect.isroutine(function) else type(function).__name__
        self._function = get_module_on_device(function, device)

    def __call__(self, result: Tensor, targets: list[Tensor], masks: list[Tensor | None], progress: float) -> Tensor:
        result, (target,), (mask,) = result.float(), targets, masks
        if isinstance(self._function, PatchOHEMLoss):
            return self._function(result, target, mask)
        # Where the target is missing, the result stands in for it, and gets no gradient.
        if mask is not None:
            result, target = result.where(mask, result.detach()), target.where(mask, result.detach())
        loss = self._function(result, target)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ValueError(f"loss must return a tensor that depends on the network's result, got {loss!r:.80}")
        return loss.mean()


def create_loss(loss: str | Callable[..., Tensor], ohem: float | None, device: torch.device) -> NamedLoss | CustomLoss:
    if not callable(loss):
        return NamedLoss(loss, ohem)
    if ohem is not None:
        raise ValueError(f"ohem applies only to a named loss, got ohem={ohem} and a callable; use PatchOHEMLoss")
    return CustomLoss(loss, device)
