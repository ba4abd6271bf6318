"""Plans the noise kernel."""

from collections.abc import Sequence
from typing import Any

from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.noise.constants import MAX_LEVELS
from fastdenoise.noise.layout import IterationPlan, group_into_quads

from .config import select_launch_config
from .kernel import noise_kernel

_LEVELS = [f"level{index}" for index in range(MAX_LEVELS)]
_POINTERS = [f"{name}_pointer" for name in ("key", "x", *_LEVELS, "grad", "output0", "output1", "output2")]


def plan_sampling(
    builder: PlanBuilder, iteration: IterationPlan, operands: Any,
    inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec | None],
) -> None:  # fmt: skip
    config = select_launch_config(group_into_quads(iteration))
    pointers = dict(zip(_POINTERS, (operands.key_tensor, *inputs, *outputs), strict=True))
    numbers = {name: operands.numbers.select_item(index) for index, name in enumerate((*_LEVELS, "low", "high"))}
    builder.add_triton_kernel(
        noise_kernel, config.program_count, key=operands.key, **pointers, **numbers, **config.arguments
    )
