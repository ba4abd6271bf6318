import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastdenoise.ohem import hardest_crops, patch_ohem_loss
from tests.ohem.oracle import assert_near
from tests.support.backends import CPU, DEVICES, activated


def channels_last(images):
    return images.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("options", [{}, {"per_image": True}, {"stride": 2, "nms_iou": 0.2}], ids=str)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_two_passes_give_the_loss_and_gradients_of_one(device, masked, options):
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 3, padding=1)
    network = nn.Sequential(*layers).to(device, torch.float64)
    source, target = (torch.rand(2, c, 11, 14, dtype=torch.float64, device=device) for c in (1, 2))
    mask = (torch.rand(2, 1, 11, 14) < 0.1).to(device) if masked else None
    expected = patch_ohem_loss(network(source), target, 4, 0.3, mask=mask, **options)

    crops = hardest_crops(source, network(source), target, 4, 0.3, margin=2, mask=mask, **options)
    loss = patch_ohem_loss(network(crops.source), crops.target, crops.target.shape[2:], 1, mask=crops.mask)

    assert crops.source.shape[1:] == (1, 8, 8)
    assert not crops.source.requires_grad
    assert_near(loss, expected.cpu())
    for found, expected_gradient in zip(
        *(torch.autograd.grad(v, [*network.parameters()]) for v in (loss, expected)), strict=True
    ):
        assert_near(found, expected_gradient.cpu())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_crops_move_inwards_at_the_border_and_keep_the_layout(instruction_set, layout):
    source = torch.rand(2, 3, 16, 18).contiguous(memory_format=layout).requires_grad_()
    prediction = torch.zeros(2, 1, 16, 18)
    prediction[0, 0, 5, 9] = prediction[1, 0, 0, 17] = 1
    crops = hardest_crops(source, prediction, torch.zeros_like(prediction), 4, 0.05, margin=(1, 2))
    assert crops.origins.tolist() == [[0, 3, 6], [1, 0, 10]]
    assert torch.equal(crops.source, torch.stack([source[0, :, 3:9, 6:14], source[1, :, :6, 10:]]))
    assert crops.source.is_contiguous(memory_format=layout)
    expected = torch.zeros(2, 1, 6, 8, dtype=torch.bool)
    expected[0, :, 1:5, 2:6] = expected[1, :, :4, 6:] = True
    assert torch.equal(crops.mask, expected)
    assert torch.autograd.grad(crops.source.sum(), source)[0].sum() == crops.source.numel()


@pytest.mark.parametrize(("shape", "count"), [((2, 3, 5, 6), 1), ((0, 3, 5, 6), 0), ((2, 3, 0, 6), 1)])
def test_images_smaller_than_a_crop(instruction_set, shape, count):
    x = torch.rand(shape)
    assert hardest_crops(x, x, x + 1).source.shape == (count, *shape[1:])


def test_spare_crops_have_an_empty_mask(instruction_set):
    x = torch.rand(1, 1, 8, 8)
    mask = torch.zeros(8, 8, dtype=torch.bool)
    mask[7, 7] = True
    assert hardest_crops(x, x, x + 1, 4, 0.75, mask=mask).mask.sum((1, 2, 3)).tolist() == [1, 0, 0]


@given(
    counts=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    sides=st.lists(st.integers(1, 13), min_size=2, max_size=3),
    patch=st.integers(1, 9),
    dtype=st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]),
    layout=st.sampled_from([torch.Tensor.contiguous, lambda t: t.mT.contiguous().mT, channels_last]),
    mask_dtype=st.sampled_from([None, torch.bool, torch.float16, torch.float32]),
    data=st.data(),
)
@pytest.mark.parametrize("variant", CPU)
def test_the_kernel_cuts_what_indexing_does(variant, counts, sides, patch, dtype, layout, mask_dtype, data):
    scales, margin = (tuple(data.draw(st.integers(*bounds)) for _ in sides) for bounds in ((1, 3), (0, 5)))
    shape = *counts, *(side * scale for side, scale in zip(sides, scales, strict=True))
    source = layout((100 * torch.rand(*counts, *sides)).to(dtype))
    prediction, target = torch.rand(shape), layout(torch.rand(shape))
    options = {"margin": margin, "stride": data.draw(st.integers(1, patch)), "per_image": data.draw(st.booleans())}
    options["mask"] = mask_dtype and (torch.rand(shape[2:]) - 0.8).relu().to(mask_dtype)
    with activated(variant):
        found = hardest_crops(source, prediction, target, patch, 0.6, **options)
        # A gradient takes the same selection through torch's indexing.
        expected = hardest_crops(source, prediction, target.requires_grad_(), patch, 0.6, **options)
    assert expected.target.requires_grad
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("sides", "scale", "patch", "margin"), [((11, 14), 2, 4, 2), ((11, 14), 3, 8, 4), ((5, 6, 7), 2, 3, 2)]
)
@pytest.mark.parametrize("device", DEVICES)
def test_two_passes_of_super_resolution_equal_one(device, sides, scale, patch, margin):
    convolution = (nn.Conv2d if len(sides) == 2 else nn.Conv3d)(1, 2, 3, padding=1)
    network = nn.Sequential(convolution, nn.Upsample(scale_factor=scale)).to(device, torch.float64)
    source = torch.rand(2, 1, *sides, dtype=torch.float64, device=device)
    target, weights = torch.rand_like(network(source)), torch.rand_like(network(source))
    expected = patch_ohem_loss(network(source), target, patch, 0.3, mask=weights)

    crops = hardest_crops(source, network(source), target, patch, 0.3, margin=margin, mask=weights)

    assert_near(patch_ohem_loss(network(crops.source), crops.target, 99, 1, mask=crops.mask), expected.cpu())
    for crop, (image, *origin) in zip(crops.source, crops.origins.tolist(), strict=True):
        region = [
            slice(start // scale, start // scale + size) for start, size in zip(origin, crop.shape[1:], strict=True)
        ]
        assert torch.equal(crop, source[image, :, *region])


def test_a_lazily_conjugated_source():
    x = torch.rand(1, 1, 4, 4)
    source = torch.complex(x, x + 1).conj()
    assert torch.equal(hardest_crops(source, x, x + 1).source, source.resolve_conj())
