"""What a resume accepts and refuses."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import skimage
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastdenoise import adapt, load_model, train_noise2noise
from fastdenoise.models.serialization import read_file
from fastdenoise.models.unet import FastUNet
from fastdenoise.training.locking import lock_output
from fastdenoise.training.trainer import train
from tests.recipes.support import assert_same_weights, quiet, shorten_noise_fitting
from tests.training.support import ProbedRecipe, ResidualFilter, create_interrupt_callback

FORMAT_1 = Path(__file__).parents[1] / "data" / "format_1"
ADAM, MUON = "training/optimiser/0/0/", "training/optimiser/1/0/"


def write_checkpoint(path, run_training, steps=4, **options):
    """Interrupts a run after 2 steps, and returns the options that resume it."""
    with pytest.raises(KeyboardInterrupt):
        run_training(quiet(steps, checkpoint=path, callbacks=[create_interrupt_callback(2)], **options))
    return quiet(steps, checkpoint=path, resume=True, **options)


def edit_checkpoint(path, edit):
    tensors, header = read_file(path)
    edit(tensors, header)
    safetensors.torch.save_file(tensors, path, {"fastdenoise": json.dumps(header)})


def test_a_checkpoint_of_0_3_0_resumes_where_it_stopped(tmp_path):
    resumed, uninterrupted = ProbedRecipe(widths=(16,)), ProbedRecipe(widths=(16,))
    resumed.method_name = "Eventful"  # the subclass that wrote the file
    train(resumed, quiet(40, checkpoint=shutil.copy(FORMAT_1 / "checkpoint.safetensors", tmp_path), resume=True))
    train(uninterrupted, quiet(40))
    assert resumed.progress_values == uninterrupted.progress_values[38:]
    assert torch.cosine_similarity(*(each.model.tail.weight.flatten() for each in (resumed, uninterrupted)), 0) > 0.9


@pytest.mark.filterwarnings("ignore:the model is undertrained")
@pytest.mark.parametrize("name", ["custom", "adaptation"])
def test_other_checkpoints_of_0_3_0_resume(tmp_path, monkeypatch, name):
    """0.3.0 trained a custom network's 1×1 convolutions with Muon."""
    shorten_noise_fitting(monkeypatch)
    photos, history = [torch.from_numpy(skimage.data.astronaut()).movedim(-1, 0)[:, :64, :64]], []
    path = Path(shutil.copy(FORMAT_1 / f"checkpoint-{name}.safetensors", tmp_path))
    training = quiet(4, checkpoint=path, resume=True, callbacks=[history.append])
    if name == "custom":
        network = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 3, 1))
        model = train_noise2noise(photos, training, noise="gaussian", network=network, batch=2, crop=16)
    else:
        model = adapt(photos, training, model=FastUNet(3, (4,)), clean=photos)
    assert [metrics.step for metrics in history] == [4]
    stored = {name: read_file(path)[0][name] for name in model.state_dict()}
    torch.testing.assert_close(dict(model.state_dict()), stored, rtol=0, atol=0.01)


def test_a_run_whose_checkpoint_lacks_the_newer_settings_keeps_its_architecture(tmp_path):
    """0.3.0 had no inpainting network, and gave the pixel count of a large collection another name."""
    run_training = functools.partial(train_noise2noise, [torch.rand(32, 32)], noise="bernoulli", batch=1)
    training = write_checkpoint(tmp_path / "run", functools.partial(run_training, network=FastUNet(1)))

    def remove_settings(tensors, header):
        for name in "mosaic", "optimizer", "image checksum", "pixels", "learning_rate":
            del header["run"][name]
        header["run"]["sampled pixels"] = 1

    edit_checkpoint(tmp_path / "run", remove_settings)
    assert run_training(training).settings == FastUNet(1).settings


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        TensorDataset,
        lambda images: DataLoader(images, 2, shuffle=True),
        lambda x: list(zip(x * 0, x, strict=True)),
    ],
    ids=["list", "dataset", "loader", "targets"],
)
def test_a_resume_refuses_other_images_of_the_same_size(tmp_path, wrap):
    images = torch.rand(3, 3, 32, 32)
    changed = images.clone()
    changed[2, 1, 5, 5] = 0

    def run_training(images, training):
        return train_noise2noise(wrap(images), training, network=ResidualFilter(), batch=2)

    training = write_checkpoint(tmp_path / "run", functools.partial(run_training, images))
    with pytest.raises(ValueError, match=r"other settings: the images differ$"):
        run_training(changed, training)
    run_training(images, training)


