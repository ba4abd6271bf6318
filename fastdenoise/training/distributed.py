"""The processes of one run: several under torchrun, otherwise one."""

import atexit
import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from fastdenoise.devices import resolve_device


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def resolve_local_device(name: str | torch.device | None) -> torch.device:
    """`resolve_device`, with this process's device index under torchrun."""
    device = resolve_device(name)
    if device.type == "cpu" or device.index is not None:
        return device
    return resolve_device(f"{device.type}:{os.environ.get('LOCAL_RANK', torch.accelerator.current_device_index())}")


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Makes `device` current and initializes torchrun's process group, unless the caller has."""
    with contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index):
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            # Not after this run: a second group would find the first one's keys in torchrun's store, and hang.
            atexit.register(_destroy_process_group)
        yield


def all_reduce_max(values: list[float], device: torch.device) -> list[float]:
    """Each value's maximum over the processes, so that all of them take the same decisions."""
    if get_world_size() == 1:
        return values
    shared = torch.tensor(values, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()
