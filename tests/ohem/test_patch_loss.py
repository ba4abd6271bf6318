import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdenoise.ohem import patch_loss, patch_ohem_loss
from tests.ohem import oracle
from tests.ohem.oracle import LOSS_PARAMETERS, TOLERANCES, assert_matches, assert_near

LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.mT.contiguous().mT,
    "cropped": lambda t: torch.nn.functional.pad(t, (1, 2, 3, 0), value=math.nan)[..., 3:, 1:-2],
    "expanded": lambda t: t[:1, :1].expand(t.shape),
}


def images(backend, *shape, dtype=torch.float32):
    return [torch.rand(shape).to(backend.device, dtype) for _ in range(2)]


def test_values_worked_out_by_hand(backend):
    x = torch.arange(15.0, device=backend.device).view(1, 1, 3, 5)
    assert patch_loss(x, torch.zeros_like(x), 2).tolist() == [[[3, 5, 6.5], [10.5, 12.5, 14]]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("loss", LOSS_PARAMETERS)
def test_each_loss(backend, loss, dtype):
    tensors = images(backend, 2, 2, 7, 19, dtype=dtype)
    assert_matches(patch_loss, oracle.patch_loss, tensors, 4, loss=loss, loss_parameter=LOSS_PARAMETERS[loss])


@pytest.mark.parametrize(("loss", "default"), [("charbonnier", 1e-3), ("huber", 1.0), ("relative_l2", 0.01)])
def test_default_parameters(loss, default):
    x, y = torch.rand(1, 1, 4, 4) * 3, torch.rand(1, 1, 4, 4)
    assert torch.equal(patch_loss(x, y, 2, loss=loss), patch_loss(x, y, 2, loss=loss, loss_parameter=default))


def test_the_square_root_loss(backend):
    assert_matches(patch_loss, oracle.patch_loss, images(backend, 2, 2, 7, 19), 4, loss="l0", loss_parameter=0.5)


def test_the_parameter_may_be_a_tensor(backend):
    def with_tensor(x, y, patch_size, loss_parameter, **options):
        return patch_loss(x, y, patch_size, loss_parameter=x.new_tensor(loss_parameter), **options)

    assert_matches(with_tensor, oracle.patch_loss, images(backend, 1, 2, 7, 19), 4, loss="l0", loss_parameter=1.5)


@pytest.mark.parametrize(
    ("shape", "patch_size", "stride"),
    [
        ((2, 3, 32, 48), 16, None),
        ((1, 3, 32, 48), 16, 8),
        ((1, 2, 21, 37), (5, 12), (3, 5)),
        ((1, 1, 9, 11), 3, 1),
        ((2, 3, 5, 6), 16, 4),
        ((1, 1, 1, 1), 1, None),
        ((1, 2, 2, 1100), (2, 700), (2, 450)),
        ((1, 5, 70, 9), 2**40, None),
    ],
    ids=["aligned", "half-overlap", "ragged", "dense", "smaller-image", "one-pixel", "wide", "whole-image"],
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_geometry(backend, layout, shape, patch_size, stride):
    tensors = [LAYOUTS[layout](t) for t in images(backend, *shape)]
    gradients = assert_matches(patch_loss, oracle.patch_loss, tensors, patch_size, stride=stride)
    if backend.name != "reference" and min(shape[1:]) > 1:
        assert [gradient.stride() for gradient in gradients] == [t.stride() for t in tensors]


@pytest.mark.parametrize(("patch_width", "stride"), [(1, 1), (3, 1), (5, 2), (7, 7), (21, 4), (64, 9), (65, 64)])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_narrow_patches_on_lines_longer_than_the_cpu_buffer(instruction_set, layout, patch_width, stride):
    tensors = [LAYOUTS[layout](torch.rand(1, 3, 3, 1090)) for _ in range(2)]
    for mask in None, torch.rand(3, 1090) < 0.6:
        assert_matches(patch_loss, oracle.patch_loss, tensors, (2, patch_width), stride=(1, stride), mask=mask)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("mask_shape", [(2, 3, 9, 24), (2, 1, 9, 24), (9, 24), (3, 1, 1)])
def test_masks_broadcast(backend, layout, mask_shape):
    tensors = [LAYOUTS[layout](t) for t in images(backend, 2, 3, 9, 24)]
    mask = (torch.rand(mask_shape) < 0.6).to(backend.device)
    assert_matches(patch_loss, oracle.patch_loss, tensors, 8, stride=4, mask=mask)


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float64),
    ],
    ids=str,
)
def test_dtypes_mix_and_sums_are_wide(backend, dtypes):
    x, y = images(backend, 1, 3, 16, 40)
    tensors = (x * 3000).to(dtypes[0]), y.to(dtypes[1])
    assert_matches(patch_loss, oracle.patch_loss, tensors, 16, loss="l2")
    assert patch_loss(*tensors).dtype == torch.promote_types(dtypes[1], torch.float32)


def test_only_the_target_may_need_a_gradient(backend):
    x, y = images(backend, 1, 1, 4, 4)
    patch_loss(x, y.requires_grad_(), 2).sum().backward()  # an expanded gradient, too
    assert torch.equal(y.grad, (y - x).sign() / 4)


@pytest.mark.parametrize("loss", LOSS_PARAMETERS)
def test_nan_shows_where_valid_and_nowhere_else(backend, loss):
    x, y = images(backend, 1, 2, 7, 19)
    mask = torch.ones_like(x, dtype=torch.bool)
    x[0, 0, 0, 0] = x[0, 1, 6, 18] = y[0, 0, 5, 5] = math.nan
    mask[0, 1, 6, 18] = mask[0, 0, 5, 5] = False
    options = {"loss": loss, "loss_parameter": LOSS_PARAMETERS[loss], "mask": mask}
    losses = patch_loss(x.requires_grad_(), y, 4, **options)
    losses.sum().backward()
    assert losses.isnan().nonzero().tolist() == [[0, 0, 0]]
    assert x.grad.isnan().nonzero().tolist() == [[0, 0, 0, 0]]
    assert not x.grad[~mask].any()


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8), (2, 3, 0, 8)])
def test_empty_input(backend, shape):
    x, y = images(backend, *shape)
    assert_near(patch_loss(x, y, 4), oracle.patch_loss(x.cpu().double(), y.cpu().double(), 4))
    for per_image in (False, True):
        loss = patch_ohem_loss(x.requires_grad_(), y, 4, stride=2, nms_iou=0.3, per_image=per_image)
        assert loss.item() == 0
        assert torch.autograd.grad(loss, x)[0].shape == shape


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(1, 7), st.integers(1, 40)),
    patch=st.tuples(st.integers(1, 9), st.integers(1, 20)),
    shorter=st.tuples(st.integers(0, 4), st.integers(0, 9)),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    dtype=st.sampled_from(list(TOLERANCES)),
    masked=st.booleans(),
)
def test_any_shape_strides_and_dtype(backend, shape, patch, shorter, layouts, dtype, masked):
    x, y = images(backend, *shape, dtype=dtype)
    mask = LAYOUTS[layouts[2]](torch.rand(shape, device=backend.device) < 0.7) if masked else None
    stride = tuple(max(1, side - less) for side, less in zip(patch, shorter, strict=True))
    tensors = LAYOUTS[layouts[0]](x), LAYOUTS[layouts[1]](y)
    assert_matches(patch_loss, oracle.patch_loss, tensors, patch, stride=stride, loss="l2", mask=mask)
