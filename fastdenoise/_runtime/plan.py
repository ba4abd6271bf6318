"""A plan: the allocations and the steps of every call with one signature."""

import math
import operator
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdenoise import _native, _torch_internals
from fastdenoise._runtime.layouts import compute_dense_strides, is_dense, merge_axes
from fastdenoise._runtime.specs import ScalarSpec, TensorSpec, Values, resolve_argument
from fastdenoise._runtime.triton_launch import TritonSequence

Step = Callable[[Values], Any]
_TEMPORARY_ALIGNMENT = 256
_COPY_RANK = 5  # kViewRank in csrc/copy/densify.h


class Plan(NamedTuple):
    settings: Any
    run: Callable[..., Sequence[Any]]
    """Takes the operands, and returns the results."""


class PlanBuilder:
    """The launcher protocol: a `plan_*` function gets a builder and specs, and adds temporaries and steps."""

    def __init__(self, device: torch.device, backend: str, operand_count: int, result_count: int) -> None:
        self.device, self.backend = device, backend
        self._workspace_slot, self._workspace_size = operand_count + result_count, 0
        self.resource = ScalarSpec(self._workspace_slot + 1)
        """The thread count on the "cpu" backend, and the stream on the others."""
        self._steps: list[Step] = []
        self._sequence: TritonSequence | None = None  # the last step, if that launches Triton kernels

    def add_temporary(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> TensorSpec:
        """An uninitialized dense tensor in the call's one workspace."""
        strides = compute_dense_strides(shape, order)
        spec = TensorSpec(self._workspace_slot, tuple(shape), strides, dtype, self._workspace_size)
        self._workspace_size += math.ceil(spec.numel() * dtype.itemsize / _TEMPORARY_ALIGNMENT) * _TEMPORARY_ALIGNMENT
        return spec

    def add_step(self, step: Step) -> None:
        self._steps.append(step)
        self._sequence = None

    def add_torch_step(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Calls `function` with the value of each spec among the arguments."""

        def call_function(values: Values) -> None:
            with torch.no_grad():
                function(*[resolve_argument(argument, values) for argument in arguments])

        self.add_step(call_function)

    def bind_cpu_kernel(self, family: str, name: str, /, **fields: Any) -> Step:
        """`fields` are those of the kernel's argument struct, but for the thread count."""
        return getattr(_native.load_cpu_kernels(family), name)(**fields, thread_count=self.resource)

    def add_cpu_kernel(self, family: str, name: str, /, **fields: Any) -> None:
        self.add_step(self.bind_cpu_kernel(family, name, **fields))

    def add_triton_kernel(self, kernel: Any, program_count: int, /, **arguments: Any) -> None:
        """`arguments` are the kernel's, by name, and options such as `num_warps`. Adjacent kernels form one step."""
        if self._sequence is None:
            self.add_step((sequence := TritonSequence(self.resource)).launch)
            self._sequence = sequence
        self._sequence.append(kernel, program_count, arguments)

    def make_dense(self, spec: Any, order: Sequence[int] | None = None) -> Any:
        """`spec` if it is None or dense in `order`, by default the contiguous one. Otherwise a dense copy."""
        if spec is None or is_dense(spec, order):
            return spec
        self.add_copy(copy := self.add_temporary(spec.shape, spec.dtype, order), spec)
        return copy

    def add_copy(self, target: TensorSpec, source: TensorSpec) -> None:
        """`target` is dense in some order, and has the shape and the dtype of `source`."""
        axes = merge_axes(source, sorted(range(len(target.shape)), key=target.stride, reverse=True))
        if self.backend == "cpu" and source.dtype.is_floating_point and len(axes) <= _COPY_RANK:
            sizes, strides = zip(*[(1, 0)] * (_COPY_RANK - len(axes)), *axes, strict=True)
            fields = {"dtype": source.dtype, "sizes": sizes, "strides": strides, "source": source, "target": target}
            self.add_cpu_kernel("copy", "densify", **fields)
        else:
            self.add_torch_step(Tensor.copy_, target, source)

    def build(self, allocators: Sequence[Callable[[], Any]]) -> Callable[..., Sequence[Any]]:
        """The plan's `run`. `allocators` create the results."""
        device, steps, result_count = self.device, tuple(self._steps), len(allocators)
        allocate_workspace: Callable[[], Any] = NoneType
        if self._workspace_size:
            allocate_workspace = _torch_internals.create_allocator([self._workspace_size], [1], torch.uint8, device)
        get_resource: Callable[[], int] = torch.get_num_threads
        if self.backend != "cpu":  # simulated GPU kernels take CPU tensors, and stream 0
            get_resource = _torch_internals.create_stream_getter(device) if device.type == "cuda" else int
        factories = *allocators, allocate_workspace, get_resource

        def run(*operands: Any) -> Sequence[Any]:
            created = tuple(map(operator.call, factories))
            values = operands + created
            for step in steps:
                step(values)
            return created[:result_count]

        def run_on_device(*operands: Any) -> Sequence[Any]:
            if torch.cuda.current_device() == index:
                return run(*operands)
            with torch.cuda.device(index):
                return run(*operands)

        index = device.index
        return run_on_device if device.type == "cuda" and torch.cuda.device_count() > 1 else run
