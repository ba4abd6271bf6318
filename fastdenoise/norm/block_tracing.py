"""Records one module's own `forward`, with its children as opaque calls, and rewrites it to use `fused_calls`."""

import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

from fastdenoise.norm.fused_calls import call_chain, call_residual_chain, get_drop_probability

# A recording is exact only if the code reads no state but its module's attributes, and has no side effect. The
# `forward` methods in these modules have been checked for that.
_TRACEABLE_MODULES = {
    *(f"torchvision.models.{name}" for name in ("resnet", "regnet", "mobilenetv2", "mobilenetv3", "efficientnet")),
    *(f"timm.models.{name}" for name in ("resnet", "regnet", "mobilenetv3", "efficientnet", "_efficientnet_blocks")),
    "timm.layers.conv_bn_act",
}


class Program(NamedTuple):
    forward: Callable[[nn.Module, Any], Any]
    child_names: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]
    method_names: tuple[str, ...]
    runs: tuple[tuple[str, ...], ...]
    """The sequences of children, across an add too, within which `forward` can fold."""
    is_chain: bool

    def is_valid(self, module: nn.Module) -> bool:
        """Whether everything that decided the recorded control flow is unchanged."""
        for name, value in self.attributes:
            if getattr(module, name, None) != value:
                return False
        for name in self.child_names:
            if getattr(module, name, None) is None:
                return False
        return not any(name in module.__dict__ for name in self.method_names)


class _Proxy(fx.Proxy):
    def __iadd__(self, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})


class _Tracer(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Recorder:
    """Stands in for `self`, and notes what is read from it."""

    def __init__(self, module: nn.Module, tracer: _Tracer) -> None:
        self.recorded_module, self.tracer = module, tracer
        self.recorded_values: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "training":
            return self.tracer.create_proxy("get_attr", name, (), {})
        value = self.recorded_values[name] = getattr(self.recorded_module, name)
        if isinstance(value, nn.Module):
            return lambda *arguments: self.tracer.create_proxy("call_module", name, arguments, {})
        if isinstance(value, types.MethodType) and value.__module__ in _TRACEABLE_MODULES:
            return types.MethodType(value.__func__, self)
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        raise TypeError(f"cannot record the attribute {name}, of type {type(value).__name__}")


def _is_unary_call(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_module" and len(node.args) == 1


def _list_calls_before(node: Any) -> list[fx.Node]:
    """The consecutive calls that end in `node`, each of whose results has one use."""
    calls: list[fx.Node] = []
    while _is_unary_call(node) and len(node.users) == 1 and (not calls or node.next is calls[0]):
        calls.insert(0, node)
        (node,) = node.args
    return calls


def _list_calls_after(node: fx.Node) -> list[fx.Node]:
    calls = []
    while _is_unary_call(node.next) and list(node.users) == [node.next]:
        calls.append(node := node.next)
    return calls


def _replace_nodes(nodes: list[fx.Node], function: Callable[..., Any], *arguments: Any) -> None:
    """A list of calls among the `arguments` stands for their modules."""
    graph = nodes[-1].graph
    with graph.inserting_before(nodes[-1]):
        arguments = tuple(
            tuple(graph.get_attr(call.target) for call in value) if isinstance(value, list) else value
            for value in arguments
        )
        nodes[-1].replace_all_uses_with(graph.call_function(function, arguments))
    for node in reversed(nodes):
        graph.erase_node(node)


def _fold_add(node: fx.Node, module: nn.Module) -> list[fx.Node]:
    """Returns the calls that it replaced."""
    branch, residual = node.args
    is_in_place = node.target is operator.iadd
    if not is_in_place and residual is node.prev and len(_list_calls_before(branch)) <= 1:
        branch, residual = residual, branch
    before, after = _list_calls_before(branch), _list_calls_after(node)
    if before and before[-1].next is not node:
        # The shortcut is computed in between. Delay only the last layer, whose input the shortcut cannot change.
        layers = [call for call in before if get_drop_probability(getattr(module, str(call.target))) is None]
        before = before[before.index(layers[-1]) :] if len(layers) > 1 else []
    if not before or branch is residual:
        return []
    (source,) = before[0].args
    _replace_nodes([*before, node, *after], call_residual_chain, source, before, residual, is_in_place, after)
    return [*before, *after]


_functions: dict[str, Callable[..., Any]] = {}


def _compile_graph(graph: fx.Graph) -> Callable[..., Any]:
    """Equal blocks share one function, which torch.compile then compiles once."""
    code = graph.python_code("self")
    if code.src not in _functions:
        exec(code.src, namespace := dict(code.globals))
        _functions[code.src] = namespace["forward"]
    return _functions[code.src]


def trace_block(module: nn.Module, forward: Callable[..., Any]) -> Program | None:
    """`forward` is the method of the module's class. Returns None if it cannot be recorded exactly."""
    if forward.__module__ not in _TRACEABLE_MODULES:
        return None
    graph = fx.Graph()
    recorder = _Recorder(module, tracer := _Tracer(graph))
    try:
        graph.output(tracer.create_arg(forward(recorder, tracer.proxy(graph.placeholder("x")))))
    except (AttributeError, TypeError, ValueError):  # control flow on a tensor, or another use of a child than a call
        return None
    first, *body, last = graph.nodes
    is_chain = _list_calls_after(first) == body and last.args == tuple(body[-1:])
    adds = [node for node in body if node.target in (operator.add, operator.iadd)]
    runs = [_fold_add(node, module) for node in adds]
    for node in [node for node in graph.nodes if _is_unary_call(node)]:
        if not any(node in run for run in runs):
            runs.append(calls := [node, *_list_calls_after(node)])
            _replace_nodes(calls, call_chain, node.args[0], calls)
    values = recorder.recorded_values
    return Program(
        _compile_graph(graph),
        tuple(name for name, value in values.items() if isinstance(value, nn.Module)),
        tuple((name, value) for name, value in values.items() if not callable(value)),
        tuple(name for name, value in values.items() if isinstance(value, types.MethodType)),
        tuple(tuple(str(call.target) for call in run) for run in runs if run),
        is_chain,
    )
