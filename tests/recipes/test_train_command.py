import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fastdenoise
from fastdenoise import load_model, save_model
from fastdenoise.cli.train import Noise
from fastdenoise.data.corruptions import KINDS
from tests.images.support import invoke
from tests.recipes.support import assert_same_weights, shorten_noise_fitting, tiny_unet, training_photos, write_png
from tests.support.processes import torchrun

SMALL = "--batch", 2, "--crop", 16, "--device", "cpu"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in "[a] é", "second":
        for index, photo in enumerate(training_photos()):
            write_png(tmp_path / directory / f"{index}.PNG", photo[:, :64, :64] + 0.05 * torch.randn(3, 64, 64))
    Path("[a] é/Thumbs.db").write_bytes(b"x")
    return tmp_path / "[a] é"


@pytest.mark.filterwarnings("ignore:the model is undertrained")
@pytest.mark.parametrize(
    "arguments",
    [
        ("noise2noise", *SMALL),
        ("noise2noise", "--pairs", "second", "--norm", "switch", "--ohem", 0.5, *SMALL),
        ("noise2noise", "--noise", "poisson-gaussian", "--level", "0.001:0.01", "--network", "paper", *SMALL),
        ("noise2noise", "--pairs", "second", "--validation", "second", "--validation-pairs", "[a] é", *SMALL),
        ("smsda", "--validation", "second"),
        ("adapt", "--clean", "second"),
    ],
)
def test_each_method_writes_a_model_that_denoise_takes(photos, monkeypatch, arguments):
    shorten_noise_fitting(monkeypatch)
    assert invoke("train", *arguments, photos, "-o", "new/model", "--steps", 2).exit_code == 0
    assert [path.name for path in Path("new").iterdir()] == ["model"]
    assert invoke("denoise", photos, "-o", "clean", "--model", "new/model").exit_code == 0
    assert len(list(Path("clean").iterdir())) == 3


def test_the_command_offers_every_corruption():
    assert list(Noise) == list(KINDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("noise2noise", "empty", "-o", "model"), "no images"),
        (("noise2noise", "absent", "-o", "model"), "no such directory: absent"),
        (("noise2noise", "second", "--pairs", "few", "-o", "model"), "only in second: 1.PNG, 2.PNG"),
        (("noise2noise", "second", "--pairs", "second", "-o", "model"), "got second for both"),
        (("noise2noise", "broken", "-o", "model"), "broken/[b].png"),
        (("noise2noise", "second", "-o", "old/model"), "old"),
        (("noise2noise", "second", "-o", "old"), "old exists; pass --overwrite"),
        (("noise2noise", "second", "-o", "unfinished"), "pass --resume"),
        (("noise2noise", "second", "-o", "model", "--resume"), "no checkpoint"),
        (("noise2noise", "second", "-o", "model", "--device", "abacus"), "device must be"),
        (("noise2noise", "second", "-o", "model", "--learning-rate", 0), "learning_rate must be"),
        (("noise2noise", "second", "-o", "model", "--validation", "broken"), "broken/[b].png"),
        (("noise2noise", "second", "-o", "model", "--validation-pairs", "few"), "requires --validation"),
        (("smsda", "second", "-o", "second/0.PNG", "--overwrite"), "named like an image"),
        (("adapt", "second", "-o", "model", "--model", "second/0.PNG"), "is not a fastdenoise model"),
        (("adapt", "second", "-o", "old", "--model", "old", "--overwrite"), "would replace the input"),
    ],
)
def test_bad_input_is_reported_before_training_and_nothing_is_lost(arguments, message):
    for directory in "empty", "broken":
        Path(directory).mkdir()
    write_png(Path("few/0.PNG"), torch.rand(3, 64, 64))
    Path("broken/[b].png").write_bytes(Path("few/0.PNG").read_bytes()[:500])
    save_model(tiny_unet(), "old")
    save_model(tiny_unet(), "unfinished.checkpoint")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    result = invoke("train", *arguments, "--steps", 10**6)
    assert result.exit_code == 1
    assert message in result.stderr
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_log_directory_gets_the_validation_curve(photos):
    options = "--validation", "second", "--log-dir", "log", "--steps", 2, *SMALL
    assert invoke("train", "noise2noise", photos, "-o", "model", *options).exit_code == 0
    assert [event.step for event in EventAccumulator("log").Reload().Scalars("validation_psnr")] == [2]


def test_a_diverged_run_writes_no_model(photos):
    result = invoke("train", "noise2noise", photos, "-o", "model", "--learning-rate", 1, "--steps", 3, *SMALL)
    assert result.exit_code == 1
    assert "training diverged" in result.stderr
    assert not Path("model").exists()


@pytest.mark.parametrize("options", [(), ("--overwrite",)])
def test_a_second_run_cannot_write_the_same_model(photos, monkeypatch, options):
    command, results = ("train", "smsda", photos, "-o", "model", *options), []

    def start_second_run(*arguments, **_):
        monkeypatch.setattr(fastdenoise, "train_smsda", None)
        results.append(invoke(*command))
        return tiny_unet()

    monkeypatch.setattr(fastdenoise, "train_smsda", start_second_run)
    assert invoke(*command).exit_code == 0
    assert results[0].exit_code == 1
    assert "another run is writing model" in results[0].stderr


def test_a_file_that_appears_during_training_is_kept_and_so_is_the_model(photos, monkeypatch):
    model = tiny_unet()
    monkeypatch.setattr(fastdenoise, "train_smsda", lambda *_, **__: Path("model").write_text("other") and model)
    assert invoke("train", "smsda", photos, "-o", "model").exit_code == 1
    assert Path("model").read_text() == "other"
    assert_same_weights(load_model("model.checkpoint"), model)


def test_ctrl_c_then_resume_gives_the_weights_of_an_unbroken_run(photos):
    command = "train", "noise2noise", photos, "--noise", "gaussian", "--steps", 40, *SMALL
    arguments = [sys.executable, "-m", "fastdenoise", *map(str, command), "-o", "broken"]
    environment = {**os.environ, "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, env=environment) as process:
        process.stderr.read(1)  # the progress bar has started
        process.send_signal(signal.SIGINT)
        assert b"add --resume" in process.stderr.read()
    assert process.returncode == 130
    assert not Path("broken").exists()
    assert invoke(*command, "-o", "broken", "--resume").exit_code == 0
    assert invoke(*command, "-o", "whole").exit_code == 0
    assert_same_weights(load_model("broken"), load_model("whole"))


def test_processes_under_torchrun_draw_their_own_batches_and_end_with_the_same_weights(tmp_path):
    torchrun(2, "-m", "tests.recipes.distributed_checks", tmp_path / "second", tmp_path / "model")
    assert load_model(tmp_path / "model").tail.weight.any()
