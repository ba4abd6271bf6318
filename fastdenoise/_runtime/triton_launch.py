"""Launches adjacent Triton kernels. Triton compiles and runs the first call; later ones replay what it did.

On NVIDIA GPUs a replay is one native call (csrc/launch). Elsewhere it calls each compiled kernel's own launcher,
which still skips Triton's analysis of the arguments.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastdenoise import _native
from fastdenoise._runtime.specs import ScalarSpec, TensorSpec, Values, resolve_argument

# Triton's type of a scalar parameter, and its format character in Python's struct module.
_FORMATS = {"i32": "i", "u32": "i", "i64": "q", "u64": "q", "fp32": "f", "fp64": "d"}
_SCRATCH_POINTERS = [("P", 0)] * 2  # Triton appends global and profiling scratch memory to every signature
_WARP_SIZE = 32


class KernelLaunch(NamedTuple):
    kernel: Any
    program_count: int
    arguments: dict[str, Any]


def _flatten_parameters(parameter_type: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(parameter_type, tuple):
        for item_type, item in zip(parameter_type, value, strict=True):
            yield from _flatten_parameters(item_type, item)
    elif parameter_type != "constexpr":
        yield "P" if parameter_type.startswith("*") else _FORMATS.get(parameter_type, parameter_type), value


class TritonSequence:
    def __init__(self, stream: ScalarSpec) -> None:
        self._stream = stream
        self._launches: list[KernelLaunch] = []
        self._tensor_slots: set[int] = set()
        # One for each alignment of the tensors, on which Triton specializes. Each returns whether it applied.
        self._replays: list[Callable[[Values], bool]] = []
        self._compiled_kernels: list[Any] = []  # keeps their modules loaded

    def append(self, kernel: Any, program_count: int, arguments: dict[str, Any]) -> None:
        for parameter in kernel.params if hasattr(kernel, "params") else ():  # the interpreter's kernels have none
            is_variable = isinstance(arguments[parameter.name], ScalarSpec)
            if is_variable and not (parameter.do_not_specialize or "fp" in parameter.annotation_type):
                raise TypeError(f"{parameter.name} changes between calls, so Triton must not specialize on it")
        self._launches.append(KernelLaunch(kernel, program_count, {"enable_fp_fusion": True, **arguments}))
        self._tensor_slots |= {value.slot for value in arguments.values() if isinstance(value, TensorSpec)}

    def launch(self, values: Values) -> None:
        for replay in self._replays:
            if replay(values):
                return
        compiled_kernels = [
            kernel[(program_count,)](**{name: resolve_argument(value, values) for name, value in arguments.items()})
            for kernel, program_count, arguments in self._launches
        ]
        if None not in compiled_kernels:  # the interpreter compiles nothing
            misaligned_slots = self._find_misaligned_slots(values)
            self._compiled_kernels += compiled_kernels
            self._replays.append(
                self._record_native(compiled_kernels, misaligned_slots)
                or self._record_portable(compiled_kernels, misaligned_slots)
            )

    def _find_misaligned_slots(self, values: Values) -> int:
        return sum(1 << slot for slot in self._tensor_slots if values[slot].data_ptr() % 16)

    def _record_native(self, compiled_kernels: list[Any], misaligned_slots: int) -> Callable[[Values], bool] | None:
        """None if a kernel needs more than `cuLaunchKernel`, or the driver's view of its parameters differs."""
        for compiled in compiled_kernels:
            metadata = compiled.metadata
            if metadata.target.backend != "cuda" or metadata.num_ctas != 1:
                return None
            if metadata.global_scratch_size or metadata.profile_scratch_size:
                return None
        try:
            sequence = _native.load_launcher().LaunchSequence(self._stream, misaligned_slots)
            for compiled, (_, program_count, arguments) in zip(compiled_kernels, self._launches, strict=True):
                signature = compiled.src.signature
                parameters = _flatten_parameters(tuple(signature.values()), [arguments[name] for name in signature])
                sequence.add_kernel(
                    compiled.function,
                    (program_count, 1, 1),
                    compiled.metadata.num_warps * _WARP_SIZE,
                    compiled.metadata.shared,
                    [*parameters, *_SCRATCH_POINTERS],
                )
        except (ImportError, RuntimeError):
            return None
        return sequence.launch

    def _record_portable(self, compiled_kernels: list[Any], misaligned_slots: int) -> Callable[[Values], bool]:
        calls = [
            (compiled[(program_count, 1, 1)], [arguments[name] for name in kernel.arg_names])
            for compiled, (kernel, program_count, arguments) in zip(compiled_kernels, self._launches, strict=True)
        ]

        def replay(values: Values) -> bool:
            if self._find_misaligned_slots(values) != misaligned_slots:
                return False
            for run_kernel, arguments in calls:
                run_kernel(*[resolve_argument(argument, values) for argument in arguments])
            return True

        return replay
