"""What the kernels of every family share."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from fastdenoise._runtime.plan import PlanBuilder

VECTOR_BYTES = 16
MAX_INT32_EXTENT = 2**30  # leaves room for a tile that extends past the end
_LAUNCH_OPTIONS = "num_warps", "maxnreg", "enable_fp_fusion"


def get_index_type(extent: int) -> tl.dtype:
    """Wide enough for offsets up to `extent`."""
    return tl.int32 if extent < MAX_INT32_EXTENT else tl.int64


def round_down_to_power_of_2(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def get_warp_size() -> int:
    return 32 if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target().warp_size


def limit_registers(register_count: int) -> dict[str, int]:
    """A launch option. Left to itself, NVIDIA's assembler may spill a few bytes to reach a rounder number."""
    if triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().backend != "cuda":
        return {}
    return {"maxnreg": register_count}


def jit_for_any_size(function: Callable[..., None]) -> Any:
    """`triton.jit` without the recompilation for integers that are 1 or multiples of 16.

    Pointers, whose names end in `_ptr`, are still specialized: Triton itself checks their alignment.
    """
    names = inspect.signature(function).parameters
    sizes = [name for name in names if name.islower() and not name.endswith("_ptr")]
    return triton.jit(function, do_not_specialize=sizes)


def add_kernel(builder: PlanBuilder, kernel: Any, program_count: int, arguments: dict[str, Any]) -> None:
    """Passes the kernel those of the `arguments` that it takes. A pointer's name may lack its `_ptr`."""
    selected = {name: arguments[name if name in arguments else name.removesuffix("_ptr")] for name in kernel.arg_names}
    options = {name: arguments[name] for name in _LAUNCH_OPTIONS if name in arguments}
    builder.add_triton_kernel(kernel, program_count, **selected, **options)


@triton.jit
def convert_number(number: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """A float64 argument. The interpreter passes a Python float, which `.to` would round to float32 on the way."""
    return tl.full((), number, tl.float64).to(REAL)


@triton.jit
def get_vector_offsets(vector_indices: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """(n, VECTOR). The multiplication proves the alignment to the compiler, so that no hint is needed."""
    return (vector_indices * VECTOR)[:, None] + tl.arange(0, VECTOR)[None, :]


@triton.jit
def load_vectors(
    pointer: tl.tensor, vector_indices: tl.tensor, mask: tl.tensor, extent: tl.tensor, may_reach_tail: tl.tensor,
    VECTOR: tl.constexpr, HAS_TAIL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whole aligned vectors of a tensor of `extent` elements, (n, VECTOR).

    With HAS_TAIL the last vector may be partial. It is read by element if the scalar `may_reach_tail` is true.
    """
    offsets = get_vector_offsets(vector_indices, VECTOR)
    if HAS_TAIL:
        tail_index = extent // VECTOR
        values = tl.load(pointer + offsets, (mask & (vector_indices < tail_index))[:, None], 0)
        if may_reach_tail:
            is_tail = (mask & (vector_indices == tail_index))[:, None]
            values = tl.where(is_tail, tl.load(pointer + offsets, is_tail & (offsets < extent), 0), values)
    else:
        values = tl.load(pointer + offsets, mask[:, None], 0)
    return values
