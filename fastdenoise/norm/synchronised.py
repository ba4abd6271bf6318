"""The layer whose batch spans several processes."""

import os
from typing import Any

import torch.distributed as dist
from torch import nn

from fastdenoise._checks import check_module
from fastdenoise.norm.checks import check_process_group
from fastdenoise.norm.modules import SwitchNorm, SwitchNorm1d, SwitchNorm2d, SwitchNorm3d


class SyncSwitchNorm(SwitchNorm):
    """Switchable normalization whose batch statistics, in training, cover every process's batch.

    It has the arguments, errors and state dict of `SwitchNorm2d`, and takes input (N, C, ...) with up to three spatial
    axes. Local batches may differ in size or be empty, but every process must run each forward and backward. In a
    program that is not distributed it is the plain layer.

    Args:
        process_group: the processes to join; by default all of them.

    Raises:
        RuntimeError: from a call in training mode, if `WORLD_SIZE` is above 1 and there is no process group.
    """

    is_synchronized = True

    def __init__(self, *arguments: Any, process_group: "dist.ProcessGroup | None" = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        check_process_group(process_group)
        self.process_group = process_group

    def _get_process_group(self) -> "dist.ProcessGroup | None":
        if not self.using_bn or not self.training:
            return None
        if dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD if self.process_group is None else self.process_group
            return group if dist.get_world_size(group) > 1 else None
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise RuntimeError(
                f"SyncSwitchNorm runs in one of {os.environ['WORLD_SIZE']} processes but has no process group: "
                "call torch.distributed.init_process_group() first"
            )
        return None


class SyncSwitchableNorm2d(SyncSwitchNorm):
    """`SyncSwitchNorm` for (N, C, H, W) input, with the positional arguments of the authors' synchronized layer.

    It has the arguments and errors of `SwitchNorm2d`.
    """

    ranks = (4,)

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.9, last_gamma: bool = False, **options: Any
    ) -> None:
        super().__init__(num_features, eps, momentum, last_gamma=last_gamma, **options)


_SYNCHRONIZABLE_TYPES = SwitchNorm, SwitchNorm1d, SwitchNorm2d, SwitchNorm3d, SyncSwitchNorm, SyncSwitchableNorm2d


def convert_sync_switchnorm[Model: nn.Module](model: Model, process_group: "dist.ProcessGroup | None" = None) -> Model:
    """Turns every SwitchNorm layer of `model` into a SyncSwitchNorm, in place, and returns the model.

    Parameters, buffers and hooks stay the same objects, so existing optimizers and state dicts remain valid.

    Args:
        model: any module.
        process_group: the processes to join; by default all of them.

    Raises:
        TypeError: if a layer is a subclass that would lose its own methods. No layer has changed then.
    """
    check_module("model", model)
    check_process_group(process_group)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, SwitchNorm)}
    for name, layer in layers.items():
        if type(layer) not in _SYNCHRONIZABLE_TYPES:
            raise TypeError(f"cannot convert {name or 'the model'}: {type(layer).__name__} would lose its own methods")
    for layer in layers.values():
        vars(layer).update(ranks=layer.ranks, process_group=process_group)
        layer.__class__ = SyncSwitchNorm
    return model
