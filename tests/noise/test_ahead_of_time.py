"""The Triton launches compile for real GPUs, which the interpreter cannot show."""

import pytest

from tests.noise.launch_scenarios import ALIGNED, OTHERS
from tests.support.ahead_of_time import compile_launches, each_target

pytest.importorskip("triton")


@each_target
@pytest.mark.parametrize(
    "scenarios", [ALIGNED, pytest.param(OTHERS, marks=pytest.mark.exhaustive)], ids=["aligned", "others"]
)
def test_every_kind_of_launch_compiles_without_spills_and_with_wide_loads(target, scenarios):
    for name, launches in compile_launches(target, scenarios).items():
        assert launches, name
        for launch in launches:
            assert launch.spilled_bytes == 0, name
            assert launch.has_16_byte_loads or name not in ALIGNED, name
