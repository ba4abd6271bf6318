import math

import pytest
import torch
import torch.nn.functional as F

from fastdenoise.ohem import patch_loss, patch_ohem_loss
from tests.ohem import oracle
from tests.ohem.oracle import assert_matches
from tests.ohem.steps import select_hardest


def kept_of(backend, scores, ratio, **options):
    """Mines one-pixel patches with a loss of 0, so that (N, rows, cols) `scores` alone rank them."""
    zeros = torch.zeros_like(scores, device=backend.device)[:, None]
    offset = -scores.to(backend.device)
    return patch_ohem_loss(zeros, zeros, 1, ratio, score_offset=offset, return_selection=True, **options).kept


def assert_mines_like_the_oracle(x, y, *arguments, **options):
    assert_matches(patch_ohem_loss, oracle.patch_ohem_loss, (x, y), *arguments, **options)
    kept = patch_ohem_loss(x, y, *arguments, return_selection=True, **options).kept
    assert torch.equal(kept.cpu(), oracle.mine(x.cpu().double(), y.cpu().double(), *arguments, **options)[1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_kept": 30},
        {"min_kept": 2**40},
        {"loss_threshold": 0.3},
        {"per_image": True, "loss_threshold": 0.35},
        {"stride": (2, 3)},
    ],
    ids=str,
)
def test_each_term_of_k(backend, options):
    x, y = torch.rand(2, 2, 2, 11, 26, device=backend.device)
    assert_mines_like_the_oracle(x, y, 4, 0.25, **options)


@pytest.mark.parametrize("per_image", [False, True])
def test_masked_patches_are_no_candidates_and_offsets_only_rank(backend, per_image):
    x, y = torch.rand(2, 3, 2, 8, 18, device=backend.device)
    mask = torch.rand(3, 1, 8, 18, device=backend.device) < 0.1
    mask[1] = False
    offset = torch.randn(2, 5, device=backend.device)
    assert_mines_like_the_oracle(x, y, 4, 0.4, mask=mask, score_offset=offset, per_image=per_image)


@pytest.mark.parametrize(("loss", "plain"), [("l1", F.l1_loss), ("l2", F.mse_loss), ("huber", F.huber_loss)])
def test_a_ratio_of_one_is_the_plain_loss(backend, loss, plain):
    def ours(x, y):
        return patch_ohem_loss(x, y, 4, 1, loss=loss)

    assert_matches(ours, plain, torch.randn(2, 2, 3, 8, 16, device=backend.device).unbind())


@pytest.mark.parametrize(("ratio", "k"), [(0.07, 7), (0.0701, 8), (0.29, 29), (1e-30, 1), (1, 100)])
def test_the_ratio_rounds_up_as_in_decimal(backend, ratio, k):
    assert kept_of(backend, torch.rand(1, 10, 10), ratio, min_kept=0).sum() == k


def test_ties_go_to_the_lower_index_whatever_the_patch_size(backend):
    x = torch.full((2, 3, 7, 11), 0.75, device=backend.device)
    kept = patch_ohem_loss(x, torch.zeros_like(x), 4, 0.6, return_selection=True).kept
    assert kept.flatten().tolist() == [True] * 8 + [False] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_scores_rank_in_order(backend, dtype):
    tiny = torch.finfo(dtype).smallest_normal
    scores = [-1.0, -0.0, math.inf, -math.nan, 0.0, -math.inf, math.nan, tiny, -tiny, 2.0]
    order = [3, 6, 2, 9, 7, 1, 4, 8, 0, 5]
    for k in range(2, 11):
        kept = kept_of(backend, torch.tensor([[scores]], dtype=dtype), k / 10)
        assert kept.flatten().nonzero()[:, 0].tolist() == sorted(order[:k])


