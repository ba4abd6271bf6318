"""Every use of a private torch name. Each is an optional fast path beside a public fallback.

FASTDENOISE_PRIVATE_TORCH_API=0 selects all of the fallbacks, as a torch release without these names would.
"""

import functools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.module_tracker import ModuleTracker

USES_PRIVATE_NAMES = os.environ.get("FASTDENOISE_PRIVATE_TORCH_API") != "0"
AnyBatchNorm: Any = nn.BatchNorm2d.__base__
AnyInstanceNorm: Any = nn.InstanceNorm2d.__base__


def _find_private(path: str) -> Any:
    """torch.PATH, or None."""
    try:
        return operator.attrgetter(path)(torch) if USES_PRIVATE_NAMES else None
    except AttributeError:
        return None


_is_subclass_like = _find_private("_C._dispatch_isTensorSubclassLike")
_is_zero_tensor = _find_private("Tensor._is_zerotensor")
_is_profiling = _find_private("_C._autograd._profiler_enabled")
_are_transforms_active = _find_private("_C._are_functorch_transforms_active")
_TensorGuards = _find_private("_C._dynamo.guards.TensorGuards")
_HAS_DUAL_LEVEL = _find_private("autograd.forward_ad._current_level") is not None
_get_executing_node = _find_private("_C._current_autograd_node")
_get_next_node_number = _find_private("_C._autograd._get_sequence_nr")
_get_saved_tensor_hooks = _find_private("_C._autograd._top_saved_tensors_default_hooks")

CAN_BYPASS_DISPATCHER = all(
    (_is_subclass_like, _is_zero_tensor, _is_profiling, _are_transforms_active, _TensorGuards, _HAS_DUAL_LEVEL)
)
"""Without these, every call is validated and goes through the dispatcher, which handles the same cases."""


def has_direct_memory_access(tensor: Tensor) -> bool:
    """False for a fake, batched, zero or lazily negated tensor, and under a dispatch mode.

    The fallback sees only the tensor's type, so it can choose between two paths that are both correct, but no more.
    """
    if not CAN_BYPASS_DISPATCHER:
        return type(tensor) in (Tensor, nn.Parameter)
    return not (_is_subclass_like(tensor) or _is_zero_tensor(tensor) or tensor.is_neg() or tensor.is_conj())


def can_bypass_dispatcher(tensors: Iterable[Tensor]) -> bool:
    """The profiler records an op in the dispatcher."""
    if not CAN_BYPASS_DISPATCHER or _is_profiling() or torch.compiler.is_compiling():
        return False
    return all(map(has_direct_memory_access, tensors))


def get_thread_modes() -> tuple[Any, ...]:
    """The state that decides how a call runs and that a tensor guard does not check."""
    if not CAN_BYPASS_DISPATCHER:
        return (torch.is_grad_enabled(),)
    return torch.is_grad_enabled(), _is_profiling(), forward_ad._current_level


def create_tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A predicate for tensors with the types, devices, dtypes, shapes and strides of these.

    With CAN_BYPASS_DISPATCHER it also compares `requires_grad` and the dispatch keys, those of active modes included.
    """
    if not CAN_BYPASS_DISPATCHER:
        expected = list(map(_get_signature, tensors))
        return lambda *given: list(map(_get_signature, given)) == expected
    if len(set(map(id, tensors))) < len(tensors):  # TensorGuards rejects a tensor that is passed twice
        guards = [create_tensor_guard([tensor]) for tensor in tensors]
        return lambda *given: all(map(operator.call, guards, given))
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _get_signature(tensor: Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


class _TransformProbe(torch.autograd.Function):
    """Raises under a torch.func transform, since it has no setup_context."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def requires_reference_backend(operands: Iterable[Any]) -> bool:
    """True under export, tracing, torch.func and forward AD, which drop or reject an autograd.Function."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return True
    if CAN_BYPASS_DISPATCHER:
        return forward_ad._current_level >= 0 or _are_transforms_active()
    try:
        _TransformProbe.apply()
    except RuntimeError:
        return True
    return any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in operands)


def mark_constant_under_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the second that importing dynamo takes."""
    if not USES_PRIVATE_NAMES:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def create_allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Allocates uninitialized tensors as compiled code does. A CUDA `device` must be current at each call."""
    if device.type in ("cpu", "cuda") and (empty := _find_private(f"_C._dynamo.guards._empty_strided_{device.type}")):
        return functools.partial(empty, tuple(shape), tuple(strides), dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def create_stream_getter(device: torch.device) -> Callable[[], int]:
    """Returns the handle of the CUDA device's current stream."""
    if get_raw_stream := _find_private("_C._cuda_getCurrentRawStream"):
        return functools.partial(get_raw_stream, device.index)
    return lambda: torch.cuda.current_stream(device).cuda_stream


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its handling of torch.func, which takes as long as a small kernel."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply if USES_PRIVATE_NAMES and hasattr(base, "apply") else function.apply


