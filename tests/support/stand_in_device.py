"""A PrivateUse1 device that keeps its tensors in host memory and follows CUDA's rules.

It rejects mixed-device operations and CPU generators, has its own random number generator, supports autocast, and
rounds operands to TF32 when torch's CUDA settings allow it. Registration cannot be undone and makes it the process's
default accelerator, so it needs a process of its own.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten

# Their CPU kernels read and write only sizes, strides and the storage handle.
_METADATA_OPS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_INDEXING_OPS = {"index", "index_put_", "_index_put_impl_"}
_CONVOLUTION_OPS = {"convolution", "convolution_backward"}
_MATMUL_OPS = {"mm", "bmm", "addmm", "baddbmm"}
_BFLOAT16_AUTOCAST_OPS = "conv2d", "linear", "matmul", "mm", "bmm", "addmm", "einsum"
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_generator = torch.Generator()
# A library's kernels are deregistered when it is garbage-collected.
_libraries: list[torch.library.Library] = []


def round_to_tf32(tensor: Tensor) -> Tensor:
    """Rounds a float32 CPU tensor to the nearest value with a 10-bit mantissa."""
    return ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _set_storage(tensor: Tensor, storage: torch.UntypedStorage, layout: Tensor) -> Tensor:
    arguments = storage, layout.storage_offset(), layout.shape, layout.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, *arguments)
    return tensor


def _wrap_storage(host_storage: torch.UntypedStorage) -> torch.UntypedStorage:
    address, size = host_storage.data_ptr(), host_storage.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(NAME, 0), size)
    storage.host_storage = host_storage  # owns the memory
    return storage


def _alias_on_device(host: Tensor) -> Tensor:
    host = host.resolve_conj()
    return _set_storage(
        torch._C._acc.create_empty_tensor((0,), host.dtype), _wrap_storage(host.untyped_storage()), host
    )


def _alias_on_host(tensor: Tensor) -> Tensor:
    host = _set_storage(torch.empty(0, dtype=tensor.dtype), tensor.untyped_storage().host_storage, tensor)
    return host.conj() if tensor.is_conj() else host


def _check_devices(op: OpOverload, arguments: dict[str, Any]) -> None:
    name = op.overloadpacket.__name__
    if arguments.get("generator") is not None:
        raise RuntimeError(f"{op}: Expected a '{NAME}' device type for generator but found 'cpu'")
    if name == "copy_":
        return
    for parameter in op._schema.arguments:
        value = arguments.get(parameter.name)
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        if name in _INDEXING_OPS and parameter.name == "indices":
            continue
        for tensor in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(tensor, Tensor) and tensor.is_cpu and (tensor.dim() or is_written):
                raise RuntimeError(
                    f"{op}: Expected all tensors to be on the same device, but {parameter.name} is on cpu"
                )


@contextlib.contextmanager
def _use_device_generator() -> Iterator[None]:
    host_state = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _multiply_as_tensor_cores(op: OpOverload, setting: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Accumulates in float32. Vectors, such as a bias, are added after the product and are not rounded to TF32."""
    dtypes = {value.dtype for value in args if isinstance(value, Tensor)}
    if dtypes == {torch.bfloat16} and "out" not in kwargs:
        return _map_tensors(Tensor.bfloat16, op(*_map_tensors(Tensor.float, args), **kwargs))
    if dtypes == {torch.float32} and setting.fp32_precision == "tf32":
        args = _map_tensors(lambda tensor: round_to_tf32(tensor) if tensor.dim() > 1 else tensor, args)
    return op(*args, **kwargs)


@torch.autocast("cpu", enabled=False)
def _run_on_host(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name, parameters = op.overloadpacket.__name__, op._schema.arguments
    _check_devices(op, {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs)
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def unwrap(tensor: Tensor) -> Tensor:
        host = tensor if tensor.is_cpu else _alias_on_host(tensor)
        originals[id(host)] = host, tensor
        return host

    def wrap(host: Tensor) -> Tensor:
        if id(host) not in originals:
            return _alias_on_device(host)
        tensor = originals[id(host)][1]
        is_resized = tensor.shape != host.shape or tensor.stride() != host.stride()
        return _set_storage(tensor, _wrap_storage(host.untyped_storage()), host) if is_resized else tensor

    args = _map_tensors(unwrap, args)
    kwargs = {key: "cpu" if key == "device" else _map_tensors(unwrap, value) for key, value in kwargs.items()}
    if name in _CONVOLUTION_OPS | _MATMUL_OPS:
        setting = torch.backends.cuda.matmul if name in _MATMUL_OPS else torch.backends.cudnn.conv
        return _map_tensors(wrap, _multiply_as_tensor_cores(op, setting, args, kwargs))
    # The dispatcher passes a wrapped scalar as a Python number, which needs the op's Scalar overload.
    has_number = any(
        isinstance(parameter.type, torch.TensorType) and isinstance(value, (int, float))
        for parameter, value in zip(parameters, args, strict=False)
    )
    with _use_device_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        return _map_tensors(wrap, (op.overloadpacket if has_number else op)(*args, **kwargs))


def _run_in_bfloat16(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return op(*_map_tensors(lambda x: x.to(dtype) if x.dtype is torch.float32 else x, args), **kwargs)


def _create_device_module() -> types.ModuleType:
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        manual_seed=_generator.manual_seed,
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    return module


def _register_kernels() -> None:
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallbacks])
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified_name.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or has_kernel(qualified_name, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified_name, "CPU") or name in {"copy_", *_CONVOLUTION_OPS}:
            op = getattr(getattr(aten, name), overload or "default")
            if name in _METADATA_OPS or (name == "set_" and overload):
                kernels.impl(op, functools.partial(op.redispatch, _CPU_KEY), "PrivateUse1")
            else:
                kernels.impl(op, functools.partial(_run_on_host, op), "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _BFLOAT16_AUTOCAST_OPS:
        op = getattr(aten, name).default
        kernels.impl(op, functools.partial(_run_in_bfloat16, op), "AutocastPrivateUse1")


@functools.cache
def register_device() -> None:
    _setup_privateuseone_for_python_backend(NAME, _create_device_module())
    _register_kernels()
    # copy.deepcopy clones storages, and a device written in Python has no allocator for them.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: (
        _wrap_storage(clone(self.host_storage)) if self.device.type == NAME else clone(self)
    )
    # A backward thread that outlives the interpreter aborts the process when it releases a Python object.
    torch.autograd.set_multithreading_enabled(False)