@pytest.mark.parametrize(
    ("shape", "levels", "dtype", "per_image"),
    [
        ((1, 5, 1001), None, torch.float32, False),
        ((2, 9, 4001), None, torch.float32, False),
        ((2, 5, 4001), 5, torch.float32, True),
        ((1, 5, 4001), 1, torch.float32, False),
        ((1, 5, 4001), 1000, torch.float64, False),
    ],
    ids=["small", "distinct", "few-levels", "all-tied", "double"],
)
def test_selection_among_many_equals_a_stable_sort(fused_backend, shape, levels, dtype, per_image):
    losses, scores = torch.rand(shape, dtype=dtype), torch.randn(shape, dtype=dtype)
    if levels:
        scores = scores.flatten()[torch.randint(levels, shape)]
    valid = (torch.rand(shape) < 0.9).to(dtype)
    # The kernel itself, since this many patches would take the interpreter minutes to score.
    candidates = tuple(t.to(fused_backend.device) for t in (losses, scores, valid))
    groups = len(scores) if per_image else 1
    kept, mean, count = select_hardest(fused_backend.name, candidates, groups, (0.5, 1, 0.4))

    ranks = scores.masked_fill(valid == 0, -math.inf).view(groups, -1).neg().argsort(stable=True).argsort()
    expected = ranks < ((losses > 0.4) & (valid != 0)).view(groups, -1).sum(1, keepdim=True)
    assert torch.equal(kept.cpu().view(groups, -1), expected)
    assert count.item() == expected.sum()
    oracle.assert_near(mean, losses.double()[expected.view(shape)].mean())


@pytest.mark.parametrize(
    ("patch_size", "stride", "iou"),
    [(8, (1, 4), 0.7), (6, 2, 0.5), ((4, 7), (3, 3), 0.1), (4, 2, 0.0), (4, 2, 1.0)],
)
def test_suppression_is_greedy(backend, patch_size, stride, iou):
    x, y = torch.rand(2, 2, 1, 11, 15, device=backend.device)
    mask = (torch.arange(15, device=backend.device) > 8) | (torch.arange(2, device=backend.device) > 0).view(2, 1, 1, 1)
    assert_mines_like_the_oracle(x, y, patch_size, 0.6, stride=stride, nms_iou=iou, mask=mask)


@pytest.mark.parametrize("slope", [0.0, 1.0])
def test_suppression_follows_a_chain_across_the_image(backend, slope):
    # 14 × 39 patches, so that chains also cross from one block of the Triton kernel to the next.
    x = (1 + slope * torch.arange(15.0, device=backend.device))[:, None].expand(1, 1, 15, 39)
    assert_mines_like_the_oracle(x, torch.zeros_like(x), (2, 1), 1, stride=1, nms_iou=0.3)


@pytest.mark.parametrize("nms_iou", [None, 0.1])
def test_every_nan_is_kept_and_shows(backend, nms_iou):
    x, y = torch.rand(2, 1, 2, 8, 16, device=backend.device)
    x[0, 0, 1, 1], x[0, 1, 1, 5], x[0, 1, 7, 15] = math.nan, math.nan, -math.nan
    loss = patch_ohem_loss(x.requires_grad_(), y, 4, 0.01, stride=2, nms_iou=nms_iou)
    loss.backward()
    assert loss.isnan()
    assert torch.equal(x.grad.isnan(), x.isnan())


def test_nothing_valid_gives_zero_with_a_graph(backend):
    x = torch.full((2, 2, 8, 16), math.nan, device=backend.device, requires_grad=True)
    mask = torch.zeros((), dtype=torch.bool, device=backend.device)
    loss, kept, _ = patch_ohem_loss(x, torch.zeros_like(x), 4, mask=mask, return_selection=True)
    loss.backward()
    assert loss.item() == 0
    assert not kept.any()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_the_selection_holds_the_scores_and_no_graph(backend):
    x, y = torch.rand(2, 2, 2, 11, 26, device=backend.device)
    offset = torch.rand(2, 1, 1, device=backend.device)
    selection = patch_ohem_loss(x.requires_grad_(), y, 4, score_offset=offset, return_selection=True)
    assert torch.equal(selection.scores, patch_loss(x, y, 4) - offset)
    assert [t.requires_grad for t in selection] == [True, False, False]


def test_backward_reads_only_the_kept_patches(fused_backend):
    x, y = torch.rand(2, 2, 2, 12, 28, device=fused_backend.device)
    loss, kept, _ = patch_ohem_loss(x.requires_grad_(), y, 4, return_selection=True)
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    x.data.masked_fill_(~kept.repeat_interleave(4, 1).repeat_interleave(4, 2)[:, None], math.nan)
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)
