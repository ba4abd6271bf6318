"""Batch statistics over several processes, with one collective each way and no host synchronization."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastdenoise._torch_internals import get_process_group
from fastdenoise.norm.constants import BATCH_POOLING, Pooling
from fastdenoise.norm.running import update_running_statistics


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=get_process_group(group))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


class Pooled(NamedTuple):
    mean: Tensor
    var: Tensor
    size: Tensor
    degrees: Tensor


def pool_ranks(mean: Tensor, spread: Tensor, plane_count: int, pooling: Pooling, group: str) -> Pooled:
    """Joins each rank's per-channel mean and undivided variance, weighting ranks by their sizes."""
    process_group = get_process_group(group)
    channel_count = mean.numel()
    table = mean.new_zeros(process_group.size(), 2 * channel_count + 1)
    own = [mean.flatten(), spread.flatten(), mean.new_full((1,), plane_count * pooling.unit)]
    table[process_group.rank()] = torch.cat(own)
    means, spreads, counts = _SumOverRanks.apply(table, group).split([channel_count, channel_count, 1], dim=1)
    counts = counts.detach()
    count = counts.sum()
    pivot = means.detach().index_select(0, counts.argmax(0))  # keeps a constant's mean exact
    joined_mean = pivot + (counts * (means - pivot)).sum(0) / count.clamp(min=1)
    degrees = (count - pooling.correction).clamp(min=1)
    joined_var = (spreads + counts * (means - joined_mean).square()).sum(0) / degrees
    return Pooled(joined_mean.view_as(mean), joined_var.view_as(mean), count, degrees)


def exchange_statistics(
    statistics: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float | None,
    plane_count: int,
    channel_count: int,
    pooling: Pooling,
    group: str,
) -> None:
    """Replaces this rank's batch statistics and pooling, in the kernels' buffer, with the joined batch's."""
    mean, var = statistics[: 2 * channel_count].view(2, channel_count)
    pooled = pool_ranks(mean, var, plane_count, pooling, group)
    mean.copy_(pooled.mean)
    var.copy_(pooled.var)
    weights = [pooling.unit / pooled.size, pooling.within / pooled.degrees, pooling.unit / pooled.degrees]
    torch.stack(weights, out=statistics[BATCH_POOLING])
    update_running_statistics(running_mean, running_var, mean, var, momentum, pooled.size > 0)


def exchange_totals(totals: Tensor, channel_count: int, group: str) -> None:
    dist.all_reduce(totals[: 2 * channel_count], group=get_process_group(group))
