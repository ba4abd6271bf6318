"""Compiles the launches for GPUs that are not here."""

import re
from functools import partial

import pytest
import torch

from fastdenoise.ohem import ohem_cross_entropy, ohem_loss, patch_loss, patch_ohem_loss, select_hard_rois
from fastdenoise.ohem.constants import LOSSES
from tests.ohem.steps import select_hardest
from tests.support.ahead_of_time import compile_launches, each_target

pytest.importorskip("triton")


def patches(shape, window, kind, dtype=torch.float32, layout=torch.contiguous_format, extras=False):
    x = torch.empty(shape, dtype=dtype, memory_format=layout)
    mask = torch.empty(shape[0], 1, *shape[2:], dtype=torch.bool) if extras else None
    options = {"stride": window[2:], "loss": LOSSES[kind], "mask": mask}
    if kind > 1:
        options["loss_parameter"] = torch.empty(()) if extras else 0.5
    inputs = [x.requires_grad_(), x.detach().requires_grad_(extras)]
    loss = (patch_loss if extras else patch_ohem_loss)(*inputs, window[:2], **options)
    torch.autograd.grad(loss, inputs[: 1 + extras], loss)


def selection(shape, dtype=torch.float32):
    losses = torch.empty(shape, dtype=dtype)
    select_hardest("triton", (losses, losses, losses), len(losses), (0.5, 1, 0.7))


def suppression():
    x = torch.empty(2, 1, 136, 136)
    patch_ohem_loss(x, x, 16, stride=4, nms_iou=0.5, score_offset=torch.empty(31))


def pixels(shape, dtype=torch.float32, layout=torch.contiguous_format, weighted=False, label_smoothing=0.0):
    logits = torch.empty(shape, dtype=dtype, memory_format=layout)
    labels = torch.empty(shape[0], *shape[2:], dtype=torch.int64)
    loss = ohem_cross_entropy(
        logits.requires_grad_(),
        labels,
        weight=torch.empty(shape[1], dtype=dtype) if weighted else None,
        label_smoothing=label_smoothing,
    )
    torch.autograd.grad(loss, logits, loss)


def mine_weighted_volume():
    x = torch.empty(2, 2, 32, 64, 64)
    loss = patch_ohem_loss(x.requires_grad_(), x.detach(), (4, 16, 16), mask=x.detach()[:, :1])
    torch.autograd.grad(loss, x, loss)


def mine_losses_and_regions():
    losses = torch.empty(2000, requires_grad=True)
    select_hard_rois(losses, torch.empty(2000, 4), torch.zeros(2000, dtype=torch.int64))
    torch.autograd.grad(loss := ohem_loss(losses), losses, loss)


LAST = torch.channels_last
USUAL = {
    "aligned patches": partial(patches, (2, 3, 64, 256), (16, 16, 8, 8), 0),
    "aligned pixels": partial(pixels, (2, 19, 32, 64)),
    "small groups": partial(selection, (2, 1000)),
    "large group": partial(selection, (1, 50_000)),
    "suppression": suppression,
}
OTHERS = {
    "aligned weighted volume": mine_weighted_volume,
    "losses and regions": mine_losses_and_regions,
    "aligned smoothed pixels": partial(pixels, (2, 19, 32, 64), weighted=True, label_smoothing=0.1),
    "smoothed interleaved pixels": partial(pixels, (2, 19, 7, 9), torch.bfloat16, LAST, True, 0.1),
    "aligned half patches": partial(patches, (2, 3, 64, 256), (16,) * 4, 2, torch.bfloat16, LAST),
    "aligned masked patches": partial(patches, (2, 3, 64, 256), (16,) * 4, 4, torch.float16, extras=True),
    "odd masked patches": partial(patches, (2, 3, 33, 49), (7, 9, 3, 4), 3, layout=LAST, extras=True),
    "aligned double patches": partial(patches, (1, 1, 8, 512), (8, 512, 8, 512), 4, torch.float64),
    "aligned vectors of odd lines": partial(patches, (1, 3, 37, 301), (16,) * 4, 0, torch.bfloat16, LAST),
    "aligned vectors of 19 classes": partial(pixels, (1, 19, 7, 9), torch.bfloat16, LAST),
    "one-pixel patches": partial(patches, (1, 1, 1, 1), (1,) * 4, 5),
    "aligned half pixels": partial(pixels, (2, 19, 32, 64), torch.bfloat16),
    "interleaved pixels": partial(pixels, (2, 19, 7, 9), layout=LAST, weighted=True),
    "odd double pixels": partial(pixels, (2, 5, 7, 9), torch.float64, weighted=True),
    "one pixel of one class": partial(pixels, (1, 1)),
    "aligned many classes": partial(pixels, (3, 4096), torch.float16),
    "aligned huge patches": partial(patches, (2, 64, 4096, 2048), (16,) * 4, 1, torch.bfloat16, extras=True),
    "huge pixels": partial(pixels, (2, 64, 4096, 2048), torch.bfloat16, LAST),
    "small double group": partial(selection, (1, 1), torch.float64),
    "large double groups": partial(selection, (2, 50_000), torch.float64),
}
IMAGE_KERNELS = ("sum_cells", "patch_gradients", "planar_", "interleaved_")


def assert_compile_well(target, scenarios):
    launches = [(name, launch) for name, each in compile_launches(target, scenarios).items() for launch in each]
    assert {name for name, _ in launches} == set(scenarios)
    assert [(name, launch.kernel) for name, launch in launches if launch.spilled_bytes] == []
    aligned = [(name, launch) for name, launch in launches if name.startswith("aligned")]
    image_launches = [(name, launch) for name, launch in aligned if launch.kernel.startswith(IMAGE_KERNELS)]
    assert [(name, launch.kernel) for name, launch in image_launches if not launch.has_16_byte_loads] == []
    for name, launch in image_launches:
        if name == "aligned patches" and launch.kernel == "patch_gradients_kernel" and target != "gfx942":
            assert re.search(r"st\.global\S*\.v4\.b32", launch.assembly)


@each_target
def test_the_usual_launches_compile_well(target):
    assert_compile_well(target, USUAL)


@pytest.mark.slow
@each_target
def test_the_other_launches_compile_well(target):
    assert_compile_well(target, OTHERS)
