"""Makes uninitialized tensors NaN, so that an output which a kernel leaves unwritten shows.

Also checks guard bytes after each temporary, since no sanitizer sees an overrun inside a call's one workspace.
"""

import contextlib
import functools

import torch

from fastdenoise import _torch_internals
from fastdenoise._runtime.plan import PlanBuilder

GUARD_BYTES = 256


@contextlib.contextmanager
def active():
    """In its deterministic mode torch.empty fills with NaN, True or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _poisoning(allocate):
    @functools.wraps(allocate)
    def poisoned(*arguments):
        tensor = allocate(*arguments)
        if torch.are_deterministic_algorithms_enabled():
            tensor.untyped_storage().fill_(255)  # NaN in every floating type
        return tensor

    return poisoned


def _guard_temporaries():
    add_temporary, build = PlanBuilder.add_temporary, PlanBuilder.build

    def add_guarded_temporary(builder, *arguments):
        spec = add_temporary(builder, *arguments)
        guard = add_temporary(builder, (GUARD_BYTES,), torch.uint8)
        end = spec.byte_offset + spec.numel() * spec.dtype.itemsize
        vars(builder).setdefault("guards", []).append((spec.slot, slice(end, guard.byte_offset + GUARD_BYTES)))
        return spec

    def build_checked(builder, allocators):
        def check_guards(values):
            if torch.are_deterministic_algorithms_enabled():
                for slot, span in guards:
                    assert (values[slot].numpy()[span] == 255).all(), f"a kernel wrote to workspace bytes {span}"

        if (guards := vars(builder).get("guards")) and builder.device.type == "cpu":
            builder.add_step(check_guards)
        return build(builder, allocators)

    PlanBuilder.add_temporary, PlanBuilder.build = add_guarded_temporary, build_checked


def cover_our_allocators():
    """They bypass torch.empty. Call this before an op family is imported, and so before it can keep one."""
    allocator = _torch_internals.create_allocator
    _torch_internals.create_allocator = lambda *form: _poisoning(allocator(*form))
    _guard_temporaries()

    from fastdenoise.conv import memory

    memory.allocate_pooled = _poisoning(memory.allocate_pooled)
