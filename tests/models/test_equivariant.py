"""What `EquivariantUNet` promises for any weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.test_networks import shaken


def create_image(side=48):
    return torch.linspace(0, 1, side, dtype=torch.float64) + 0.05 * torch.randn(1, 3, side, side, dtype=torch.float64)


@settings(max_examples=10)
@given(st.floats(-20, 20), st.floats(-1e3, 1e3))
def test_the_result_follows_gain_and_offset(log_gain, offset):
    model, image, gain = shaken("equivariant").double(), create_image(), 10**log_gain
    expected = model(image)
    assert (expected - image).std() > 1e-3
    torch.testing.assert_close(model(gain * (image + offset)) / gain - offset, expected, atol=1e-8, rtol=0)


def test_the_correction_does_not_grow_with_the_contrast_of_an_edge():
    model, image = shaken("equivariant").double(), create_image()
    run = model.for_image(image)
    corrections = []
    for contrast in 1e4, 1e7:
        edge = image + contrast * (torch.arange(48) > 20)
        corrections.append((run(edge) - edge).abs().max())
    assert corrections[1] < 2 * corrections[0]


@pytest.mark.parametrize("value", [0.0, 0.3, -1e30])
def test_a_constant_image_is_unchanged(value):
    image = torch.full((1, 3, 20, 33), value)
    assert torch.equal(shaken("equivariant")(image), image)


def test_an_image_gives_the_same_result_alone_and_in_a_batch():
    model, images = shaken("equivariant"), torch.cat([create_image(), 3 * create_image().square()]).float()
    torch.testing.assert_close(model(images), torch.cat([model(image) for image in images.split(1)]))


def test_the_gradient_in_the_input_matches_finite_differences():
    model, image = shaken("equivariant").double(), create_image(32).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: model(x) - x, image, eps=1e-8, atol=1e-6, fast_mode=True)


def test_an_empty_channel_has_a_finite_gradient():
    image = (create_image().float() * torch.tensor([1.0, 0, 1])[:, None, None]).requires_grad_()
    shaken("equivariant")(image).square().sum().backward()
    assert image.grad.isfinite().all()
