"""The random cases of benchmarks.speed.sweep, checked and not timed."""

import math

import pytest
import torch

import fastdenoise.functional as FD
from benchmarks.speed.sweep_cases import sample_case
from fastdenoise.bench.calling import INTERFACES, LAYOUTS
from tests.support.backends import CPU, activated


@pytest.fixture
def cases():
    return [sample_case(0, number) for number in range(300)]


def test_a_sweep_covers_every_op_and_way_of_calling(cases):
    assert {each.case.op for each in cases} == set(FD.__all__)
    for family in "norm", "ohem", "noise":
        calls = [each.call for each in cases if each.family == family]
        assert {call.layout for call in calls} == set(LAYOUTS)
        assert {(call.interface, call.training) for call in calls} == {
            (i, t) for i in INTERFACES for t in (False, True)
        }
        assert len({call.dtype for call in calls}) == (6 if family == "noise" else 4)


@pytest.mark.parametrize("variant", CPU)
def test_the_small_cases_agree_with_their_oracles(cases, variant, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    small = [each for each in cases if math.prod(each.call.shape) < 30_000]
    assert len(small) > 100
    with activated(variant):
        for each in small:
            each.case.build().check()
