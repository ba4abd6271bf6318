"""The output check around users' models, and the note that it gives."""

import numpy as np
import pytest
import scipy.ndimage
import tifffile
import torch
import torch.nn.functional as F
from torch import nn

from fastdenoise import denoise
from fastdenoise.images.channel_layout import read_channel_layout
from fastdenoise.models.equivariant import EquivariantUNet
from fastdenoise.recipes.files import denoise_files
from tests.images.support import invoke
from tests.inference.test_no_harm import COLUMNS, MODEL, ROWS, WAVES, add_noise, compute_rmse

CLEAN = 0.3 + 0.4 * WAVES


class Filter(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def apply_mean_filter(x):
    return F.avg_pool2d(F.pad(x, (2,) * 4, "replicate"), 5, 1)


def apply_median_filter(x):
    return F.pad(x, (2,) * 4, "replicate").unfold(2, 5, 1).unfold(3, 5, 1).flatten(4).median(-1).values


def test_a_model_that_removes_only_noise_keeps_its_gain():
    noisy, model = add_noise(CLEAN), Filter(apply_mean_filter)
    assert compute_rmse(denoise(noisy, model), CLEAN) < 1.02 * compute_rmse(denoise(noisy, model, check=False), CLEAN)


@pytest.mark.parametrize(
    "function",
    [lambda x: x + 0.03, lambda x: 0.5 * x, torch.zeros_like, lambda x: x + 0.3 * (x * 1e4).sin()],
    ids=["offset", "gain", "black", "speckle"],
)
def test_a_broken_model_does_no_harm(function):
    noisy, model = add_noise(CLEAN), Filter(function)
    assert compute_rmse(denoise(noisy, model, check=False), CLEAN) > 0.04
    assert compute_rmse(denoise(noisy, model), CLEAN) < 1.023 * compute_rmse(noisy, CLEAN)  # 0.2 dB


def test_a_faint_periodic_pattern_is_put_back():
    pattern = np.sin(1.3 * COLUMNS + 0.5 * ROWS)
    result = denoise(add_noise(CLEAN + 0.05 * pattern), Filter(apply_mean_filter))
    assert 2 * np.mean((result - CLEAN) * pattern) > 0.025  # its amplitude; the filter alone leaves 0.001


def test_faint_diagonal_strokes_are_put_back():
    starts = np.random.default_rng(1).random(CLEAN.shape) < 0.02
    strokes = scipy.ndimage.binary_dilation(starts, np.eye(7))
    result = denoise(add_noise(CLEAN + 0.1 * strokes), Filter(apply_mean_filter))
    assert (result - CLEAN)[strokes].mean() > 0.08  # the filter alone leaves 0.03


def test_point_sources_are_put_back():
    is_source = (ROWS % 40 == 20) & (COLUMNS % 40 == 20)
    result = denoise(add_noise(CLEAN + 0.3 * is_source, 0.01), Filter(apply_mean_filter))
    assert (result - CLEAN)[is_source].mean() == pytest.approx(0.3, abs=0.02)


def test_a_model_that_fills_in_impulses_is_not_checked():
    noisy = np.where(np.random.default_rng(0).random(CLEAN.shape) < 0.05, 1, CLEAN)
    model = Filter(apply_median_filter)
    np.testing.assert_array_equal(denoise(noisy, model), denoise(noisy, model, check=False))
    assert compute_rmse(denoise(noisy, model), CLEAN) < 0.005


def test_the_command_and_the_report_name_the_file_where_it_backed_off(tmp_path):
    tifffile.imwrite(tmp_path / "noisy.tif", add_noise(CLEAN).astype("f4"))
    tifffile.imwrite(tmp_path / "pattern.tif", add_noise(np.sin(1.3 * COLUMNS + 0.5 * ROWS), 1e-4).astype("f4"))
    output = invoke("denoise", tmp_path, "-o", tmp_path / "out", "--report", tmp_path / "report.html").output
    (note,) = (line for line in output.splitlines() if line.startswith("note:"))
    assert "pattern.tif: backed off at " in note
    assert (tmp_path / "report.html").read_text().count("backed off at ") == 1


@pytest.fixture
def estimates(monkeypatch):
    """Collects the sample of each noise estimate of the built-in network."""
    samples, original = [], EquivariantUNet.for_image
    monkeypatch.setattr(
        EquivariantUNet, "for_image", lambda self, sample: samples.append(sample) or original(self, sample)
    )
    return samples


@pytest.mark.parametrize(
    ("options", "axes"), [({"imagej": True}, "ZCYX"), ({"ome": True}, "CZYX"), ({"ome": True}, "ZCYX"), ({}, "CZYX")]
)
def test_a_stack_has_one_estimate_for_each_channel(tmp_path, estimates, options, axes):
    clean = np.broadcast_to(CLEAN[:96, :96], (2, 3, 96, 96))
    noisy = np.moveaxis(add_noise(clean, np.array([0.03, 0.1])[:, None, None, None]), 0, axes.index("C"))
    path = tmp_path / "stack.tif"
    tifffile.imwrite(path, noisy.astype("f4"), photometric="minisblack", metadata={"axes": axes}, **options)
    assert read_channel_layout(path) == (2, 3 if axes[0] == "C" else 1)
    (outcome,) = denoise_files(path, tmp_path / "out", MODEL)
    assert len(estimates) == 2
    assert compute_rmse(tifffile.imread(outcome.target), CLEAN[:96, :96]) < 0.02


def test_a_frame_with_other_noise_than_its_stack_gets_its_own_estimate(estimates):
    noisy = add_noise(np.broadcast_to(CLEAN, (5, *CLEAN.shape)), np.array([0.03] * 4 + [0.003])[:, None, None])
    result = denoise(noisy[..., None], MODEL, stack=True)[..., 0]
    assert compute_rmse(result[0], CLEAN) < 0.01
    assert compute_rmse(result[4], CLEAN) < 0.002
    assert len(estimates) == 2
