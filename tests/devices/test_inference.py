import numpy as np
import pytest
import torch
from torch import nn

from fastdenoise import PseudoISP, denoise, load_model, save_model
from fastdenoise.images import metrics
from fastdenoise.models.autoencoder import StackedAutoEncoder
from fastdenoise.models.unet import FastUNet, PaperUNet
from tests.devices.support import create_ramp, create_switch_unet, record_layer_outputs
from tests.recipes.support import assert_same_weights, held_out_photo, write_png

MODELS = {
    "built-in": load_model,
    "switch": create_switch_unet,
    "paper": PaperUNet,
    "auto-encoder": lambda: StackedAutoEncoder(widths=(16,)),
    "plain": lambda: nn.Conv2d(3, 3, 3, padding=1),
}


def create_noisy_photo(height=45, width=67):
    return (held_out_photo()[:, :height, :width] + 0.05 * torch.randn(3, height, width)).clamp(0, 1)


@pytest.mark.parametrize("name", MODELS)
def test_each_model_gives_the_cpu_result_and_stays_on_its_device(device, name):
    model, noisy = MODELS[name](), create_noisy_photo()
    expected = denoise(noisy, model, device="cpu")
    assert not torch.allclose(expected, noisy, atol=1e-3)
    for model_device, image_device, compute_device in (
        ("cpu", "cpu", device),
        (device, device, None),
        (device, device, "cpu"),
    ):
        result = denoise(noisy.to(image_device), model.to(model_device), device=compute_device)
        assert (result.device.type, next(model.parameters()).device.type) == (image_device, model_device)
        torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("dtype", "white", "tolerance"),
    [("uint8", 255, 1), ("uint16", 65535, 1), ("int32", 4095, 1), ("float16", 1, 1e-3), ("float64", 1, 2e-5)],
)
def test_arrays_and_tensors_of_each_dtype_run_on_the_device_by_default(device, dtype, white, tolerance):
    with_alpha = torch.cat([create_noisy_photo(), torch.ones(1, 45, 67)])
    array = (with_alpha.movedim(0, -1).numpy() * white).astype(dtype)
    if array.dtype.kind == "f":
        array[3, 4, 0], array[20, 30, 1] = np.nan, np.inf
    expected = denoise(array, strength=0.8, device="cpu")
    with record_layer_outputs() as outputs:
        from_array = denoise(array, strength=0.8)
        from_tensor = denoise(torch.from_numpy(array).movedim(-1, 0).to(device), strength=0.8)
    assert outputs == {(device, torch.float32)}
    for result in from_array, from_tensor.cpu().movedim(0, -1).numpy():
        assert result.dtype == dtype
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol=0, atol=tolerance)


@pytest.mark.parametrize("on_device", [False, True])
def test_tiles_give_the_result_of_the_whole_image(device, on_device):
    model, noisy = create_switch_unet(), create_noisy_photo(130, 150)
    result = denoise(noisy.to(device if on_device else "cpu"), model, tile=100)
    torch.testing.assert_close(result.cpu(), denoise(noisy, model, device="cpu"), rtol=0, atol=2e-5)


def test_an_image_over_a_megapixel_is_sampled_on_the_device(device):
    model, noisy = FastUNet(1, (4,), "switch"), create_ramp(500, side=1040)[0]
    nn.init.normal_(model.tail.weight, std=0.02)
    result = denoise(noisy.to(device), model)
    torch.testing.assert_close(result.cpu().float(), denoise(noisy, model, device="cpu").float(), rtol=0, atol=1)


@pytest.mark.parametrize("create_model", [create_switch_unet, PseudoISP])
def test_a_model_on_the_device_is_saved_and_loads_on_the_cpu(device, tmp_path, create_model):
    model = create_model().to(device, memory_format=torch.channels_last)
    save_model(model, tmp_path / "model")
    assert_same_weights(load_model(tmp_path / "model"), model.cpu())


def test_metrics_accept_images_on_different_devices(device):
    noisy, clean = create_noisy_photo(), held_out_photo()[:, :45, :67]
    for metric in metrics.psnr, metrics.ssim:
        assert metric(noisy.to(device), clean) == metric(noisy, clean.to(device)) == metric(noisy, clean)


def test_the_commands_train_denoise_and_evaluate(device, tmp_path):
    pytest.importorskip("imagecodecs")
    from fastdenoise.recipes.evaluation import evaluate_folders
    from tests.images.support import invoke

    noisy, model = tmp_path / "noisy", tmp_path / "model.safetensors"
    write_png(noisy / "photo.png", create_noisy_photo(64, 64))
    write_png(tmp_path / "clean" / "photo.png", held_out_photo()[:, :64, :64])
    commands = (
        ("train", "noise2noise", noisy, "-o", model, "--steps", 2, "--batch", 2, "--crop", 16),
        ("denoise", noisy, "-o", tmp_path / "trained", "--model", model),
        ("denoise", noisy, "-o", tmp_path / "built-in", "--report", tmp_path / "report.html"),
    )
    for command in commands:
        with record_layer_outputs() as outputs:
            assert invoke(*command, "--device", device).exit_code == 0
        assert {device_type for device_type, _ in outputs} == {device}
    (before,), (after,) = (evaluate_folders(tmp_path / name, tmp_path / "clean") for name in ("noisy", "built-in"))
    assert after.psnr > before.psnr + 2
