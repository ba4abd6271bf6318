import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdenoise.ohem import PatchOHEMLoss, patch_loss, patch_ohem_loss
from tests.ohem import oracle

LAYOUTS = {"contiguous": (0, 1, 2, 3, 4), "channels-last": (0, 2, 3, 4, 1), "reversed": (4, 3, 2, 1, 0)}


def create_volume(shape, layout="contiguous", dtype=torch.float32, device="cpu"):
    return torch.empty_permuted(shape, LAYOUTS[layout], dtype=dtype, device=device).uniform_()


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 20)),
    patch_size=st.tuples(*[st.integers(1, 6)] * 3),
    data=st.data(),
)
def test_any_volume_window_layout_and_mask(backend, shape, patch_size, data):
    # Each layout, dtype and kind of mask is a Triton kernel to compile; the next test has those.
    choose = (lambda choices: choices[0]) if backend.emulated else lambda choices: data.draw(st.sampled_from(choices))
    shape = (*shape[:-1], shape[-1] | 1) if backend.emulated else shape
    x, y = (create_volume(shape, choose(list(LAYOUTS)), torch.float64, backend.device) for _ in range(2))
    weights = (create_volume(shape, choose(list(LAYOUTS)), device=backend.device) - 0.5).relu()
    options = {"stride": tuple(data.draw(st.integers(1, side)) for side in patch_size), "loss": "l2"}
    options["mask"] = choose([weights, weights[:, :1].half(), weights[0, 0, :, :1] > 0, None])
    options |= {"per_image": data.draw(st.booleans()), "nms_iou": data.draw(st.sampled_from([None, 0.11, 0.42]))}
    options["score_offset"] = torch.rand_like(patch_loss(x, y, patch_size, stride=options["stride"]))
    oracle.assert_matches(patch_ohem_loss, oracle.patch_ohem_loss, (x, y), patch_size, 0.4, **options)


@pytest.mark.parametrize(
    ("shape", "layouts", "dtype", "patch_size", "stride", "mask_dtype"),
    [
        ((2, 2, 10, 20, 48), ("contiguous",) * 2, torch.float32, (4, 16, 16), None, None),
        ((1, 3, 7, 11, 37), ("channels-last",) * 2, torch.bfloat16, (3, 8, 8), (2, 5, 8), torch.float32),
        ((2, 1, 5, 9, 37), ("contiguous", "reversed"), torch.float32, 8, None, torch.bool),
        ((1, 2, 70, 33, 32), ("contiguous",) * 2, torch.float16, 64, 32, torch.float16),
    ],
)
def test_the_losses_of_a_volume(fused_backend, shape, layouts, dtype, patch_size, stride, mask_dtype):
    x, y = (create_volume(shape, layout, dtype, fused_backend.device) for layout in layouts)
    mask = mask_dtype and (torch.rand_like(x[:, :1]) - 0.3).relu().to(mask_dtype)
    gradient, _ = oracle.assert_matches(patch_loss, oracle.patch_loss, (x, y), patch_size, stride=stride, mask=mask)
    assert gradient.is_contiguous(
        memory_format=torch.channels_last_3d if "last" in layouts[0] else torch.contiguous_format
    )


def test_the_module_takes_three_sides():
    x, y = torch.rand(2, 2, 1, 8, 8, 8, dtype=torch.float64)
    oracle.assert_near(
        PatchOHEMLoss((2, 4, 4), stride=2)(x, y), oracle.patch_ohem_loss(x, y, (2, 4, 4), 0.25, stride=2)
    )


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_scale_of_the_weights_does_not_matter(backend, scale):
    x, y, weights = torch.rand(3, 2, 3, 16, 16, device=backend.device)
    oracle.assert_matches(patch_ohem_loss, oracle.patch_ohem_loss, (x, y), 4, 0.3, mask=weights * scale)


@pytest.mark.parametrize(("weight", "is_nan"), [(0.0, False), (-1.0, True), (math.nan, True)])
def test_a_zero_weight_hides_its_value_and_a_bad_weight_gives_nan(backend, weight, is_nan):
    x, y, weights = torch.rand(3, 2, 3, 16, 16, device=backend.device)
    weights[1, 2, 5, 6], y[1, 2, 5, 6] = weight, 0.5 if is_nan else math.nan
    loss = patch_ohem_loss(x.requires_grad_(), y.requires_grad_(), 4, 0.01 if is_nan else 1, mask=weights)
    gradient, _ = torch.autograd.grad(loss, (x, y))
    assert loss.isnan() == is_nan
    assert gradient[1, 2, 5, 6].isnan() if is_nan else gradient[1, 2, 5, 6] == 0
    assert gradient[0].isfinite().all()
