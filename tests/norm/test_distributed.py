import copy

import pytest
import torch
from torch import nn

from fastdenoise import SwitchNorm1d, SwitchNorm2d, SyncSwitchNorm, convert_sync_switchnorm
from tests.norm.oracle import random_input, random_layer
from tests.support.processes import torchrun


@pytest.mark.parametrize("processes", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_several_processes_equal_one_on_the_joined_batch(processes):
    result = torchrun(processes, "-m", "tests.norm.distributed_checks", TRITON_INTERPRET="1")
    assert result.stdout.count("agrees") == processes


def test_conversion_keeps_the_parameters_and_in_one_process_the_results():
    model = nn.Sequential(random_layer((2, 4, 3, 3), activation="relu"), nn.Flatten(2), random_layer((2, 4)))
    twin, parameters, x = copy.deepcopy(model), list(model.parameters()), random_input((2, 4, 3, 3))
    assert convert_sync_switchnorm(model) is model
    assert type(model[0]) is type(model[2]) is SyncSwitchNorm
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(copy.deepcopy(model)(x), twin(x))
    with pytest.raises(ValueError, match=r"\(N, C, H, W\), got \(4, 3, 3\)"):
        model(x[0])


def test_a_missing_process_group_under_torchrun_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    layer = SyncSwitchNorm(4)
    with pytest.raises(RuntimeError, match="init_process_group"):
        layer(torch.ones(2, 4, 3, 3))
    assert not layer.running_mean.any()


def test_a_subclass_or_a_bad_group_is_refused_and_nothing_is_converted():
    class Custom(SwitchNorm2d):
        pass

    model = nn.Sequential(SwitchNorm1d(2), Custom(2))
    with pytest.raises(TypeError, match="cannot convert 1: Custom"):
        convert_sync_switchnorm(model)
    with pytest.raises(TypeError, match="process_group"):
        convert_sync_switchnorm(model[:1], process_group=[0, 1])
    assert type(model[0]) is SwitchNorm1d
