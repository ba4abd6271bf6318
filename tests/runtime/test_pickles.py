"""Modules and functions that version 0.3.0 pickled, with their inputs and results."""

from pathlib import Path

import pytest
import torch

import fastdenoise.functional as FD

STORED = torch.load(Path(__file__).parents[1] / "data" / "pickles_0_3_0" / "modules.pt", weights_only=False)


@pytest.mark.parametrize("name", STORED["modules"])
def test_a_module_gives_its_stored_result(name):
    case = STORED["modules"][name]
    torch.manual_seed(1)
    torch.testing.assert_close(case["module"](*case["inputs"]), case["expected"])


def test_each_function_resolves_to_the_current_one():
    assert len(STORED["functions"]) >= 10
    assert all(function is getattr(FD, name) for name, function in STORED["functions"].items())
