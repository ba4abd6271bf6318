import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdenoise.ohem import select_hard_rois


def select_with_torchvision(losses, boxes, image_indices, rois_per_image, nms_iou):
    nms, kept = pytest.importorskip("torchvision.ops").nms, torch.zeros(len(losses), dtype=torch.bool)
    for image in image_indices.unique():
        (indices,) = torch.where(image_indices == image)
        kept[indices[nms(boxes[indices], losses[indices], nms_iou)[:rois_per_image]]] = True
    return kept


def select_on(backend, *tensors, **options):
    return select_hard_rois(*(torch.as_tensor(t).to(backend.device) for t in tensors), **options).cpu()


@given(
    count=st.integers(0, 400),
    image_count=st.integers(1, 4),
    is_sorted=st.booleans(),
    rois_per_image=st.sampled_from([1, 5, 64, 2**40]),
    nms_iou=st.sampled_from([0, 0.1, 0.3, 0.5, 0.7, 1]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_it_equals_torchvision_with_ties_and_exact_thresholds(
    backend, count, image_count, is_sorted, rois_per_image, nms_iou, dtype
):
    """Small integers give equal losses, empty and inverted boxes, and IoUs that are exactly the threshold."""
    corners, image_indices = torch.randint(6, (count, 2)), torch.randint(image_count, (count,)) * 1000 - 1
    boxes = torch.cat([corners, corners + torch.randint(-1, 11, (count, 2))], 1).to(dtype)
    tensors = torch.randint(50, (count,)).to(dtype), boxes, image_indices.sort().values if is_sorted else image_indices
    options = {"rois_per_image": rois_per_image, "nms_iou": nms_iou}
    assert torch.equal(select_on(backend, *tensors, **options), select_with_torchvision(*tensors, **options))


def test_the_papers_sizes_equal_batched_nms_and_a_top_k(backend):
    batched_nms = pytest.importorskip("torchvision.ops").batched_nms
    corners, losses = 100 * torch.rand(4200, 2), torch.rand(4200, requires_grad=True)
    rois = torch.cat([torch.arange(4200)[:, None] // 2100, corners, corners + 80 + 40 * torch.rand(4200, 2)], 1)
    boxes, image_indices = rois[:, 1:], rois[:, 0].int()
    survivors = batched_nms(boxes, losses.detach(), image_indices, 0.7)
    expected = torch.cat([survivors[image_indices[survivors] == image][:64] for image in range(2)])
    assert select_on(backend, losses, boxes, image_indices).nonzero()[:, 0].tolist() == sorted(expected.tolist())


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("corner", range(4))
def test_a_box_that_is_not_finite_overlaps_no_other(backend, value, corner):
    boxes = torch.tensor([0.0, 0, 9, 9]).repeat(4, 1)
    boxes[[0, 2], corner] = value
    assert select_on(backend, [4.0, 3, 2, 1], boxes, [0] * 4, nms_iou=0).tolist() == [True, True, True, False]


def test_nan_ranks_first_and_suppression_can_be_off(backend):
    losses, boxes = [math.inf, -math.nan, 0.0, 1.0], torch.tensor([0, 0, 9, 9], dtype=torch.float16).expand(4, 4)
    assert select_on(backend, losses, boxes, [0] * 4).tolist() == [False, True, False, False]
    assert select_on(backend, losses, boxes, [0] * 4, nms_iou=None, rois_per_image=3).tolist() == [1, 1, 0, 1]
