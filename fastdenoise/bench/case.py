"""What a benchmark case is. Each op family lists its own in `fastdenoise.bench.FAMILY.list_cases`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Any]


class WrongResultError(Exception):
    """Our op disagreed with its oracle, so its time would mean nothing."""


@dataclass(frozen=True)
class Workload:
    """One case with its tensors allocated. A step is forward plus backward, where the op has one."""

    ours: Step
    baselines: dict[str, Step]
    """The same job in "eager" and "compiled" PyTorch, or "numpy". Ratios are against the fastest."""
    check: Step
    """Raises WrongResultError unless ours agrees with an independent oracle."""
    traffic_bytes: int
    """The fewest bytes that a step reads and writes. A copy of as many is the memory floor."""
    peers: dict[str, Step] = field(default_factory=dict)
    """Other jobs worth seeing alongside, such as BatchNorm2d."""


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    build: Callable[[], Workload]
    quick: bool = False
    """Part of the default run, which has to end in two minutes, compilation included."""


def require_close(what: str, ours: Tensor, expected: Tensor, tolerance: float) -> None:
    """Requires a relative L2 error within `tolerance`. NaN never passes."""
    error = float(torch.dist(ours.detach().double(), expected.detach()) / expected.detach().norm())
    if not error <= tolerance:
        raise WrongResultError(f"{what} is off by {error:.2g} of its norm; the limit is {tolerance:g}")
