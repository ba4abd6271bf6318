"""Mining over any unreduced loss: the public function, its private ops and their autograd."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdenoise._checks import check_broadcasts, check_float_tensor, get_accumulation_dtype
from fastdenoise._runtime.entry_points import Bound, bind_converted, create_entry_point, overridable
from fastdenoise._runtime.layouts import get_dense_order, get_memory_order, is_channels_last
from fastdenoise._runtime.op import Op
from fastdenoise._runtime.plan import Plan, PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.backends import get_launcher_module
from fastdenoise.ohem import checks, reference
from fastdenoise.ohem import constants as types
from fastdenoise.ohem.fused import create_mining_functions, create_selection, plan_selection, select_mining_backend
from fastdenoise.ohem.ops import Selection


@overridable
def ohem_loss(
    losses: Tensor,
    ratio: float = 0.25,
    *,
    min_kept: int = 1,
    loss_threshold: float | None = None,
    mask: Tensor | None = None,
    per_image: bool = False,
    score_offset: Tensor | None = None,
    return_selection: bool = False,
) -> Any:
    """The mean of the hardest values of any unreduced loss.

    Of V valid values it keeps k = min(V, max(ceil(ratio * V), min_kept, #{loss > loss_threshold})), by descending
    score, with ties going to the lower index. A NaN score is always kept. With nothing valid the loss is 0, with zero
    gradients.

    Args:
        losses: floating-point, of any shape. Each element is a candidate.
        ratio: the fraction of the candidates to keep, in (0, 1].
        min_kept: keep at least this many.
        loss_threshold: keep at least as many as have a loss above this.
        mask: bool, True where valid; broadcasts to `losses`.
        per_image: choose k for each index of the first axis. The mean is over all kept values.
        score_offset: subtracted from the losses for ranking only; broadcasts to `losses`.
        return_selection: return `Selection(loss, kept, scores)`, whose last two have the shape of `losses`.

    Returns:
        A scalar in float32, or float64 for float64 input; or a `Selection`.

    Raises:
        TypeError: if a tensor has an unsupported dtype, or an option the wrong type.
        ValueError: if a shape, device or number is invalid, or a tensor that gets no gradient requires one.
    """
    options = ratio, min_kept, loss_threshold, per_image, return_selection
    result = _call_ohem_loss((losses, score_offset, mask), options)
    return Selection(*result) if return_selection else result


def _convert_operands(losses: Tensor, score_offset: Tensor | None, mask: Tensor | None) -> tuple[Any, ...]:
    """The fields of `LossOperands`."""
    losses = losses.to(get_accumulation_dtype(losses.dtype))
    return losses, None if score_offset is None else losses.detach() - score_offset.to(losses.dtype), mask


def _bind_ohem_loss(
    losses: Tensor, score_offset: Any, mask: Any,
    ratio: float, min_kept: int, loss_threshold: float | None, per_image: bool, return_selection: bool,
    requested: str | None,
) -> Bound:  # fmt: skip
    def bind(operands: Sequence[Any]) -> Bound:
        if settings.backend == "reference":
            mine: Bound = functools.partial(reference.mine_losses, settings=settings)
        elif return_selection:
            mine = mine_losses.bind(operands, settings, LossSelectionFunction, "loss", "kept")
        else:
            return mine_losses.bind(operands, settings, LossMiningFunction, "loss")

        def mine_with_scores(losses: Tensor, scores: Tensor | None, mask: Tensor | None) -> tuple[Tensor, ...]:
            return *mine(losses, scores, mask), losses.detach().clone() if scores is None else scores

        return mine_with_scores if return_selection else lambda *operands: mine(*operands)[0]

    check_float_tensor("losses", losses)
    rule = checks.validate_rule(ratio, min_kept, loss_threshold)
    if per_image and losses.dim() == 0:
        raise ValueError("per_image needs losses with a batch axis, got shape ()")
    if mask is not None:
        checks.check_mask(mask, losses)
    if score_offset is not None:
        checks.check_constant("score_offset", score_offset, losses)
        check_broadcasts("score_offset", score_offset, losses.shape)
    operands = losses, score_offset, mask
    backend = select_mining_backend("ohem_loss", operands, requested, losses.numel())
    settings = types.LossSettings(backend, *rule, bool(per_image))
    return bind_converted(_convert_operands, operands, bind)


_call_ohem_loss = create_entry_point(_bind_ohem_loss)


def _create_mined_losses(operands: types.LossOperands[Tensor], _: Any) -> types.MinedLosses[Tensor]:
    return types.MinedLosses(*create_selection(operands.losses))


def _plan_loss_mining(
    builder: PlanBuilder,
    operands: types.LossOperands[TensorSpec],
    results: types.MinedLosses[TensorSpec],
    settings: types.LossSettings,
) -> None:
    # Ties go by the logical index, so the kernels need the logical order.
    losses, mask = builder.make_dense(operands.losses), operands.mask and operands.mask.expand(operands.losses.shape)
    plan_selection(
        builder, (losses, builder.make_dense(operands.scores) or losses, builder.make_dense(mask)), results, settings
    )


def _create_loss_gradients(
    operands: types.LossBackwardOperands[Tensor], settings: types.LossBackwardSettings
) -> types.LossGradients[Tensor]:
    kept = operands.kept
    order = get_dense_order(kept.dim(), settings.is_channels_last)
    return types.LossGradients(
        torch.empty_permuted(kept.shape, order, dtype=operands.kept_count.dtype, device=kept.device)
    )


def _plan_loss_gradients(
    builder: PlanBuilder,
    operands: types.LossBackwardOperands[TensorSpec],
    gradients: types.LossGradients[TensorSpec],
    settings: types.LossBackwardSettings,
) -> None:
    order = get_memory_order(gradients.grad_losses) if settings.is_channels_last else None
    operands = operands._replace(kept=builder.make_dense(operands.kept, order))
    get_launcher_module("ohem", settings.backend).plan_loss_gradients(builder, operands, gradients.grad_losses)


mine_losses = Op(
    "mine_losses", (types.LossOperands, types.LossSettings, types.MinedLosses), _create_mined_losses, _plan_loss_mining
)
loss_gradients = Op(
    "loss_gradients",
    (types.LossBackwardOperands, types.LossBackwardSettings, types.LossGradients),
    _create_loss_gradients,
    _plan_loss_gradients,
)


def _mine_and_save(ctx: Any, plan: Plan, losses: Tensor, others: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    loss, kept, kept_count = plan.run(losses, *others)
    ctx.save_for_backward(kept, kept_count)
    ctx.settings = plan.settings.backend, losses.dim() > 2 and bool(is_channels_last(losses))
    return loss, kept


def _compute_gradients(ctx: Any, grad_output: Tensor) -> Any:
    kept, kept_count = ctx.saved_tensors
    if torch.is_grad_enabled():
        return (torch.where(kept, grad_output / kept_count.clamp(min=1), 0),)
    return loss_gradients((kept, kept_count, grad_output), ctx.settings)


LossMiningFunction, LossSelectionFunction = create_mining_functions("Loss", 1, _mine_and_save, _compute_gradients)
