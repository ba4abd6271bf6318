import dataclasses
import os
import signal

import pytest
import torch

from fastdenoise import adapt, fit_pseudo_isp, load_model, train_built_in, train_noise2noise, train_smsda
from fastdenoise.data.corruptions import KINDS
from fastdenoise.models.serialization import read_file
from fastdenoise.models.unet import FastUNet
from fastdenoise.recipes import adaptation, noise_fitting
from fastdenoise.recipes.built_in import Scale
from fastdenoise.training import trainer
from tests.devices.support import create_switch_unet, record_layer_outputs
from tests.recipes.support import assert_same_weights, held_out_photo, quiet, soft_photo

pytestmark = pytest.mark.filterwarnings("ignore:the model is undertrained")

NOISE2NOISE_OPTIONS = {
    **{kind: {"noise": kind} for kind in KINDS},
    "neighbors": {},
    "pairs": {"pairs": [torch.zeros(3, 64, 64, dtype=torch.uint8)]},
    "mined": {"noise": "bernoulli", "ohem": 0.5, "norm": "switch"},
    "clean-targets": {"noise": "gaussian", "level": 25, "clean_targets": True},
    "paper": {"noise": "gaussian", "network": "paper"},
}


def create_8_bit_photo():
    return (held_out_photo()[:, :64, :64] * 255).byte()


def find_unchanged_weights(model, other):
    """The names of the matrices and kernels that are equal in both models."""
    pairs = zip(model.named_parameters(), other.parameters(), strict=True)
    return [name for (name, weight), other_weight in pairs if weight.dim() > 1 and torch.equal(weight, other_weight)]


def train_with_interrupt(run_training, training, step):
    """Interrupts the run after `step` steps, and returns the model that resuming its checkpoint gives."""
    run_step = trainer.Trainer.run_step

    def run_step_and_interrupt(run):
        loss = run_step(run)
        if run.checkpoint and run.state.step == step:
            os.kill(os.getpid(), signal.SIGINT)
        return loss

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "run_step", run_step_and_interrupt)
        patch.setattr(trainer, "_ACCELERATOR_STEPS_PER_READ", 1)
        with pytest.raises(KeyboardInterrupt):
            run_training(training)
    checkpointed, resumed = load_model(training.checkpoint), run_training(dataclasses.replace(training, resume=True))
    assert not find_unchanged_weights(resumed, checkpointed)
    return resumed


@pytest.mark.parametrize("name", NOISE2NOISE_OPTIONS)
def test_noise2noise_trains_every_weight_in_bfloat16(device, name):
    def run_training(steps):
        photos, options = [create_8_bit_photo().to(device)], NOISE2NOISE_OPTIONS[name]
        return train_noise2noise(photos, quiet(steps, device=None), batch=2, crop=32, **options)

    with record_layer_outputs() as outputs:
        after_one_step, model = run_training(1), run_training(3)
    assert (device, torch.bfloat16) in outputs
    assert all(tensor.is_cpu and tensor.isfinite().all() for tensor in model.state_dict().values())
    assert not find_unchanged_weights(model, after_one_step)


@pytest.mark.parametrize(
    "run_training",
    [
        pytest.param(
            lambda training: train_noise2noise(
                [create_8_bit_photo()], training, noise="gaussian", network=FastUNet(3, (16, 24), "switch"), batch=2
            ),
            id="noise2noise",
        ),
        pytest.param(lambda training: train_smsda([create_8_bit_photo()], training, greedy_share=0.6), id="smsda"),
        pytest.param(
            lambda training: train_smsda([create_8_bit_photo()], training, greedy_share=0.6, sampled=True), id="ssda"
        ),
    ],
)
def test_a_resumed_run_ends_with_the_same_weights(device, tmp_path, monkeypatch, run_training):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def run_seeded(training):
        torch.manual_seed(0)
        return run_training(training)

    resumed = train_with_interrupt(run_seeded, quiet(6, device=device, checkpoint=tmp_path / "run"), 3)
    assert_same_weights(resumed, run_seeded(quiet(6, device=device)))


@pytest.mark.parametrize("starts_on_cpu", [True, False])
def test_a_checkpoint_resumes_on_the_other_device(device, tmp_path, starts_on_cpu):
    first_device, second_device = ("cpu", device) if starts_on_cpu else (device, "cpu")

    def run_training(training):
        training = dataclasses.replace(training, device=second_device if training.resume else first_device)
        return train_noise2noise([create_8_bit_photo()], training, noise="gaussian", batch=2, crop=16)

    with record_layer_outputs() as outputs:
        train_with_interrupt(run_training, quiet(4, checkpoint=tmp_path / "run"), 2)
    assert {device_type for device_type, _ in outputs} == {"cpu", device}


def test_training_keeps_the_callers_generator_states(device):
    device_module = torch.get_device_module(device)
    before = torch.get_rng_state(), device_module.get_rng_state()
    train_noise2noise([create_8_bit_photo()], quiet(1, device=device), noise="gaussian", batch=2, crop=16)
    torch.testing.assert_close((torch.get_rng_state(), device_module.get_rng_state()), before)


def test_the_built_in_recipe_trains_on_generated_images(device):
    with record_layer_outputs() as outputs:
        model = train_built_in(quiet(2, device=device), Scale(batch=16, crop=16, pool=16))
    assert {device_type for device_type, _ in outputs} == {device}
    assert model.tail.weight.any()
    assert model.modulator.weight.any()


def test_pseudo_isp_learns_and_adds_noise_of_the_photos_level(device):
    clean = soft_photo()[:, :128, :128].to(device)
    noisy = clean + 0.02 * torch.randn_like(clean)
    with record_layer_outputs() as outputs:
        camera = fit_pseudo_isp(noisy, training=quiet(10, device=device))
    assert (device, torch.float32) in outputs
    camera.to(device)
    assert (camera(clean) - clean).std().item() == pytest.approx(0.02, rel=0.25)
    assert camera.paper_synthesis(clean[None]).isfinite().all()


@pytest.mark.parametrize("has_trusted_teacher", [True, False])
def test_adaptation_resumes_in_float32_and_returns_a_cpu_copy(device, tmp_path, monkeypatch, has_trusted_teacher):
    """The built-in model is trusted and gets clean images; an untrained one is not, and gets generated ones."""
    monkeypatch.setitem(noise_fitting.SCHEDULES, "cpu", noise_fitting.SCHEDULES["cpu"]._replace(steps=2, batch=2))
    monkeypatch.setattr(adaptation, "_POOL_SIZE", 16)
    monkeypatch.setattr(
        adaptation.AdaptationBudget,
        "for_training",
        lambda training: adaptation.AdaptationBudget(photo_count=1, round_count=2),
    )
    start = (load_model() if has_trusted_teacher else create_switch_unet()).to(device)
    noisy = (soft_photo()[:, :32, :64] + 0.03 * torch.randn(3, 32, 64)).to(device)
    clean = [held_out_photo()] if has_trusted_teacher else None
    with record_layer_outputs() as outputs:
        model = train_with_interrupt(
            lambda training: adapt([noisy], training, model=start, clean=clean),
            quiet(4, device=device, checkpoint=tmp_path / "run"),
            3,
        )
    assert outputs - {("cpu", torch.float32)} == {(device, torch.float32)}
    assert (next(model.parameters()).device.type, next(start.parameters()).device.type) == ("cpu", device)
    tensors, _ = read_file(tmp_path / "run")
    assert tensors["training/recipe/teacher_is_trusted"] == has_trusted_teacher