def create_attribute_getter(parameters: Sequence[str], buffers: Sequence[str]) -> Callable[[nn.Module], Any]:
    """Reads two or more of each kind of a module's tensors, without Module.__getattr__ where they are registered."""
    names = *parameters, *buffers
    get_parameters, get_buffers = operator.itemgetter(*parameters), operator.itemgetter(*buffers)

    def get_tensors(module: nn.Module) -> Any:
        if USES_PRIVATE_NAMES and not is_dynamo_compiling():
            try:
                return get_parameters(module._parameters) + get_buffers(module._buffers)
            except (AttributeError, KeyError):  # parametrizations, pruning and replicas make them attributes
                pass
        return [getattr(module, name) for name in names]

    return get_tensors


_has_global_hooks = _find_private("nn.modules.module._has_any_global_hook")


def is_plain_call(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else. The fallback cannot tell, and says no."""
    if not _has_global_hooks or _has_global_hooks() or "forward" in module.__dict__:
        return False
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    return module._compiled_call_impl is None and type(module).__call__ is nn.Module.__call__


class _NodeNumbers:
    """Orders autograd's nodes by the time of their creation, which relates a recomputation to its forward."""

    def get_next(self) -> int:
        return _get_next_node_number()

    def get_executing(self) -> int | None:
        """None outside a backward pass."""
        node = _get_executing_node()
        return None if node is None else node._sequence_nr()

    def count_forward_call(self) -> None:
        pass


class _CallNumbers(_NodeNumbers):
    """Counts calls instead, and attributes a backward pass to the latest call."""

    count = 0

    def get_next(self) -> int:
        return self.count

    def get_executing(self) -> int | None:
        return self.count - 1 if ModuleTracker().is_bw else None

    def count_forward_call(self) -> None:
        self.count += 1


node_numbers = _NodeNumbers() if _get_executing_node and _get_next_node_number else _CallNumbers()


def is_inside_checkpoint() -> bool:
    """Whether non-reentrant activation checkpointing records this code.

    The fallback counts any saved-tensor hooks, and also a disabled grad mode, as in reentrant checkpointing.
    """
    if _get_saved_tensor_hooks:
        hooks = _get_saved_tensor_hooks(False)
        return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("saved-tensor hooks are active"):
            return not torch.is_grad_enabled()
    except RuntimeError:
        return True


def get_cpu_library_name() -> str:
    """A name under which the loader finds the symbols of torch's CPU library, which is already loaded."""
    if sys.platform == "win32":
        return "torch_cpu.dll"
    # A look-up in the extension module also searches the libraries that it depends on.
    return _find_private("_C.__file__") or (
        "@rpath/libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    )


def get_compiler_error_type() -> type[Exception]:
    """What torch.compile raises when its backend fails."""
    return _find_private("_dynamo.exc.BackendCompilerFailed") or RuntimeError


_process_groups: "weakref.WeakValueDictionary[str, torch.distributed.ProcessGroup]" = weakref.WeakValueDictionary()
_resolve_process_group = _find_private("_C._distributed_c10d._resolve_process_group")


@mark_constant_under_compile
def _register_process_group(group: "torch.distributed.ProcessGroup") -> str:
    _process_groups[group.group_name] = group
    return group.group_name


def get_process_group_name(group: "torch.distributed.ProcessGroup") -> str:
    """Ops take a process group by name, since their schemas hold only tensors, numbers and strings."""
    return group.group_name if _resolve_process_group else _register_process_group(group)


def get_process_group(name: str) -> "torch.distributed.ProcessGroup":
    return _resolve_process_group(name) if _resolve_process_group else _process_groups[name]
