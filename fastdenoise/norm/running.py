"""The update of the running statistics."""

import torch
from torch import Tensor


def compute_update_weights(momentum: float | None) -> tuple[float, float, float]:
    """The weights of the running value, the batch's value and, for the variance, the batch's squared mean."""
    return (1.0, 1.0, 1.0) if momentum is None else (momentum, 1.0 - momentum, 0.0)


def update_running_statistics(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    var: Tensor,
    momentum: float | None,
    where: Tensor | None = None,
) -> None:
    """Updates the buffers, if there are any. `where` decides that on the device."""
    if running_mean is None or running_var is None:
        return
    running_weight, batch_weight, squared_mean_weight = compute_update_weights(momentum)
    mean, var = mean.detach().reshape(running_mean.shape), var.detach().reshape(running_var.shape)
    increments = batch_weight * mean, batch_weight * var + squared_mean_weight * mean * mean
    for buffer, increment in zip((running_mean, running_var), increments, strict=True):
        updated = running_weight * buffer + increment
        buffer.copy_(updated if where is None else torch.where(where, updated, buffer))