def test_resuming_an_adaptation_refuses_other_photos(tmp_path, monkeypatch):
    shorten_noise_fitting(monkeypatch)
    first, second, clean = torch.rand(3, 1, 3, 32, 32)
    run_training = functools.partial(adapt, model=FastUNet(3, (4,)), clean=clean)
    training = write_checkpoint(tmp_path / "run", functools.partial(run_training, first))
    with pytest.raises(ValueError, match="the images differ"):
        run_training(second, training)


def remove_tensors(prefix):
    return lambda tensors, header: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def replace_tensor(name, function):
    return lambda tensors, header: tensors.update({name: function(tensors.get(name))})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replace_tensor(f"{ADAM}exp_avg", lambda _: torch.zeros(1)), r"exp_avg must be a tensor of shape \(16, 12"),
        (replace_tensor(f"{ADAM}exp_avg", lambda tensor: tensor.long()), "exp_avg must have dtype"),
        (replace_tensor(f"{ADAM}exp_avg_sq", lambda tensor: tensor - 1), "exp_avg_sq is negative"),
        (replace_tensor(f"{MUON}momentum", lambda tensor: tensor * torch.nan), "momentum is not finite"),
        (replace_tensor(f"{MUON}whitening", lambda _: torch.eye(3)), "whitening must be"),
        (replace_tensor("training/optimiser/7/99/step", lambda _: torch.zeros(())), "7/99/step is unexpected"),
        (replace_tensor("tail.weight", lambda _: torch.zeros(2)), "tail.weight must be"),
        (remove_tensors(f"{ADAM}step"), "step is missing"),
        (remove_tensors(MUON), "is missing"),
        (remove_tensors("training/optimiser/"), "is missing"),
        (lambda tensors, header: header["position"].update(step=-1), "position must be"),
        (lambda tensors, header: header.pop("position"), "position"),
    ],
)
def test_a_corrupt_checkpoint_is_refused_before_a_weight_changes(tmp_path, edit, message):
    training = write_checkpoint(tmp_path / "run", functools.partial(train, ProbedRecipe(widths=(16,))))
    edit_checkpoint(tmp_path / "run", edit)
    recipe = ProbedRecipe(widths=(16,))
    with pytest.raises(ValueError, match=f"run is corrupt.*{message}"):
        train(recipe, training)
    assert_same_weights(recipe, ProbedRecipe(widths=(16,)))


class CountingSGD(torch.optim.SGD):
    """Keeps a Python number in its state, as many third-party optimizers do."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["count"] = self.state[parameter].get("count", 0) + 1
            parameter.grad /= self.state[parameter]["count"]
        super().step()


@pytest.mark.parametrize("optimizer", [None, torch.optim.AdamW, functools.partial(CountingSGD, lr=0.1, momentum=0.9)])
def test_any_optimizer_resumes_to_the_same_weights(tmp_path, optimizer):
    def run_training(training):
        network = ResidualFilter()
        network.mask = nn.Buffer(torch.tensor(-torch.inf))
        if optimizer in (None, torch.optim.AdamW):
            network.unused = nn.Parameter(torch.ones(1))
        return train_noise2noise([torch.ones(3, 32, 32)], training, noise="gaussian", network=network, batch=2)

    training = write_checkpoint(tmp_path / "run", run_training, optimizer=optimizer)
    assert_same_weights(run_training(training), run_training(quiet(4, optimizer=optimizer)))
    with pytest.raises(ValueError, match=r"optimizer was .*, not RMSprop; learning_rate was None, not 0.5"):
        run_training(
            quiet(4, checkpoint=tmp_path / "run", resume=True, optimizer=torch.optim.RMSprop, learning_rate=0.5)
        )


def test_two_runs_cannot_share_a_checkpoint(tmp_path):
    training = quiet(1, checkpoint=tmp_path / "run", checkpoint_seconds=0)
    with lock_output(tmp_path / "run"), pytest.raises(ValueError, match="another run is writing"):
        train(ProbedRecipe(), training)
    train(ProbedRecipe(), training)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert load_model(tmp_path / "run").tail.weight.any()
