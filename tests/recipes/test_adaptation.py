import functools
import math
import re
import signal
from pathlib import Path
from unittest import mock

import pytest
import scipy.ndimage
import torch
from torch import nn

from fastdenoise import adapt, denoise, train_noise2noise
from fastdenoise.recipes import adaptation
from fastdenoise.recipes.adaptation import Adaptation, AdaptationBudget
from fastdenoise.recipes.model_comparison import AdaptationResult
from tests.images.support import invoke
from tests.recipes.support import (
    assert_same_weights,
    held_out_photo,
    psnr,
    quiet,
    shorten_noise_fitting,
    soft_photo,
    tiny_unet,
    training_photos,
    write_png,
)
from tests.training.test_checkpoints import write_checkpoint


def with_correlated_noise(clean, seed=0):
    white = torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed))
    noise = torch.from_numpy(scipy.ndimage.gaussian_filter(white.numpy(), (0.7, 0.9, 0.9)))
    return clean + noise / noise.std() * 0.08 * (0.1 + clean).sqrt()


@functools.cache
def white_noise_denoiser():
    return train_noise2noise(training_photos(), quiet(150), noise="gaussian", network=tiny_unet(), batch=8, crop=32)


@pytest.fixture
def three_short_rounds(monkeypatch):
    monkeypatch.setattr(AdaptationBudget, "for_training", lambda _: AdaptationBudget(2, 3))
    monkeypatch.setattr(adaptation, "_CROP_SIZE", 32)
    shorten_noise_fitting(monkeypatch, steps=30)


@pytest.mark.usefixtures("three_short_rounds")
def test_the_loop_does_not_collapse_from_a_weak_start():
    start, clean = white_noise_denoiser(), soft_photo()
    noisy, by_round, prepare = with_correlated_noise(clean), [], Adaptation.prepare

    def scoring(recipe, step, progress):
        if int(progress * 3) == len(by_round):
            by_round.append(psnr(denoise(noisy, recipe.model), clean))
        prepare(recipe, step, progress)

    with mock.patch.object(Adaptation, "prepare", scoring):
        adapted = adapt([noisy], quiet(240), model=start)
    before, first, second = by_round
    last = psnr(denoise(noisy, adapted), clean)
    assert before + 1 < first < min(second, last)
    assert last > before + 2.5
    assert psnr(denoise(noisy, start), clean) == before


@pytest.mark.usefixtures("three_short_rounds")
@pytest.mark.parametrize("interrupted_fit", [2, 3])
def test_ctrl_c_during_fitting_resumes_to_the_same_weights(tmp_path, monkeypatch, interrupted_fit):
    shorten_noise_fitting(monkeypatch)
    monkeypatch.setattr(adaptation, "_MAX_TRUSTED_NOISE_RATIO", 0)  # so that every round fits again
    photos, options = [with_correlated_noise(held_out_photo()[:, :64, :64])], {"clean": training_photos()}
    unbroken = adapt(photos, quiet(6), model=white_noise_denoiser(), **options)
    fit, calls = adaptation.fit_pseudo_isp, []

    def failing(*arguments, **keywords):
        calls.append(1)
        if len(calls) == interrupted_fit:
            raise KeyboardInterrupt
        return fit(*arguments, **keywords)

    with mock.patch.object(adaptation, "fit_pseudo_isp", failing), pytest.raises(KeyboardInterrupt):
        adapt(photos, quiet(6, checkpoint=tmp_path / "run"), model=white_noise_denoiser(), **options)
    resumed = adapt(photos, quiet(6, checkpoint=tmp_path / "run", resume=True), model=white_noise_denoiser(), **options)
    assert_same_weights(resumed, unbroken)


@pytest.mark.usefixtures("three_short_rounds")
def test_a_trusted_teacher_is_kept_through_the_rounds_and_through_a_resume(tmp_path):
    photos, options = [with_correlated_noise(soft_photo()[:, :96, :96])], {"clean": training_photos()}
    with mock.patch.object(adaptation, "fit_pseudo_isp", wraps=adaptation.fit_pseudo_isp) as fit:
        unbroken = adapt(photos, quiet(6), **options)
    assert fit.call_count == 1
    forward = Adaptation.forward

    def interrupting(recipe, progress):
        if progress == 0.5:
            signal.raise_signal(signal.SIGINT)
        return forward(recipe, progress)

    with mock.patch.object(Adaptation, "forward", interrupting), pytest.raises(KeyboardInterrupt):
        adapt(photos, quiet(6, checkpoint=tmp_path / "run"), **options)
    assert_same_weights(adapt(photos, quiet(6, checkpoint=tmp_path / "run", resume=True), **options), unbroken)


