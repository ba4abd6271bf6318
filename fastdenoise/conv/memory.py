"""Allocates the kernels' outputs.

malloc gives large blocks back to the system, which clears them again for the next layer: a fifth of a U-Net's
time on a large image. So large outputs reuse the memory of dead ones, of which up to MAX_IDLE_BYTES bytes are kept.
"""

import contextlib
import functools
import mmap
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdenoise._runtime.op import create_default_allocator

MIN_POOLED_BYTES = 4 << 20
MAX_IDLE_BYTES = 512 << 20
_MAX_SIZE_RATIO = 4
_CPU = torch.device("cpu")
# The oldest first. A finalizer can run at any point on any thread, so there is no lock, only atomic list methods.
_idle: list[mmap.mmap] = []


def _acquire_block(size: int) -> mmap.mmap:
    for block in sorted(_idle, key=len):
        if size <= len(block) <= _MAX_SIZE_RATIO * size:
            with contextlib.suppress(ValueError):  # another thread was first
                _idle.remove(block)
                return block
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def _release_block(block: mmap.mmap) -> None:
    if len(block) <= MAX_IDLE_BYTES:
        _idle.append(block)
    while sum(map(len, _idle)) > MAX_IDLE_BYTES:
        del _idle[:1]


def allocate_pooled(shape: Sequence[int], strides: Sequence[int], size: int) -> Tensor:
    """An uninitialized float32 tensor of `size` bytes."""
    block = _acquire_block(size)
    # The storage keeps `view` alive for as long as any tensor uses it.
    view = memoryview(block)[:size]
    weakref.finalize(view, _release_block, block).atexit = False
    storage = torch.frombuffer(view, dtype=torch.float32).untyped_storage()
    return torch.empty(0, dtype=torch.float32, device=_CPU).set_(storage, 0, shape, strides)


def create_allocator(like: Tensor) -> Callable[[], Tensor]:
    if like.nbytes < MIN_POOLED_BYTES:
        return create_default_allocator(like)
    return functools.partial(allocate_pooled, like.shape, like.stride(), like.nbytes)
