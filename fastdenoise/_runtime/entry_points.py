"""How a public function reaches its op: validation once for each signature, and its form under torch.compile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from fastdenoise._requests import get_requested_backend
from fastdenoise._runtime.cache import plan_cache
from fastdenoise._runtime.op import is_call_cacheable
from fastdenoise._torch_internals import mark_constant_under_compile, requires_reference_backend
from fastdenoise.backends import resolve_backend

Bound = Callable[..., Any]
"""A validated call, as a function of its operands."""
_binders: dict[str, Callable[..., Bound]] = {}


def overridable[Function: Callable[..., Any]](function: Function) -> Function:
    """Defers to __torch_function__, so that torch.fx records the function as one node."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        relevant = (*arguments, *options.values()) if options else arguments
        if has_torch_function(relevant):
            return handle_torch_function(wrapper, relevant, *arguments, **options)
        return function(*arguments, **options)

    return cast(Function, wrapper)


def call_in_graph(name: str, operands: Sequence[Any], options: Sequence[Any]) -> Any:
    """Dynamo records this as one node, so that validation adds no guards. AOTAutograd then traces through it."""
    return _binders[name](*operands, *options)(*operands)


@mark_constant_under_compile
def _allow_in_graph() -> None:
    """Runs when dynamo first meets an op, since importing dynamo earlier would take a second."""
    torch.compiler.allow_in_graph(call_in_graph)


def create_entry_point(bind: Callable[..., Bound]) -> Callable[[tuple[Any, ...], tuple[Any, ...]], Any]:
    """Returns call(operands, options).

    `bind(*operands, *options, requested_backend)` validates the arguments, and returns a function of the operands.
    That function serves every later call with the same signature, so it must hold on to no operand.
    """
    _binders[name := f"{bind.__module__}.{bind.__name__}"] = bind

    def create(operands: Sequence[Any], options: tuple[Any, ...]) -> tuple[Bound, bool]:
        return bind(*operands, *options), is_call_cacheable(operands)

    def call(operands: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        options = (*options, get_requested_backend())
        if is_dynamo_compiling():
            _allow_in_graph()
            return call_in_graph(name, operands, options)
        return plan_cache.get(create, operands, options)(*operands)

    return call


def select_backend(op: str, operands: Sequence[Any], requested: str | None, max_traced_size: int = -1) -> str:
    """The backend for this call of a public function, whose first operand is its input.

    torch.compile traces the reference formula for a CPU input that is known to have at most `max_traced_size`
    elements: fused with its neighbors, that is faster than calling an op.
    """
    input = operands[0]
    backend = resolve_backend(op, input.device.type, requested)
    if requires_reference_backend(operands):
        return "reference"
    is_traceable = requested is None and input.is_cpu and _is_being_traced(input)
    return "reference" if is_traceable and is_known_true(input.numel() <= max_traced_size) else backend


def is_known_true(condition: bool) -> bool:
    """While compiling, whether a condition on sizes holds for every input of this graph. It adds no guard."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def _is_being_traced(tensor: Tensor) -> bool:
    # The flag alone is also set while another thread compiles.
    return torch.compiler.is_compiling() and type(tensor) not in (Tensor, torch.nn.Parameter)


def bind_converted(convert: Callable[..., Sequence[Any]], operands: Sequence[Any], bind: Callable[..., Bound]) -> Bound:
    """`bind(converted operands)`, preceded at each call by `convert` unless that returns the operands unchanged."""
    converted = convert(*operands)
    bound = bind(converted)
    if all(after is before for after, before in zip(converted, operands, strict=True)):
        return bound
    return lambda *operands: bound(*convert(*operands))


def compute_differentiable_gradients(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad_output: Tensor
) -> list[Tensor | None]:
    """The gradients of `formula(*inputs)` with a graph of their own, for second derivatives."""
    # Without the aliases, a parameter that also produced the input would be counted twice.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    leaves = [alias for alias, is_needed in zip(aliases, needed, strict=True) if is_needed and alias is not None]
    if not leaves:
        return [None] * len(inputs)
    output = formula(*aliases)
    gradients = iter(torch.autograd.grad(output, leaves, grad_output, create_graph=True, materialize_grads=True))
    return [next(gradients) if is_needed else None for is_needed in needed]
