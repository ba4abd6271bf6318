"""The mining losses as modules. Their settings are plain attributes, which may change between steps."""

from typing import Any

from torch import Tensor, nn

from fastdenoise._checks import check_float_tensor, check_number
from fastdenoise.ohem import checks
from fastdenoise.ohem.constants import Sides
from fastdenoise.ohem.ops import ohem_cross_entropy, patch_ohem_loss


class _MiningLoss(nn.Module):
    _shown: tuple[str, ...]

    def __init__(self, ratio: float, min_kept: int, loss_threshold: float | None) -> None:
        super().__init__()
        checks.validate_rule(ratio, min_kept, loss_threshold)
        self.ratio = ratio
        self.min_kept = min_kept
        self.loss_threshold = loss_threshold

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in ("ratio", "min_kept", "loss_threshold", *self._shown)}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)


class PatchOHEMLoss(_MiningLoss):
    """The mean loss of the hardest patches of (N, C, H, W) or (N, C, D, H, W) input.

    It has the arguments and errors of `functional.patch_ohem_loss`. Each setting is an attribute, which may change
    between steps.
    """

    _shown = ("patch_size", "stride", "loss", "loss_parameter", "nms_iou", "per_image")

    def __init__(
        self,
        patch_size: Sides = 16,
        ratio: float = 0.25,
        *,
        loss: str = "l1",
        loss_parameter: float | Tensor | None = None,
        stride: Sides | None = None,
        min_kept: int = 1,
        loss_threshold: float | None = None,
        nms_iou: float | None = None,
        per_image: bool = False,
    ) -> None:
        super().__init__(ratio, min_kept, loss_threshold)
        has_depth = any(isinstance(sides, (tuple, list)) and len(sides) > 2 for sides in (patch_size, stride))
        checks.validate_window(patch_size, stride, 3 if has_depth else 2)
        checks.validate_loss(loss, loss_parameter)
        checks.check_iou(nms_iou)
        self.patch_size = patch_size
        self.stride = stride
        self.loss = loss
        self.nms_iou = nms_iou
        self.per_image = per_image
        if isinstance(loss_parameter, Tensor):
            self.register_buffer("loss_parameter", loss_parameter)
        else:
            self.loss_parameter = loss_parameter

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        score_offset: Tensor | None = None,
        return_selection: bool = False,
    ) -> Any:
        """Returns a scalar, or a `Selection` with `return_selection`. The arguments are those of `patch_ohem_loss`."""
        return patch_ohem_loss(
            input,
            target,
            self.patch_size,
            self.ratio,
            loss=self.loss,
            loss_parameter=self.loss_parameter,
            stride=self.stride,
            min_kept=self.min_kept,
            loss_threshold=self.loss_threshold,
            nms_iou=self.nms_iou,
            per_image=self.per_image,
            mask=mask,
            score_offset=score_offset,
            return_selection=return_selection,
        )


class OHEMCrossEntropyLoss(_MiningLoss):
    """The mean cross-entropy of the hardest pixels of logits (N, C, ...).

    It has the arguments and errors of `functional.ohem_cross_entropy`. Each setting is an attribute, which may change
    between steps.
    """

    _shown = ("ignore_index", "label_smoothing", "per_image")
    weight: Tensor | None
    # A module that 0.3.0 pickled has neither attribute.
    label_smoothing = 0.0
    per_image = False

    def __init__(
        self,
        *,
        ratio: float = 0.2,
        min_kept: int = 1,
        loss_threshold: float | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        per_image: bool = False,
    ) -> None:
        super().__init__(ratio, min_kept, loss_threshold)
        ignore_index = checks.validate_ignore_index(ignore_index)
        check_number("label_smoothing", label_smoothing, 0.0, 1.0)
        if weight is not None:
            check_float_tensor("weight", weight)
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.per_image = per_image

    def forward(self, input: Tensor, target: Tensor, return_selection: bool = False) -> Any:
        """Returns a scalar, or a `Selection` with `return_selection`. `target` holds class indices (N, ...)."""
        return ohem_cross_entropy(
            input,
            target,
            ratio=self.ratio,
            min_kept=self.min_kept,
            loss_threshold=self.loss_threshold,
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            per_image=self.per_image,
            return_selection=return_selection,
        )
