"""The learning rate, optimizer, clipping, callbacks, validation, and the check of the result."""

import copy
import functools
import math
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from fastdenoise import DivergedError, adapt, train_noise2noise, train_smsda
from fastdenoise.training import trainer
from tests.recipes.support import assert_same_weights, held_out_photo, quiet, tiny_unet, training_photos
from tests.training.support import ProbedRecipe, ResidualFilter, create_interrupt_callback


def train_filter(training, network=None, **options):
    options = {"noise": "gaussian", "level": 25, "batch": 2, "crop": 16, **options}
    return train_noise2noise(training_photos(), training, network=network or ResidualFilter(), **options)


class RecordingSGD(torch.optim.SGD):
    """Records the learning rates and the gradient norm of each step."""

    def __init__(self, parameters, records, **options):
        super().__init__(parameters, **options)
        self.records = records

    def step(self):
        gradients = [parameter.grad for group in self.param_groups for parameter in group["params"]]
        self.records.append(([group["lr"] for group in self.param_groups], float(nn.utils.get_total_norm(gradients))))
        super().step()


@pytest.mark.parametrize(("learning_rate", "expected"), [(None, [0.01, 0.002]), (0.03, [0.03, 0.03])])
def test_the_schedule_scales_the_rates_of_the_callers_optimizer(learning_rate, expected):
    network, records = ResidualFilter(), []
    groups = [{"params": [network.filter.weight]}, {"params": [network.filter.bias], "lr": 0.002}]
    optimizer = RecordingSGD(groups, records, lr=0.01)
    train_filter(quiet(100, optimizer=optimizer, learning_rate=learning_rate), network)
    rates = torch.tensor([rates for rates, _ in records])
    assert rates.amax(0).tolist() == pytest.approx(expected)
    assert (rates[[0, -1]] < 0.05 * rates.amax(0)).all()
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.002]


def test_the_learning_rate_scales_the_first_update_of_adam_and_muon():
    updates = []
    for learning_rate in 1e-3, 4e-3:
        recipe = ProbedRecipe()
        nn.init.constant_(recipe.model.tail.weight, 0.01)
        before = nn.utils.parameters_to_vector(recipe.parameters()).detach()
        trainer.train(recipe, quiet(1, learning_rate=learning_rate))
        updates.append(torch.cat([parameter.detach().flatten() for parameter in recipe.parameters()]) - before)
    assert updates[0].abs().median() > 1e-6
    torch.testing.assert_close(updates[1], 4 * updates[0], rtol=0.01, atol=1e-7)


def test_an_optimizer_of_another_network_is_refused():
    with pytest.raises(ValueError, match="not the trained network's"):
        train_filter(quiet(1, optimizer=torch.optim.SGD(ResidualFilter().parameters())))


@pytest.mark.parametrize(("clip_norm", "low", "high"), [(None, 0.999, 1.001), (0.1, 0.099, 0.101), (math.inf, 10, 1e9)])
def test_gradients_are_clipped(clip_norm, low, high):
    records = []
    optimizer = functools.partial(RecordingSGD, records=records, lr=1e-7)
    loss = nn.MSELoss(reduction="sum")
    train_filter(quiet(3, optimizer=optimizer, gradient_clip_norm=clip_norm), loss=loss)
    assert all(low < norm < high for _, norm in records)


def test_callbacks_get_each_steps_loss_and_validation_does_not_affect_training():
    history, plain_history, losses = [], [], []

    def compute_loss(result, target):
        losses.append((result - target).square().mean())
        return losses[-1]

    def create_network():
        network = ResidualFilter()
        network.filter = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.1), network.filter)
        return network

    training = quiet(50, callbacks=[history.append], validation=[held_out_photo()])
    train_filter(training, create_network(), loss=compute_loss)
    assert [(metrics.step, metrics.loss) for metrics in history] == [(i, x.item()) for i, x in enumerate(losses, 1)]
    assert [metrics.step for metrics in history if metrics.validation_psnr is not None] == [25, 50]
    assert 0 < history[0].seconds < history[-1].seconds
    train_filter(quiet(50, callbacks=[plain_history.append]), create_network(), loss=compute_loss)
    assert [metrics.loss for metrics in plain_history] == [metrics.loss for metrics in history]


