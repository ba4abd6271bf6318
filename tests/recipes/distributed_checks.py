"""Runs in each process under torchrun."""

import sys

import pytest
import torch
import torch.distributed as dist

from fastdenoise import adapt, train_smsda
from fastdenoise.cli import app
from fastdenoise.training.trainer import train
from tests.recipes.support import quiet, shorten_noise_fitting, tiny_unet
from tests.training.support import ProbedRecipe


def gather_values(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def main(directory, output):
    shorten_noise_fitting(pytest.MonkeyPatch())
    losses = []
    recipe = ProbedRecipe(1, lambda loss: losses.append(loss.item()) or loss)
    steps = train(recipe, quiet(minutes=0.01, validation=directory))
    assert len(set(gather_values(steps))) == 1
    assert len(set(gather_values(losses[0]))) == 2
    for model in recipe.model, train_smsda(directory, quiet(8)), adapt(directory, quiet(2), model=tiny_unet()):
        torch.testing.assert_close(*gather_values(model.state_dict()), rtol=0, atol=0)
    app(["train", "noise2noise", directory, "-o", output, "--steps", "2", "--batch", "2", "--device", "cpu"])


if __name__ == "__main__":
    main(*sys.argv[1:])
