"""A converted ResNet, exported and then run at another batch and image size."""

import pytest
import torch
from torch import nn

from fastdenoise import convert_batchnorm
from tests.support.processes import run_python

SIZES = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
EXAMPLE = (torch.zeros(2, 3, 96, 96),)


@pytest.fixture
def model():
    resnet = pytest.importorskip("torchvision.models.resnet")
    # Tracing takes seconds for each layer, so there is one block. The total stride is a ResNet's 32.
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 4), nn.BatchNorm2d(16))
    stem = nn.Conv2d(3, 8, 7, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 10)
    model = nn.Sequential(*stem, resnet.BasicBlock(8, 16, 4, shortcut), *head)
    convert_batchnorm(model, batch_logit=0)
    for _ in range(3):
        model(torch.randn(4, 3, 64, 64))
    return model.eval()


def test_an_exported_program_runs_without_fastdenoise(model, tmp_path):
    x = torch.randn(3, 3, 70, 129)
    torch.export.save(torch.export.export(model, EXAMPLE, dynamic_shapes=SIZES), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "case.pt")
    code = """
import sys, torch
sys.modules["fastdenoise"] = None
x, expected = torch.load(sys.argv[2])
torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(x), expected, rtol=1e-4, atol=1e-4)
"""
    run_python("-c", code, tmp_path / "model.pt2", tmp_path / "case.pt")


def test_symbolic_trace(model):
    x = torch.randn(3, 3, 70, 129)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


def test_onnx(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(model, EXAMPLE, tmp_path / "model.onnx", dynamic_shapes=SIZES, input_names=["x"])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for x in torch.randn(3, 3, 70, 129), torch.randn(1, 3, 32, 32):  # the second ends in 1×1 planes
        (found,) = session.run(None, {"x": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), model(x), rtol=1e-4, atol=1e-4)
