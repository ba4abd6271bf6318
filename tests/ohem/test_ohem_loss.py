import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdenoise.ohem import ohem_loss
from tests.ohem import oracle


@given(
    shape=st.lists(st.integers(1, 6), min_size=1, max_size=5),
    dtype=st.sampled_from(list(oracle.TOLERANCES)),
    ratio=st.sampled_from([0.07, 0.5, 1]),
    data=st.data(),
)
def test_any_shape_layout_and_option(backend, shape, dtype, ratio, data):
    def draw_tensor(may_broadcast):
        """Multiples of 1/8, so that scores tie and are exact."""
        sizes = [1 if may_broadcast and data.draw(st.booleans()) else size for size in shape]
        order = data.draw(st.permutations(range(len(shape))))
        return torch.empty_permuted(sizes, order, dtype=dtype, device=backend.device).random_(-8, 24) / 8

    # Each combination of dtype and mask is a Triton kernel to compile.
    dtype = torch.float32 if backend.emulated and dtype is torch.float64 else dtype
    choices = {"min_kept": 5, "loss_threshold": 2.0, "per_image": True, "score_offset": draw_tensor(True)}
    choices["mask"] = draw_tensor(True) > 0
    options = {name: value for name, value in choices.items() if data.draw(st.booleans())}
    losses = draw_tensor(False)
    oracle.assert_matches(ohem_loss, oracle.ohem_loss, [losses], ratio, **options)
    loss, kept, scores = ohem_loss(losses.requires_grad_(), ratio, return_selection=True, **options)
    assert torch.equal(kept.cpu(), oracle.mine_values(losses.detach().cpu().double(), ratio, **options)[1])
    assert torch.equal(scores, losses.to(loss.dtype) - options.get("score_offset", 0))
    assert (loss.requires_grad, scores.requires_grad) == (True, False)


@pytest.mark.parametrize("is_masked", [False, True])
def test_many_channels_last_values_keep_their_format(fused_backend, is_masked):
    losses = torch.rand(2, 3, 151, 157, device=fused_backend.device).contiguous(memory_format=torch.channels_last)
    mask = losses[:, :1] > 0.3 if is_masked else None
    (gradient,) = oracle.assert_matches(ohem_loss, oracle.ohem_loss, [losses], 0.1, mask=mask)
    assert gradient.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(0,), (2, 0, 3), (4, 5)])
def test_nothing_valid_gives_zero_with_a_graph(backend, shape):
    losses = torch.full(shape, math.nan, device=backend.device, requires_grad=True)
    loss = ohem_loss(losses, mask=losses > 0, per_image=True)
    assert loss == 0
    assert not torch.autograd.grad(loss, losses)[0].any()


def test_a_scalar_is_its_own_mean(backend):
    oracle.assert_matches(ohem_loss, lambda loss, _: loss, [torch.tensor(3.0, device=backend.device)], 0.5)


def test_every_nan_is_kept(backend):
    losses = torch.tensor([1, math.nan, 9, -math.nan], device=backend.device)
    loss, kept, _ = ohem_loss(losses, 0.25, return_selection=True)
    assert loss.isnan()
    assert kept.tolist() == [False, True, False, True]
