"""A private op, torch.ops.fastdenoise.NAME: its schema, its fake implementation and its plans."""

import operator
import typing
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from fastdenoise import _torch_internals
from fastdenoise._runtime.cache import plan_cache
from fastdenoise._runtime.plan import Plan, PlanBuilder
from fastdenoise._runtime.specs import create_spec

_LIBRARY = torch.library.Library("fastdenoise", "FRAGMENT")
_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool", str: "str", list[float]: "float[]"}


def _format_type(annotation: Any, alias: str = "") -> str:
    """A type variable stands for a tensor, or for its spec."""
    if NoneType in (members := typing.get_args(annotation)):
        return _format_type(members[0], alias) + "?"
    return f"Tensor{alias}" if isinstance(annotation, typing.TypeVar) else _SCHEMA_TYPES[annotation]


def _filter_tensors(operands: Sequence[Any]) -> list[Tensor]:
    return [operand for operand in operands if isinstance(operand, Tensor)]


def requires_gradient(operands: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _filter_tensors(operands))


def is_call_cacheable(operands: Sequence[Any]) -> bool:
    return _torch_internals.can_bypass_dispatcher(_filter_tensors(operands))


def create_default_allocator(tensor: Tensor) -> Callable[[], Tensor]:
    return _torch_internals.create_allocator(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


class Op:
    """Three NamedTuples define the schema: the operands and results, generic in the tensor type, and the settings.

    Args:
        create_results: (operands, settings) to uninitialized results. It is also the op's fake implementation.
        plan: (builder, operands, results, settings), with specs for the tensors. It adds the steps to the builder.
        mutates: the operands that the steps write to.
        accepts_any_layout: torch.compile may pass other strides than eager mode would, which spares it a copy.
        create_allocator: (result) to a function that allocates tensors like it.
    """

    def __init__(
        self,
        name: str,
        types: tuple[Any, Any, Any],
        create_results: Callable[[Any, Any], Any],
        plan: Callable[[PlanBuilder, Any, Any, Any], None],
        *,
        mutates: Sequence[str] = (),
        accepts_any_layout: bool = False,
        create_allocator: Callable[[Tensor], Callable[[], Tensor]] = create_default_allocator,
    ) -> None:
        self._operands_type, self._settings_type, self._results_type = types
        self._create_results, self._plan, self._create_allocator = create_results, plan, create_allocator
        self._operand_count = len(self._operands_type._fields)
        self._mutated_slots = [self._operands_type._fields.index(field) for field in mutates]
        self._has_one_result = len(self._results_type._fields) == 1  # the dispatcher then has no tuple around it
        # Bound once, since they are part of every cache key.
        self._build_plan, self._select_plan = self._build_plan, self._select_plan  # type: ignore[method-assign]

        aliases = {field: f"({field}!)" for field in mutates}
        fields = typing.get_type_hints(self._operands_type) | typing.get_type_hints(self._settings_type)
        parameters = ", ".join(f"{_format_type(hint, aliases.get(key, ''))} {key}" for key, hint in fields.items())
        # As in torch's own backward ops, an absent result is an undefined tensor, which batched gradients require.
        returns = ", ".join(["Tensor"] * len(self._results_type._fields))
        _LIBRARY.define(f"{name}({parameters}) -> ({returns})", tags=[torch.Tag.flexible_layout] * accepts_any_layout)
        _LIBRARY.impl(name, self._run_kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # the autograd.Function above has done that
        torch.library.register_fake(f"fastdenoise::{name}", self._run_fake, lib=_LIBRARY)
        self._registered = getattr(torch.ops.fastdenoise, name).default

    def __call__(self, operands: tuple[Any, ...], settings: tuple[Any, ...]) -> Sequence[Any]:
        """The results, without autograd. Both arguments hold their type's fields in order."""
        return plan_cache.get(self._select_plan, operands, settings).run(*operands)

    def bind(self, operands: Sequence[Any], settings: Any, function: Any, *returned: str) -> Callable[..., Any]:
        """A function of operands like these, which gives the `returned` results.

        If an operand requires a gradient, that is `function`. Its forward takes the plan, the first
        `function.differentiable_count` operands, and the others as one tuple: autograd spends time on each argument.
        """
        plan = plan_cache.get(self._select_plan, tuple(operands), settings)
        if function is not None and requires_gradient(operands):
            apply = _torch_internals.get_direct_apply(function) if is_call_cacheable(operands) else function.apply
            count = function.differentiable_count
            return lambda *operands: apply(plan, *operands[:count], operands[count:])
        run, select = plan.run, operator.itemgetter(*map(self._results_type._fields.index, returned))
        return lambda *operands: select(run(*operands))

    def _select_plan(self, operands: Sequence[Any], settings: tuple[Any, ...]) -> tuple[Plan, bool]:
        """The dispatcher's round trip takes as long as a small kernel, so only a call that needs it takes it."""
        if is_call_cacheable(operands):
            return plan_cache.get(self._build_plan, tuple(operands), settings), True

        def dispatch(*operands: Any) -> Sequence[Any]:
            results = self._registered(*operands, *settings)
            return (results,) if self._has_one_result else results

        return Plan(self._settings_type(*settings), dispatch), False

    def _run_kernel(self, *arguments: Any) -> Any:
        operands, settings = arguments[: self._operand_count], arguments[self._operand_count :]
        results = plan_cache.get(self._build_plan, operands, settings).run(*operands)
        return results[0] if self._has_one_result else results

    def _run_fake(self, *arguments: Any) -> Any:
        operands, settings = arguments[: self._operand_count], arguments[self._operand_count :]
        results = self._create_results(self._operands_type(*operands), self._settings_type(*settings))
        return results[0] if self._has_one_result else tuple(results)

    def _build_plan(self, operands: Sequence[Any], settings: Any) -> tuple[Plan, bool]:
        settings, tensors = self._settings_type(*settings), _filter_tensors(operands)
        # Assigning to .data after forward gets past autograd's version check, and the kernels trust their pointers.
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            raise RuntimeError(f"an input changed between forward and backward: the operands are on {devices}")
        results = self._create_results(self._operands_type(*operands), settings)
        specs = [create_spec(slot, value) for slot, value in enumerate((*operands, *results))]
        builder = PlanBuilder(devices.pop(), settings.backend, len(operands), len(results))
        operand_specs, result_specs = specs[: len(operands)], specs[len(operands) :]
        self._plan(builder, self._operands_type(*operand_specs), self._results_type(*result_specs), settings)
        if self._mutated_slots:
            get_mutated = operator.itemgetter(*self._mutated_slots)
            builder.add_step(lambda values: torch.autograd.graph.increment_version(get_mutated(values)))
        allocators = [NoneType if result is None else self._create_allocator(result) for result in results]
        return Plan(settings, builder.build(allocators)), True
