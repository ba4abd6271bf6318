"""Plans the C++ kernels. Operands are dense. `add_exchange` adds the collective between the two stages."""

import functools
from collections.abc import Callable

from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.norm.constants import BackwardOperands, Coefficients, Gradients, Operands, Problem, Results


def _add_stages(add_kernel: Callable[..., None], add_exchange: Callable[[], None] | None) -> None:
    add_kernel(reduces=True, applies=add_exchange is None)
    if add_exchange is not None:
        add_exchange()
        add_kernel(reduces=False, applies=True)


def plan_forward(
    builder: PlanBuilder, problem: Problem, coefficients: Coefficients,
    operands: Operands[TensorSpec], results: Results[TensorSpec], add_exchange: Callable[[], None] | None,
) -> None:  # fmt: skip
    fields = {"problem": problem, "coefficients": coefficients, **operands._asdict(), **results._asdict()}
    _add_stages(functools.partial(builder.add_cpu_kernel, "norm", "run_forward", **fields), add_exchange)


def plan_backward(
    builder: PlanBuilder, problem: Problem, operands: BackwardOperands[TensorSpec], totals: TensorSpec,
    gradients: Gradients[TensorSpec], add_exchange: Callable[[], None] | None,
) -> None:  # fmt: skip
    fields = {"problem": problem, "totals": totals, **operands._asdict(), **gradients._asdict()}
    del fields["mean_weight"], fields["var_weight"]  # the statistics hold their softmax
    _add_stages(functools.partial(builder.add_cpu_kernel, "norm", "run_backward", **fields), add_exchange)
