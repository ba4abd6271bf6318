"""Draws the 64-bit key of a noise call: the number that `torch.randint(2**63 - 1, (1,))` would give."""

import functools
import threading
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from fastdenoise import _native, _torch_internals

_MAX_KEY = 2**63 - 1
_WORDS_PER_KEY = 4  # what that randint takes from a CUDA generator
Key = tuple[Tensor | None, int]
"""A tensor of one key, or None and the key."""


def _reserve_words(generator: Generator) -> tuple[int, int] | None:
    """The seed and the offset of a CUDA generator's next words, if they can be reserved atomically."""
    if hasattr(generator, "philox_state"):
        seed, offset, _ = map(int, generator.philox_state(_WORDS_PER_KEY))
        return seed % 2**64, offset % 2**64
    if threading.active_count() > 1:  # another thread could draw between the read and the write
        return None
    generator.set_offset((offset := generator.get_offset()) + _WORDS_PER_KEY)
    return generator.initial_seed(), offset


def _compute_key(seed: int, offset: int) -> int:
    return _native.load_launcher().compute_random_bits(seed, offset) % _MAX_KEY


@functools.cache
def _matches_randint(device: torch.device) -> bool:
    """Checks once that the host computes randint's key. A checkpoint's recomputation may draw it the other way."""
    generator = Generator(device).manual_seed(1)
    try:
        expected = _compute_key(1, 0), _WORDS_PER_KEY
    except ImportError:
        return False
    return (
        torch.randint(_MAX_KEY, (1,), generator=generator, device=device).item(),
        generator.get_offset(),
    ) == expected


def _draw_on_host(device: torch.device, generator: Generator | None) -> int | None:
    """Spares a launch. During graph capture the generator's state is on the device."""
    if torch.cuda.is_current_stream_capturing() or not _matches_randint(device):
        return None
    state = _reserve_words(generator or torch.cuda.default_generators[device.index])
    return None if state is None else _compute_key(*state)


def create_key_source(x: Tensor) -> Callable[[Generator | None, int | None], Key]:
    """Returns draw_key(generator, seed), for calls with inputs like `x`."""
    device = x.device
    # A compiler or a dispatch mode must see the draw as a torch op.
    is_direct = _torch_internals.can_bypass_dispatcher([x])
    allocate_key = _torch_internals.create_allocator([1], [1], torch.int64, device)
    is_cpu, is_cuda = is_direct and x.is_cpu, is_direct and x.is_cuda

    def draw_key(generator: Generator | None, seed: int | None) -> Key:
        if seed is not None:
            return None, seed if seed <= _MAX_KEY else seed - 2**64
        if is_cpu:  # the same number as randint draws, in half the time
            return allocate_key().random_(_MAX_KEY, generator=generator), 0
        if is_cuda and (key := _draw_on_host(device, generator)) is not None:
            return None, key
        # Under torch.compile, `generator=None` selects an overload that the compiler does not lower.
        source = {} if generator is None else {"generator": generator}
        return torch.randint(_MAX_KEY, (1,), device=device, **source), 0  # type: ignore[call-overload]

    return draw_key
