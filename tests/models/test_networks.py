import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdenoise.inference.frames import FrameFormat, create_frame_denoiser
from fastdenoise.models.autoencoder import StackedAutoEncoder
from fastdenoise.models.blind import BlindUNet
from fastdenoise.models.equivariant import EquivariantUNet
from fastdenoise.models.inpainting import InpaintingNetwork
from fastdenoise.models.unet import FastUNet, PaperUNet

NETWORKS = {
    "fast": lambda: FastUNet(widths=(8, 8, 8, 8)),
    "fast-switch": lambda: FastUNet(1, widths=(8, 8), norm="switch"),
    "fast-4": lambda: FastUNet(4, widths=(8,)),
    "gated": lambda: FastUNet(widths=(10, 8), gated=True),
    "gated-switch": lambda: FastUNet(1, widths=(8,), norm="switch", gated=True),
    "inpainting": lambda: InpaintingNetwork(depth=2),
    "paper": lambda: PaperUNet(1),
    "blind": lambda: BlindUNet((8, 8)),
    "equivariant": lambda: EquivariantUNet((16, 8, 8, 8)),
    "equivariant-shallow": lambda: EquivariantUNet((8,)),
    "auto-encoder": lambda: StackedAutoEncoder(5, (12, 12), stride=3),
}


def shaken(name):
    """With random weights throughout, since some layers start at zero."""
    model = NETWORKS[name]().eval()
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model.requires_grad_(False)


def sample_input(model, *shape, **options):
    """For a network that inpaints, half of the pixels are dropped."""
    images = torch.rand(shape[0], model.channels, *shape[1:], **options)
    return images * (torch.rand_like(images[:, :1]) < 0.5) if isinstance(model, InpaintingNetwork) else images


def test_the_papers_network_has_the_papers_size():
    assert sum(parameter.numel() for parameter in PaperUNet().parameters()) == 991_203


@pytest.mark.parametrize("name", NETWORKS)
@given(st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_any_size_and_layout_gives_what_float64_does(name, height, width, transposed):
    model = shaken(name)
    x = sample_input(model, 2, height, width)
    x = x.mT if transposed else x
    result = model(x)
    assert result.shape == x.shape
    torch.testing.assert_close(result.double(), model.double()(x.double()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_no_pixel_acts_beyond_the_stated_reach(name):
    model = shaken(name).double()
    x = sample_input(model, 1, 16, 2 * model.reach + 3 * model.period + 16, dtype=torch.float64)
    run = model.for_image(x)
    for column in range(model.reach + model.period, model.reach + 2 * model.period, max(1, model.period // 4) | 1):
        changed = x.clone()
        changed[..., column] += 1
        (touched,) = ((run(changed) - run(x)).abs().amax((0, 1, 2)) > 0).nonzero(as_tuple=True)
        assert (touched - column).abs().max() <= model.reach


@pytest.mark.parametrize("name", NETWORKS)
def test_tiles_give_what_the_network_gives_on_the_whole_image(name):
    model = shaken(name)
    x = sample_input(model, 1, 37, 9 * model.reach + 100) * torch.linspace(0.2, 1, 9 * model.reach + 100)
    result = x[0].clone()
    with create_frame_denoiser(model, tile=1, mosaic="none", check=False, device="cpu") as denoiser:
        denoiser.denoise_in_place(result, FrameFormat(levels=(0.0, 1.0)))
    torch.testing.assert_close(result, model(x)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(name):
    model = NETWORKS[name]()
    x = torch.rand(0, model.channels, 20, 24, requires_grad=True)
    result = model(x)
    result.sum().backward()
    assert result.shape == x.grad.shape == x.shape
    assert not any(parameter.grad.any() for parameter in model.parameters())
