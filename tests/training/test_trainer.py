import signal

import pytest
import torch

from fastdenoise import DivergedError, Training, load_model
from fastdenoise.training.trainer import train
from tests.recipes.support import assert_same_weights, quiet
from tests.support.backends import DEVICES
from tests.training.support import ProbedRecipe, create_signal_hook


@pytest.mark.parametrize(("norm", "number"), [("none", signal.SIGINT), ("switch", signal.SIGTERM)])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, norm, number):
    handler = signal.getsignal(number)
    uninterrupted, resumed = ProbedRecipe(norm=norm), ProbedRecipe(norm=norm)
    train(uninterrupted, quiet(45))
    with pytest.raises(KeyboardInterrupt):
        train(ProbedRecipe(35, create_signal_hook(number), norm), quiet(45, checkpoint=tmp_path / "run"))
    assert signal.getsignal(number) is handler
    assert load_model(tmp_path / "run").tail.weight.any()

    assert train(resumed, quiet(45, checkpoint=tmp_path / "run", resume=True)) == 45
    assert resumed.progress_values == uninterrupted.progress_values[35:]
    assert_same_weights(resumed, uninterrupted)


def test_resuming_with_other_settings_names_them(tmp_path):
    train(ProbedRecipe(), quiet(2, checkpoint=tmp_path / "run", checkpoint_seconds=0))
    with pytest.raises(ValueError, match=r"batch was 2, not 3.*seed was 0, not 1"):
        train(ProbedRecipe(batch_size=3), quiet(2, seed=1, checkpoint=tmp_path / "run", resume=True))


@pytest.mark.parametrize(
    "corrupt_loss", [lambda loss: loss * torch.nan, lambda loss: loss + (loss * 0).sqrt()], ids=["loss", "gradient"]
)
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, corrupt_loss):
    recipe = ProbedRecipe(3, corrupt_loss)
    with pytest.raises(DivergedError, match=r"step 3.*last checkpoint"):
        train(recipe, quiet(45, checkpoint=tmp_path / "run", checkpoint_seconds=0))
    resumed = ProbedRecipe()
    train(resumed, quiet(45, checkpoint=tmp_path / "run", resume=True))
    assert len(resumed.progress_values) == 43


def test_the_seed_decides_the_run_and_leaves_the_callers_numbers_alone():
    recipes = ProbedRecipe(), ProbedRecipe(), ProbedRecipe()
    state = torch.get_rng_state()
    for recipe, seed in zip(recipes, (1, 1, 2), strict=True):
        train(recipe, quiet(3, seed=seed))
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_weights(recipes[0], recipes[1])
    assert not torch.equal(recipes[0].model.tail.weight, recipes[2].model.tail.weight)


def test_minutes_follow_the_clock(monkeypatch):
    recipe = ProbedRecipe()
    monkeypatch.setattr("fastdenoise.training.trainer.time.monotonic", lambda: 15.0 * len(recipe.progress_values))
    train(recipe, quiet(minutes=1))
    assert recipe.progress_values == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize("device", DEVICES)
def test_the_model_comes_back_on_the_cpu_ready_to_use(device):
    recipe = ProbedRecipe(norm="switch")
    with torch.no_grad():
        assert train(recipe, quiet(13, device=device)) == 13
    assert recipe.model.tail.weight.is_cpu
    assert recipe.model.tail.weight.any()
    assert not recipe.model.training


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 1, "minutes": 1}, "mutually exclusive"),
        ({"steps": 0}, "steps must be"),
        ({"minutes": float("nan")}, "minutes must be"),
        ({"resume": True, "checkpoint": "absent"}, "no checkpoint"),
        ({"learning_rate": 0}, "learning_rate must be"),
        ({"gradient_clip_norm": float("nan")}, "gradient_clip_norm must be"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"callbacks": print}, "callbacks must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Training(**options)


def test_a_recipe_without_a_duration_is_refused():
    with pytest.raises(ValueError, match="must have steps or minutes"):
        train(ProbedRecipe(), Training())
