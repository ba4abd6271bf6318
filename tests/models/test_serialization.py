import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fastdenoise import PseudoISP, denoise, load_model, save_model
from tests.models.test_networks import NETWORKS, shaken


@pytest.mark.parametrize("name", NETWORKS)
def test_a_saved_model_comes_back_the_same(tmp_path, name):
    model = shaken(name)
    save_model(model, tmp_path / "model")
    loaded, x = load_model(tmp_path / "model"), torch.rand(1, model.channels, 20, 24)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded(x), model(x))


def test_files_of_format_1_give_the_results_that_they_gave_when_written():
    directory = Path(__file__).parents[1] / "data" / "format_1"
    expected = safetensors.torch.load_file(directory / "results.safetensors")
    x = expected.pop("input")
    assert expected.keys() == {"fast", "fast-switch", "blind", "auto-encoder", "pseudo-isp"}
    for name, result in expected.items():
        model = load_model(directory / f"{name}.safetensors")
        found = model.loss(x, x.flip(2)) if name == "pseudo-isp" else model(x[:, : model.channels])
        torch.testing.assert_close(found, result, atol=1e-4, rtol=1e-4)


def rewritten(path, tensors=None, **changes):
    save_model(shaken("fast"), path)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fastdenoise"]) | changes
    state = safetensors.torch.load(path.read_bytes()) | (tensors or {})
    safetensors.torch.save_file(state, path, {"fastdenoise": json.dumps(header)})


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "there is no file"),
        (lambda path: path.touch(), "not a whole safetensors file"),
        (lambda path: torch.save(Trap(), path), "not a whole safetensors file"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "metadata does not describe"),
        (lambda path: rewritten(path, format_version=2), "needs a newer fastdenoise"),
        (lambda path: rewritten(path, architecture="Other"), "does not hold a network"),
        (lambda path: rewritten(path, settings={"widths": [10**6] * 4}), "size mismatch"),
        (lambda path: rewritten(path, {"head.bias": torch.full((8,), torch.nan)}), "not finite"),
        (lambda path: save_model(PseudoISP(), path), "not a denoiser"),
    ],
)
def test_a_file_that_is_not_a_denoiser_is_named(tmp_path, monkeypatch, write, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        denoise(torch.rand(8, 8), "model")
    assert not Path("unpickled").exists()


def test_a_foreign_module_is_refused(tmp_path):
    with pytest.raises(TypeError, match="got Conv2d"):
        save_model(torch.nn.Conv2d(1, 1, 1), tmp_path / "model")


def test_loaded_weights_do_not_alias_the_file(tmp_path):
    model, path = shaken("fast"), tmp_path / "model"
    save_model(model, path)
    loaded = load_model(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