class Foreign(nn.Module):
    """Its `view` needs the usual memory layout."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1))
        self.last = nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, x):
        features = self.layers(x)
        return x + 0.01 * self.last(features.view(len(x), -1).relu().view(features.shape))


@pytest.mark.usefixtures("three_short_rounds")
@pytest.mark.parametrize("build", [Foreign, lambda: tiny_unet(1), tiny_unet], ids=["foreign", "gray", "color"])
def test_any_module_adapts_to_a_mix_of_gray_color_flat_and_odd_photos(monkeypatch, build):
    shorten_noise_fitting(monkeypatch)
    photos = [with_correlated_noise(held_out_photo()[:, :47, :35]), torch.full((1, 33, 40), 200, dtype=torch.uint8)]
    model = build()
    nn.init.normal_(list(model.parameters())[-1], std=0.01)  # the identity would remove no noise, and learn none
    adapted = adapt(photos, quiet(3), model=model, clean=[held_out_photo()[:1]])
    assert type(adapted) is type(model)
    assert any(not torch.equal(*pair) for pair in zip(adapted.parameters(), model.parameters(), strict=True))


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shorten_noise_fitting(monkeypatch)
    write_png(Path("in/photo.png"), with_correlated_noise(held_out_photo()))
    write_png(Path("in/tiny.png"), torch.rand(3, 2, 2))
    return Path("in")


@pytest.mark.parametrize("error_reduction", [1e-6, -1e-6])
def test_denoise_adapts_first_and_uses_the_result_only_where_it_gains(directory, monkeypatch, error_reduction):
    monkeypatch.setattr(AdaptationResult, "estimate_error_reduction", lambda *_: error_reduction)
    assert invoke("denoise", directory, "-o", "plain").exit_code == 0
    result = invoke("denoise", directory, "-o", "adapted", "--minutes", 0.001)
    assert result.exit_code == 0
    assert {path.name for path in Path("adapted").iterdir()} == {"photo.png", "tiny.png"}
    is_kept = Path("adapted/photo.png").read_bytes() == Path("plain/photo.png").read_bytes()
    assert is_kept == ("photo.png: kept the starting model" in result.output) == (error_reduction < 0)


def test_denoise_rejects_an_adaptation_that_does_harm(directory, monkeypatch):
    monkeypatch.setattr(adaptation, "_MAX_TRUSTED_NOISE_RATIO", math.inf)
    monkeypatch.setattr(Adaptation, "average_with_teacher_weights", lambda self: self.model.tail.weight.data.mul_(1.5))
    assert invoke("denoise", directory, "-o", "plain").exit_code == 0
    assert invoke("denoise", directory, "-o", "adapted", "--minutes", 0.001).exit_code == 0
    assert Path("adapted/photo.png").read_bytes() == Path("plain/photo.png").read_bytes()


def test_a_run_resumes_without_naming_its_model_which_may_have_been_the_built_in_one(tmp_path, monkeypatch):
    shorten_noise_fitting(monkeypatch)
    photos, options = [with_correlated_noise(held_out_photo()[:, :64, :64])], {"clean": training_photos()}
    run_training = functools.partial(adapt, photos, model=white_noise_denoiser(), **options)
    resumed = adapt(photos, write_checkpoint(tmp_path / "run", run_training), **options)
    assert_same_weights(resumed, run_training(quiet(4)))


def test_train_adapt_names_every_bad_file_also_outside_its_sample(directory):
    for index in range(8):
        Path(f"in/{index}.png").write_bytes(Path("in/photo.png").read_bytes()[: 500 if index in (0, 4) else None])
    result = invoke("train", "adapt", directory, "-o", "model", "--steps", 1)  # samples 2.png and 7.png
    assert result.exit_code == 1
    assert re.findall(r"in/(\w+)\.png", result.stderr) == ["0", "4", "tiny"]


def test_a_bad_tensor_is_named_by_its_index_in_the_list():
    with pytest.raises(ValueError, match=r"^image 2 is too small"):
        adapt([torch.rand(40, 40), torch.rand(40, 40), torch.rand(8, 8)], quiet(1))


@pytest.mark.usefixtures("three_short_rounds")
def test_a_teacher_that_is_not_trusted_has_none_of_its_estimates_cropped(monkeypatch):
    monkeypatch.setattr(adaptation, "_MAX_TRUSTED_NOISE_RATIO", 0)
    with mock.patch.object(adaptation, "CropSampler") as crops:
        adapt([with_correlated_noise(held_out_photo()[:, :64, :64])], quiet(1), model=tiny_unet())
    crops.assert_called_once()
    crops.return_value.sample.assert_not_called()


def test_ctrl_c_while_adapting_leaves_no_output(directory, monkeypatch):
    before = {path: path.read_bytes() for path in directory.iterdir()}
    monkeypatch.setattr(adaptation, "fit_pseudo_isp", mock.Mock(side_effect=KeyboardInterrupt))
    assert invoke("denoise", directory, "-o", "out", "--minutes", 1).exit_code == 130
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
