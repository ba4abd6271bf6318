"""Large outputs reuse the memory of dead ones, and only of dead ones."""

import pytest
import torch

from fastdenoise._runtime.cache import plan_cache
from fastdenoise.conv import memory
from tests.conv.oracle import KINDS, assert_matches_float64, problem

SHAPE = 1, 16, 256, 256


def allocate_images(*shape):
    return memory.create_allocator(torch.empty(shape, device="meta"))()


@pytest.fixture(autouse=True)
def nothing_idle(monkeypatch):
    monkeypatch.setattr(memory, "_idle", [])
    plan_cache.clear()  # a plan holds its allocators
    yield
    plan_cache.clear()


@pytest.mark.parametrize("hold", [lambda t: t[0, 1:], torch.Tensor.detach, torch.Tensor.untyped_storage])
def test_memory_is_reused_only_after_its_last_user(hold):
    images = allocate_images(*SHAPE)
    address, holder = images.data_ptr(), hold(images)
    del images
    other = allocate_images(*SHAPE)
    assert other.data_ptr() != address
    del holder
    assert len(memory._idle) == 1
    assert allocate_images(*SHAPE).data_ptr() == address


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MAX_IDLE_BYTES", 2 * memory.MIN_POOLED_BYTES)
    outputs = [allocate_images(*SHAPE) for _ in range(4)]
    outputs.clear()
    allocate_images(3, *SHAPE[1:])
    assert list(map(len, memory._idle)) == [memory.MIN_POOLED_BYTES] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_results_in_reused_memory(kind, monkeypatch):
    monkeypatch.setattr(memory, "MIN_POOLED_BYTES", 1)
    for _ in range(2):
        assert_matches_float64(problem(kind, 2, 9, 12, 7, 6))
    assert memory._idle
