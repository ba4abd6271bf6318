"""The autocast and TF32 settings inside and after inference and training."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fastdenoise import PseudoISP, denoise, devices, train_noise2noise
from tests.recipes.support import assert_same_weights, held_out_photo, quiet, tiny_unet
from tests.support.processes import run_python

# Some of torch's settings cannot be reset, so they are changed in another process.
SETTINGS_SCRIPT = """
import torch
from fastdenoise import denoise

backends = torch.backends
LEAVES = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul


def read_settings():
    values = [setting.fp32_precision for setting in (backends, backends.cudnn, backends.mkldnn, *LEAVES)]
    for getter in lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision:
        try:
            values.append(getter())
        except RuntimeError:  # the two APIs disagree
            values.append(None)
    return values


def read_settings_and_inheritance():
    values, root = read_settings(), backends.fp32_precision
    for backends.fp32_precision in "ieee", "tf32", root:
        values += read_settings()
    return values


class Probe(torch.nn.Module):
    def forward(self, images):
        assert {setting.fp32_precision for setting in LEAVES} == {"ieee"}, change
        assert torch.get_float32_matmul_precision() == "highest", change
        return images


for change in (
    "",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'none'; backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'none'; backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.allow_tf32 = False",
    "backends.cudnn.allow_tf32 = True",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
):
    exec(change)
    before = read_settings_and_inheritance()
    denoise(torch.rand(8, 8), Probe(), device="cpu")
    assert read_settings_and_inheritance() == before, change
print("restored")
"""


def test_inference_disables_tf32_and_restores_the_settings_of_either_api():
    assert run_python("-c", SETTINGS_SCRIPT).stdout.strip() == "restored"


def test_the_settings_are_restored_when_the_model_raises():
    before = torch.backends.cudnn.conv.fp32_precision
    with pytest.raises(RuntimeError, match="channels"):
        denoise(torch.rand(8, 8), nn.Conv2d(5, 5, 1), device="cpu")
    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"


def test_tf32_stays_disabled_until_the_last_thread_finishes():
    before, entered, released = torch.backends.cudnn.conv.fp32_precision, threading.Event(), threading.Event()

    def read_precision_after_release():
        with devices.use_full_precision(torch.device("cpu")):
            entered.set()
            assert released.wait(timeout=60)
            return torch.backends.cudnn.conv.fp32_precision

    with ThreadPoolExecutor(1) as executor:
        with devices.use_full_precision(torch.device("cpu")):
            future = executor.submit(read_precision_after_release)
            assert entered.wait(timeout=60)
        released.set()
        assert future.result() == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"


def test_full_precision_does_not_break_a_compiled_graph():
    compiled = torch.compile(PseudoISP().paper_synthesis, fullgraph=True, backend="eager")
    with torch.autocast("cpu"):
        assert compiled(torch.rand(1, 3, 8, 8)).dtype is torch.float32


def test_denoise_ignores_the_callers_autocast():
    noisy = held_out_photo()[:, :32, :32] + 0.01 * torch.randn(3, 32, 32)
    with torch.autocast("cpu"):
        result = denoise(noisy, device="cpu")
    assert torch.equal(result, denoise(noisy, device="cpu"))


def test_training_ignores_the_callers_autocast():
    def run_training():
        torch.manual_seed(0)
        return train_noise2noise([held_out_photo()], quiet(3), noise="gaussian", network=tiny_unet(), batch=2, crop=16)

    with torch.autocast("cpu"):
        model = run_training()
    assert_same_weights(model, run_training())


@pytest.mark.filterwarnings("ignore:the model is undertrained")
def test_each_bfloat16_step_uses_the_current_weights(monkeypatch):
    """Autocast can cache the casts of the weights across optimizer steps."""
    monkeypatch.setattr(devices, "has_native_bfloat16", lambda device: True)
    network, matches = nn.Conv2d(3, 3, 1), []

    def compare_output(layer, inputs, output):
        expected = torch.conv2d(*(x.detach().bfloat16() for x in (*inputs, layer.weight, layer.bias)))
        matches.append(output.dtype is torch.bfloat16 and torch.equal(output, expected))

    network.register_forward_hook(compare_output)
    train_noise2noise([(held_out_photo() * 255).byte()], quiet(4), network=network, batch=2, crop=16)
    assert matches[:8] == [True] * 8  # evaluation follows, in float32
