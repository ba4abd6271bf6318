"""16-bit data keeps float32 accuracy on the device, whatever autocast and TF32 settings the caller has."""

import contextlib

import pytest
import torch
from torch import nn

from fastdenoise import PseudoISP, denoise, fit_pseudo_isp, train_noise2noise, train_smsda
from fastdenoise.data.synthetic.pool import ScenePool
from fastdenoise.inference.denoising import denoise_normalized
from tests.devices.support import compute_error_decibels, create_ramp, record_layer_outputs
from tests.recipes.support import quiet

pytestmark = pytest.mark.filterwarnings("ignore:the model is undertrained")


@contextlib.contextmanager
def reduce_precision(device):
    """Enables autocast, and TF32 for matrix products as well as convolutions."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with torch.autocast(device, torch.bfloat16), torch.autocast("cpu"):
            yield
    finally:
        matmul.fp32_precision = previous


@pytest.mark.parametrize("sigma", [2, 20])
@pytest.mark.parametrize("is_reduced", [False, True])
def test_denoise_agrees_with_float32_within_0_05_db(device, sigma, is_reduced):
    noisy, clean = create_ramp(sigma, side=192)
    expected = denoise(noisy, device="cpu")
    with reduce_precision(device) if is_reduced else contextlib.nullcontext():
        result = denoise(noisy, device=device)
    assert compute_error_decibels(result, clean) == pytest.approx(compute_error_decibels(expected, clean), abs=0.05)
    torch.testing.assert_close(result.float(), expected.float(), rtol=0, atol=1)


def test_pseudo_clean_targets_are_within_one_16_bit_count(device):
    photo = create_ramp(20, channel_count=3)[0].float() / 65535
    with reduce_precision(device):
        result = denoise_normalized(photo, device=device)
    torch.testing.assert_close(result, denoise_normalized(photo, device="cpu"), rtol=0, atol=1 / 65535)


@pytest.mark.parametrize("method", ["noise", "paper_synthesis"])
def test_pseudo_isp_synthesis_is_within_one_16_bit_count(device, method):
    camera, clean = PseudoISP(), create_ramp(0, 64, 3)[1][None] / 65535
    for layer in camera.to_raw_net[-1], camera.to_srgb_net[-1]:
        nn.init.normal_(layer.weight, std=0.3)
    # A noise level of zero makes the result independent of the device's generator.
    nn.init.constant_(camera.level_net[-1].bias, -100)
    if method == "noise":
        # The noise is then zero too, so compare the raw image from which it is computed.
        results = []
        camera.to_raw_net.register_forward_hook(lambda module, inputs, output: results.append(output))
        camera.noise(clean)
        with reduce_precision(device):
            camera.to(device).noise(clean.to(device))
        expected, result = results
    else:
        expected = camera.paper_synthesis(clean)
        with reduce_precision(device):
            result = camera.to(device).paper_synthesis(clean.to(device))
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=1 / 65535)


def test_fitting_pseudo_isp_ignores_the_callers_autocast(device):
    noisy, clean = (image.float() / 65535 for image in create_ramp(20, 64, 3))
    expected = fit_pseudo_isp(noisy, clean, quiet(1, device=device))
    with reduce_precision(device):
        camera = fit_pseudo_isp(noisy, clean, quiet(1, device=device))
    assert (camera.shaping - expected.shaping).norm() < 0.01 * expected.shaping.norm()


def test_generated_scenes_ignore_the_callers_autocast(device, monkeypatch):
    def generate_product(sampler, side):
        return torch.full((sampler.batch_size, 1), 1 + 2**-9, device=sampler.device) @ torch.ones(
            1, 1, device=sampler.device
        )

    monkeypatch.setattr("fastdenoise.data.synthetic.pool._SCENE_GENERATORS", [generate_product] * 6)
    with reduce_precision(device):
        pool = ScenePool(16, 16, torch.device(device))
    assert pool.images.unique().tolist() == [1 + 2**-9]


def test_training_does_not_round_16_bit_images(device):
    network, errors = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 1), nn.Conv2d(64, 3, 1)), []

    def record_error(layer, inputs, output):
        image, weight, bias = (x.detach().cpu().double() for x in (*inputs, layer.weight, layer.bias))
        errors.append((output.detach().cpu() - torch.conv2d(image, weight, bias)).abs().max())

    for layer in network:
        layer.register_forward_hook(record_error)
    shots = [create_ramp(20, 64, 3)[0]]
    with reduce_precision(device):
        train_noise2noise(shots, quiet(1, device=device), pairs=shots, network=network, batch=2)
    assert max(errors) < 1 / 65535


def test_smsda_trains_in_float32(device):
    with reduce_precision(device), record_layer_outputs() as outputs:
        train_smsda([create_ramp(0, 64)[0]], quiet(2, device=device), level=0.1)
    assert outputs == {(device, torch.float32)}
