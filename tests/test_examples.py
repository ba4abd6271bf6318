import importlib.util
import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.recipes.conftest import one_thread as one_thread
from tests.support.backends import Backend, activated
from tests.support.processes import run_python, torchrun

skimage = pytest.importorskip("skimage")


def parse_psnr_gain(output):
    before, after = map(float, re.findall(r"([\d.]+) dB", output))
    return after - before


def psnr_gain(*arguments):
    return parse_psnr_gain(run_python("examples/train_denoiser.py", *arguments).stdout)


@pytest.fixture
def example():
    """A fresh copy of the train_denoiser module, whose constants a test may change."""
    path = Path(__file__).parents[1] / "examples" / "train_denoiser.py"
    specification = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def train_briefly(example, backend):
    """Returns the losses and the model after four small steps."""
    example.CROP, example.BATCH, example.WIDTH = 32, 2, 16
    random.seed(0)
    torch.manual_seed(0)
    model, photo = example.Denoiser(), torch.from_numpy(skimage.data.chelsea()).movedim(2, 0) / 255
    with activated(backend):
        return example.train(model, [photo], 4, backend.device), model


def test_the_denoiser_trains_in_channels_last(example):
    layouts = []

    def record_layouts(module, inputs, output):
        if isinstance(module, (torch.nn.Conv2d, example.SwitchNorm2d, example.PatchOHEMLoss)):
            tensors = [tensor for tensor in (*inputs, *module.parameters()) if tensor.dim() == 4]
            layouts.extend((type(module), x.is_contiguous(memory_format=torch.channels_last)) for x in tensors)

    with torch.nn.modules.module.register_module_forward_hook(record_layouts):
        train_briefly(example, Backend("cpu"))
    assert set(layouts) == {(kind, True) for kind in (torch.nn.Conv2d, example.SwitchNorm2d, example.PatchOHEMLoss)}


def test_the_losses_on_triton_match_those_of_the_cpp_backend(example):
    expected_losses, expected_model = train_briefly(example, Backend("cpu"))
    losses, model = train_briefly(example, Backend("triton"))
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    # The target's noise dominates the loss, so the last gradients are the more sensitive check of the backward pass.
    gradient, expected_gradient = (
        torch.cat([parameter.grad.flatten() for parameter in each.parameters()]) for each in (model, expected_model)
    )
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@pytest.mark.gpu
def test_the_denoiser_learns_on_a_gpu_with_triton(example, capsys):
    with activated(Backend("triton", "cuda")):
        example.main(steps=60)
    output = capsys.readouterr().out
    assert "on cuda with the triton backend" in output
    assert parse_psnr_gain(output) > 4


def test_the_denoiser_learns_on_the_bundled_photos():
    assert psnr_gain("--steps", 60) > 4


def test_the_denoiser_learns_on_a_directory_of_mixed_files(tmp_path):
    photo = skimage.data.coffee()
    skimage.io.imsave(tmp_path / "color.JPG", photo)
    skimage.io.imsave(tmp_path / "alpha.png", np.dstack([photo, photo[..., 0]]))
    skimage.io.imsave(tmp_path / "gray.tif", photo[..., 1].astype(np.uint16) * 257)
    (tmp_path / "notes.txt").write_text("not a photo")
    (tmp_path / "._color.JPG").write_text("left by macOS")
    assert psnr_gain(tmp_path, "--steps", 40) > 3


def test_distributed_training_beats_chance():
    output = torchrun(2, "examples/train_distributed.py").stdout
    assert int(re.search(r"accuracy: (\d+)%", output)[1]) > 50


def test_the_detector_learns_from_hard_regions(capsys):
    pytest.importorskip("torchvision")
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_detector.py"))["main"](steps=60)
    assert int(re.search(r"correct in (\d+) of 20", capsys.readouterr().out)[1]) >= 15
