"""The private ops: their results, their plans and their autograd."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise._runtime.entry_points import compute_differentiable_gradients
from fastdenoise._runtime.layouts import create_dense_like, get_memory_order, is_channels_last, is_dense
from fastdenoise._runtime.op import Op
from fastdenoise._runtime.plan import Plan, PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.backends import get_launcher_module
from fastdenoise.norm import distributed, reference
from fastdenoise.norm.constants import (
    INSTANCE_LAYER,
    BackwardOperands,
    Coefficients,
    Gradients,
    Operands,
    Problem,
    Results,
    Settings,
    compute_statistics_size,
    get_logit_count,
    get_pooling,
)
from fastdenoise.norm.running import compute_update_weights


def _create_results(operands: Operands[Tensor], settings: Settings) -> Results[Tensor]:
    input = operands.input
    batch_size, channel_count, *plane_shape = input.shape
    size = compute_statistics_size(batch_size, channel_count, math.prod(plane_shape), settings.group_count)
    statistics = input.new_empty(size, dtype=get_accumulation_dtype(input.dtype))
    return Results(create_dense_like(input, get_memory_order(input)), statistics)


def _create_gradients(operands: BackwardOperands[Tensor], _: Settings) -> Gradients[Tensor]:
    parameters = operands.weight, operands.bias, operands.mean_weight, operands.var_weight
    grad_input = create_dense_like(operands.input, get_memory_order(operands.input))
    grad_residual = None if operands.activation_source is None else torch.empty_like(grad_input)
    return Gradients._make((grad_input, *(tensor.new_empty(tensor.shape) for tensor in parameters), grad_residual))


def _describe_problem(input: TensorSpec, weight: TensorSpec, settings: Settings) -> Problem:
    batch_size, channel_count, *plane_shape = input.shape
    return Problem(
        batch_size, channel_count, math.prod(plane_shape), settings.group_count, settings.correction,
        is_channels_last(input), settings.uses_batch_statistics, input.dtype, weight.dtype,
        settings.mixture, settings.activation, settings.negative_slope,
    )  # fmt: skip


def _make_operands_dense(builder: PlanBuilder, operands: Any, result: TensorSpec) -> Any:
    """The C++ kernels can work in place, so there a strided input is copied to the `result` of its shape."""
    orders = dict.fromkeys(("input", "residual", "activation_source", "grad_output"), get_memory_order(operands.input))
    if builder.backend == "cpu" and not is_dense(operands.input, orders["input"]):
        builder.add_copy(result, operands.input)
        operands = operands._replace(input=result)
    return operands._make(builder.make_dense(spec, orders.get(name)) for name, spec in operands._asdict().items())


def _plan_forward(
    builder: PlanBuilder, operands: Operands[TensorSpec], results: Results[TensorSpec], settings: Settings
) -> None:
    problem = _describe_problem(operands.input, operands.weight, settings)
    pooling = get_pooling(settings, problem.plane_size)
    add_exchange, batch_weights = None, pooling.compute_weights(problem.batch_size)
    if settings.process_group is not None:
        add_exchange = functools.partial(
            builder.add_torch_step, distributed.exchange_statistics,
            results.statistics, operands.running_mean, operands.running_var, settings.momentum,
            problem.batch_size if problem.plane_size else 0, problem.channel_count, pooling, settings.process_group,
        )  # fmt: skip
        # Ranks exchange undivided sums, since none knows the size of the joined batch yet.
        batch_weights = pooling.within, pooling.unit
        operands = operands._replace(running_mean=None, running_var=None)
    if not operands.input.numel():
        # A rank with an empty batch adds zeros to the collective that the others are waiting in.
        builder.add_torch_step(Tensor.zero_, results.statistics)
        return add_exchange() if add_exchange else None
    layer_weights = pooling.compute_weights(problem.channel_count // problem.group_count)
    numbers = settings.eps, *compute_update_weights(settings.momentum), *layer_weights, *batch_weights
    get_launcher_module("norm", settings.backend).plan_forward(
        builder,
        problem,
        Coefficients(*map(float, numbers)),
        _make_operands_dense(builder, operands, results.output),
        results,
        add_exchange,
    )
    return None


def _plan_backward(
    builder: PlanBuilder, operands: BackwardOperands[TensorSpec], gradients: Gradients[TensorSpec], settings: Settings
) -> None:
    input, weight, bias, mean_weight, var_weight, statistics, source, grad_output = operands
    # Assigning to .data gets past autograd's version check.
    if not (
        (grad_output.shape, grad_output.dtype) == (input.shape, input.dtype)
        and (source is None or (source.shape, source.dtype) == (input.shape, input.dtype))
        and weight.numel() == bias.numel() == input.shape[1]
        and mean_weight.numel() == var_weight.numel() == get_logit_count(settings.mixture)
        and weight.dtype == bias.dtype == mean_weight.dtype == var_weight.dtype
        and get_accumulation_dtype(weight.dtype) == statistics.dtype
    ):
        raise RuntimeError("switch_norm's input or parameters changed between forward and backward")
    problem = _describe_problem(input, weight, settings)
    totals, add_exchange = builder.add_temporary(statistics.shape, statistics.dtype), None
    if settings.process_group is not None:
        exchange = distributed.exchange_totals, totals, problem.channel_count, settings.process_group
        add_exchange = functools.partial(builder.add_torch_step, *exchange)
    if not input.numel():
        for spec in filter(None, (totals, *gradients)):
            builder.add_torch_step(Tensor.zero_, spec)
        return add_exchange() if add_exchange else None
    get_launcher_module("norm", settings.backend).plan_backward(
        builder, problem, _make_operands_dense(builder, operands, gradients.grad_input), totals, gradients, add_exchange
    )
    return None


_define_forward = functools.partial(
    Op, types=(Operands, Settings, Results), create_results=_create_results, plan=_plan_forward, accepts_any_layout=True
)
forward = _define_forward("switch_norm")
updating_forward = _define_forward("switch_norm_updating", mutates=("running_mean", "running_var"))
backward = Op(
    "switch_norm_backward",
    (BackwardOperands, Settings, Gradients),
    _create_gradients,
    _plan_backward,
    accepts_any_layout=True,
)


def _differentiate_reference(ctx: Any, grad_output: Tensor) -> list[Tensor | None]:
    *inputs, statistics, activation_source = ctx.saved_tensors
    settings: Settings = ctx.settings
    _, *needed, _ = ctx.needs_input_grad
    mean = var = None
    if not settings.uses_batch_statistics and settings.mixture != INSTANCE_LAYER:
        # The buffers as forward saw them; they may have changed since.
        mean, var = statistics[: 2 * grad_output.shape[1]].view(2, -1)
    residual = activation_source
    if activation_source is not None and settings.activation == "relu":
        grad_output = torch.where(activation_source <= 0, 0, grad_output)
        residual, settings = None, settings._replace(activation=None)
    formula = functools.partial(reference.switch_norm, running_mean=mean, running_var=var, settings=settings)
    if residual is not None:
        return compute_differentiable_gradients(formula, (*inputs, residual), needed, grad_output)
    *needed, needs_residual = needed
    gradients = compute_differentiable_gradients(functools.partial(formula, residual=None), inputs, needed, grad_output)
    return [*gradients, grad_output if needs_residual else None]


class SwitchNormFunction(torch.autograd.Function):
    differentiable_count = 6

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, input: Tensor, weight: Tensor, bias: Tensor, mean_weight: Tensor, var_weight: Tensor,
        residual: Tensor | None, buffers: tuple[Any, Any],
    ) -> Tensor:  # fmt: skip
        output, statistics = plan.run(input, weight, bias, mean_weight, var_weight, residual, *buffers)
        ctx.settings = settings = plan.settings
        ctx.has_plain_residual = residual is not None and settings.activation is None
        activation_source = None
        if residual is not None and settings.activation is not None:
            # The next layer saves the output anyway, and ReLU's has the sign of its input.
            activation_source = output if settings.activation == "relu" else residual
        ctx.save_for_backward(input, weight, bias, mean_weight, var_weight, statistics, activation_source)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, *_differentiate_reference(ctx, grad_output), None
        gradients = backward((*ctx.saved_tensors, grad_output), ctx.settings)
        if ctx.has_plain_residual:
            *gradients, _ = gradients
            return None, *gradients, grad_output, None
        return None, *gradients, None