@pytest.mark.parametrize("source", ["noise", "pairs", "neighbors", "smsda"])
def test_validation_psnr_matches_its_definition(source):
    """The noise has 20 dB against the clean image, and 17 dB against a second noisy one."""
    clean, history = torch.full((2, 3, 64, 64), 0.5), []
    shots = clean + 0.1 * torch.randn(2, *clean.shape)
    images = {"pairs": list(zip(*shots, strict=True)), "neighbors": shots[0]}.get(source, clean)
    training = quiet(1, learning_rate=1e-9, validation=images, callbacks=[history.append])
    if source == "smsda":
        model = train_smsda(images, training, level=2.55)
        expected = (
            -10 * (model(clean[:, :1, :32, :32] + 0.01 * torch.randn(2, 1, 32, 32)) - 0.5).square().mean().log10()
        )
    else:
        noise = {"noise": "gaussian", "level": 25.5} if source == "noise" else {}
        train_noise2noise(images, training, network=ResidualFilter(), crop=16, **noise)
        expected = 20 if source == "noise" else 17
    assert history[0].validation_psnr == pytest.approx(torch.as_tensor(expected).item(), abs=0.15)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_best_weights_are_kept(tmp_path, is_interrupted):
    network, snapshots = ResidualFilter(), {}

    def corrupt_weights(metrics):
        snapshots[metrics.step] = copy.deepcopy(network)
        network.filter.bias.data += metrics.step == 51

    options = {"validation": [held_out_photo()], "checkpoint": tmp_path / "run"}
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            train_filter(quiet(100, callbacks=[corrupt_weights, create_interrupt_callback(60)], **options), network)
        network = ResidualFilter()
    model = train_filter(quiet(100, callbacks=[corrupt_weights], resume=is_interrupted, **options), network)
    assert_same_weights(model, snapshots[50])


@pytest.mark.parametrize(
    ("validation", "message"),
    [([torch.rand(2, 32, 32)], "must have 3 channels"), ([torch.rand(32, 32)], "needs validation pairs")],
)
def test_unsuitable_validation_images_are_refused(validation, message):
    with pytest.raises(ValueError, match=message):
        train_noise2noise([tuple(torch.rand(2, 3, 32, 32))], quiet(10**9, validation=validation))


def test_adaptation_refuses_validation_rather_than_ignore_it():
    photos = [held_out_photo()]
    with pytest.raises(ValueError, match="validation is supported only"):
        adapt(photos, quiet(1, validation=photos), model=tiny_unet(), clean=photos)


@pytest.mark.parametrize("create_network", [ResidualFilter, tiny_unet])
def test_a_run_that_ends_worse_than_its_start_raises_and_restores_the_weights(create_network):
    network = create_network()
    initial = copy.deepcopy(network)
    with pytest.raises(DivergedError, match=r"diverged by step 10: the PSNR fell from 20\.\d to"):
        train_filter(quiet(10, learning_rate=0.03), network, loss=lambda result, target: -(result - target).square())
    assert_same_weights(network, initial)


def test_corrupt_running_statistics_are_an_error_although_the_training_loss_is_normal():
    network = nn.Sequential(nn.BatchNorm2d(3, momentum=0), ResidualFilter())
    with pytest.raises(DivergedError, match="PSNR fell"):
        train_filter(quiet(2, callbacks=[lambda _: network[0].running_var.fill_(1e-3)]), network)


def test_a_long_run_that_stays_worse_than_its_input_raises(monkeypatch):
    monkeypatch.setattr(trainer, "_MIN_STEPS_TO_BEAT_INPUT", 5)
    with pytest.raises(DivergedError, match=r"model's input is 20\.\d dB"):
        train_filter(quiet(5), nn.Conv2d(3, 3, 1))


def test_the_log_holds_curves_and_samples(tmp_path):
    history = []
    train_filter(quiet(50, log_directory=tmp_path, validation=[held_out_photo()], callbacks=[history.append]))
    log = EventAccumulator(str(tmp_path)).Reload()
    assert [(event.step, event.value) for event in log.Scalars("loss")] == [(m.step, m.loss) for m in history]
    assert log.Scalars("validation_psnr")[-1].value == pytest.approx(history[-1].validation_psnr)
    samples = log.Images("source, result, target")
    assert [(image.step, image.height, image.width) for image in samples] == [(25, 48, 32), (50, 48, 32)]


def test_a_missing_tensorboard_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ModuleNotFoundError, match=r"fastdenoise\[tensorboard\]"):
        train_filter(quiet(1, log_directory=tmp_path))
