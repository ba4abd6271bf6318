"""Sizes that need several threads, streamed stores or 64-bit offsets."""

import pytest
import torch

from fastdenoise import use_backend
from fastdenoise.ohem import ohem_cross_entropy, patch_ohem_loss
from tests.ohem.oracle import assert_near
from tests.support.backends import CPU, DEVICES, TRITON_GPU, activated

LOSSES = {
    "overlapping": lambda x, y: patch_ohem_loss(x, y, 12, stride=5, nms_iou=0.3, loss="l2"),
    "aligned": lambda x, y: patch_ohem_loss(x[..., :320], y[..., :320], 16, stride=8, per_image=True),
    "many-patches": lambda x, y: patch_ohem_loss(x, y, 2, loss_threshold=0.6, per_image=True),
    "one-patch": lambda x, y: patch_ohem_loss(x, y, 1000, 0.5, mask=y > 0.2),
    "cross-entropy": lambda x, y: ohem_cross_entropy(x, y.argmax(1)),
}


@pytest.fixture(params=[*CPU, TRITON_GPU])
def compiled_backend(request, restored_threads):
    with activated(request.param):
        yield request.param


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", LOSSES)
def test_any_thread_count_gives_the_same_right_bits(compiled_backend, name, layout):
    # In float64 no two candidates are close enough for rounding to swap them.
    x, y = (torch.rand(2, 6, 275, 321, dtype=torch.float64).contiguous(memory_format=layout) for _ in range(2))

    def run(device):
        input = x.to(device).requires_grad_()
        loss = LOSSES[name](input, y.to(device))
        return loss, torch.autograd.grad(loss, input)[0]

    with use_backend("reference"):
        expected = run("cpu")
    results = []
    for threads in (3, 2, 1):
        torch.set_num_threads(threads)
        results.append(run(compiled_backend.device))
    for found, expected_value, *repeats in zip(results[0], expected, *results[1:], strict=True):
        assert_near(found, expected_value)
        assert all(torch.equal(found, repeat) for repeat in repeats)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_over_two_billion_elements(device, layout):
    x = torch.empty(2, 64, 4112, 4096, dtype=torch.bfloat16, device=device, memory_format=layout).zero_()
    x[-1, -1, -1, -1] = 64
    x.requires_grad_()
    assert x.numel() > 2**31

    loss = patch_ohem_loss(x, x.new_zeros(()).expand(x.shape), 16, 1e-12)
    (gradient,) = torch.autograd.grad(loss, x)
    assert loss.item() == 2**-8
    assert gradient[-1, -1, -1, -1] == 2**-14
    assert gradient.count_nonzero() == 1
    del gradient

    loss = ohem_cross_entropy(x, torch.zeros_like(x[:, 0], dtype=torch.int64), ratio=1e-12)
    (gradient,) = torch.autograd.grad(loss, x)
    assert loss.item() == 64
    assert gradient[-1, [0, -1], -1, -1].tolist() == [-1, 1]
    assert gradient.count_nonzero() == 64
