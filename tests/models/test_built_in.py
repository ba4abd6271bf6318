import functools
import io

import numpy as np
import pytest
import skimage
import torch
from PIL import Image, ImageDraw
from skimage.metrics import peak_signal_noise_ratio as psnr

from fastdenoise import denoise, train_built_in
from fastdenoise.models.blind import BlindUNet
from fastdenoise.models.serialization import BUILT_IN
from fastdenoise.recipes import built_in
from fastdenoise.recipes.built_in import Scale
from tests.recipes.support import assert_same_weights, photo, quiet, soft_photo
from tests.recipes.test_adaptation import with_correlated_noise
from tests.training.test_checkpoints import write_checkpoint


def as_8_bits(image):
    return (image.clamp(0, 1) * 255).round().byte().movedim(0, -1).numpy()


def through_jpeg(pixels, quality):
    Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=quality)
    return np.array(Image.open(file))


def test_the_weights_are_small():
    assert BUILT_IN.stat().st_size < 5e6


def test_a_camera_jpeg_gains():
    clean = as_8_bits(soft_photo())
    noisy = through_jpeg(as_8_bits(with_correlated_noise(soft_photo())), 92)
    assert psnr(clean, denoise(noisy)) > psnr(clean, noisy) + 4


def test_a_12_bit_micrograph_gains():
    clean = skimage.data.cell()[100:500, 150:550] / 255 * 3000
    noisy = (np.random.default_rng(0).poisson(clean / 100) * 100).astype(np.uint16)
    assert (
        psnr(clean, denoise(noisy).astype(float), data_range=4095)
        > psnr(clean, noisy.astype(float), data_range=4095) + 12
    )


def test_single_photons_on_exact_black_are_not_taken_for_a_drawing():
    clean = np.full((128, 128), 0.02)
    noisy = np.random.default_rng(0).poisson(clean * 5) / 5
    assert psnr(clean, denoise(noisy), data_range=1) > psnr(clean, noisy, data_range=1) + 6


def screenshot():
    image = Image.new("RGB", (400, 300), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 400, 30), "steelblue")
    for line in range(15):
        draw.text(
            (8, 8 + 19 * line), "def denoise(image, model=None): return 0.25 * x[i]", "black", font_size=10 + line % 5
        )
    return np.array(image)


def line_drawing():
    image = Image.new("L", (300, 300), 255)
    draw = ImageDraw.Draw(image)
    for step in range(0, 150, 7):
        draw.ellipse((step, step, 300 - step, 300 - step // 2), outline=0)
        draw.line((0, 2 * step, 300, 300 - step), fill=0)
    return np.array(image)


def test_a_page_with_noise_clipped_at_white_is_still_denoised():
    clean = screenshot()[32:]
    noisy = (clean + np.random.default_rng(0).normal(0, 20, clean.shape)).clip(0, 255).astype(np.uint8)
    assert psnr(clean, denoise(noisy)) > psnr(clean, noisy) + 1


UNHARMED = {
    "flat": lambda: np.full((70, 90, 3), (90, 120, 200), np.uint8),
    "black": lambda: np.zeros((64, 64), np.uint8),
    "saturated": lambda: np.full((64, 64, 3), 255, np.uint8),
    "one pixel": lambda: np.full((1, 1, 3), 77, np.uint8),
    "tiny": lambda: skimage.data.astronaut()[::64, ::64],
    "icon": lambda: np.array(Image.fromarray(skimage.data.astronaut()).resize((24, 24))),
    "grass": skimage.data.grass,
    "gravel": skimage.data.gravel,
    "fur": lambda: as_8_bits(photo("chelsea")),
    "screenshot": screenshot,
    "line drawing": line_drawing,
}


@pytest.mark.parametrize("name", UNHARMED)
def test_images_without_noise_come_back_unharmed(name):
    image = UNHARMED[name]()
    assert np.mean((denoise(image) - image.astype(float)) ** 2) <= 255**2 / 10**4  # 40 dB


def test_training_anew_learns_to_denoise(monkeypatch):
    monkeypatch.setattr(built_in, "_CACHED_IMAGE_COUNT", 96)
    model, clean = train_built_in(quiet(60), Scale(16, 32, 16)), photo("rocket")
    noisy = as_8_bits(clean + 0.05 * torch.randn_like(clean))
    assert psnr(as_8_bits(clean), denoise(noisy, model)) > psnr(as_8_bits(clean), noisy) + 1


@pytest.mark.filterwarnings("ignore:the model is undertrained")
def test_a_resumed_run_gives_the_weights_of_an_uninterrupted_one(tmp_path, monkeypatch):
    monkeypatch.setattr(built_in, "_CACHED_IMAGE_COUNT", 32)
    monkeypatch.setattr(built_in, "_CPU_STEPS_PER_BATCH", 2)
    run_training = functools.partial(train_built_in, scale=Scale(16, 16, 16))
    resumed = train_built_in(write_checkpoint(tmp_path / "run", run_training, steps=5))
    assert_same_weights(resumed, run_training(quiet(5)))


@pytest.mark.filterwarnings("ignore:the model is undertrained")
def test_a_checkpoint_with_the_architecture_of_0_3_0_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(built_in, "EquivariantUNet", BlindUNet)
        patch.setattr(built_in.BuiltInRecipe, "forward", lambda self, _: self.model(self._batch.noisy).square().mean())
        training = write_checkpoint(tmp_path / "run", functools.partial(train_built_in, scale=Scale(16, 16, 16)))
    assert type(train_built_in(training)) is BlindUNet
