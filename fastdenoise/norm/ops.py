"""The public function."""

import functools
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastdenoise._runtime.entry_points import Bound, create_entry_point, overridable, select_backend
from fastdenoise._torch_internals import get_process_group_name
from fastdenoise.norm import checks, fused, reference
from fastdenoise.norm.constants import DEFAULT_NEGATIVE_SLOPE, INSTANCE_LAYER, Activation, Settings

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_MAX_TRACED_SIZE = 1 << 15


@overridable
def switch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean_weight: Tensor,
    var_weight: Tensor,
    *,
    residual: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = True,
    momentum: float | None = 0.9,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = DEFAULT_NEGATIVE_SLOPE,
    num_groups: int = 1,
    unbiased: bool = True,
    using_in: bool | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """Normalizes by a learned mixture of instance (IN), layer (LN) and batch (BN) statistics.

    Args:
        input: (N, C, ...), with any number of spatial axes.
        weight, bias: C values each, in any shape.
        mean_weight, var_weight: logits of the mixture: [IN, LN, BN], or [IN, LN] to leave the batch out.
        residual: added before the activation, in the same pass. It has the input's shape, dtype and device.
        running_mean, running_var: C contiguous values each, float32 (float64 for float64 input).
            Updated in place in training; they stand in for the batch statistics otherwise.
        training: use the batch's statistics, and update the buffers.
        momentum: running = momentum · running + (1 − momentum) · batch, the opposite of torch's meaning.
            With None the buffers accumulate Σ mean and Σ (mean² + var), for a batch average.
        eps: added to the mixed variance.
        activation: "relu", "leaky_relu", "relu6", "hardswish", "silu" or "gelu", applied in the same pass.
        negative_slope: of "leaky_relu".
        num_groups: the layer statistics pool each run of C / num_groups channels, as GroupNorm does.
        unbiased: False divides each variance by its count, as torch's layers do, instead of by the count minus 1.
        using_in: False gives SwitchNorm1d's form: logits [LN, BN], each variance the unbiased one of all
            its values. The default is False for (N, C) input and True otherwise.
        process_group: in training, take the batch statistics over this group's joined batches.

    Returns:
        A tensor with the input's shape, dtype and memory format.

    Raises:
        TypeError: if a dtype is not floating-point, the parameters' dtypes differ, or float64 meets another dtype.
        ValueError: if a shape, device or number is invalid, or `training` is False and the buffers are missing.
            No buffer has changed then.
    """
    group = None
    if process_group is not None:
        checks.check_process_group(process_group)
        group = get_process_group_name(process_group)
    return call_switch_norm(
        (input, weight, bias, mean_weight, var_weight, residual, running_mean, running_var),
        (training, momentum, eps, activation, negative_slope, num_groups, unbiased, using_in, group),
    )


def _bind_switch_norm(
    input: Tensor, weight: Tensor, bias: Tensor, mean_weight: Tensor, var_weight: Tensor,
    residual: Tensor | None, running_mean: Any, running_var: Any,
    training: bool, momentum: float | None, eps: float, activation: Activation, negative_slope: float,
    num_groups: int, unbiased: bool, using_in: bool | None, group: str | None, requested: str | None,
) -> Bound:  # fmt: skip
    mixture = checks.validate_mixture(input, weight, bias, mean_weight, var_weight, using_in)
    uses_batch_statistics = bool(training) and mixture != INSTANCE_LAYER
    checks.check_buffers(input, running_mean, running_var, mixture, uses_batch_statistics)
    checks.check_settings(eps, momentum, activation, negative_slope)
    checks.check_residual(residual, input)
    group_count = checks.validate_group_count(num_groups, weight.numel())
    operands = input, weight, bias, mean_weight, var_weight, residual, running_mean, running_var
    group = group if uses_batch_statistics else None
    # Every rank must take the same path through the collectives, whatever its batch size.
    backend = select_backend("switch_norm", operands, requested, _MAX_TRACED_SIZE if group is None else -1)
    settings = Settings(
        mixture, uses_batch_statistics, activation, float(negative_slope), group_count, 1 if unbiased else 0,
        eps, momentum, group, backend,
    )  # fmt: skip
    if backend == "reference":
        return functools.partial(reference.switch_norm, settings=settings)
    op = fused.updating_forward if uses_batch_statistics and running_mean is not None else fused.forward
    return op.bind(operands, settings, fused.SwitchNormFunction, "output")


call_switch_norm = create_entry_point(_bind_switch_norm)
