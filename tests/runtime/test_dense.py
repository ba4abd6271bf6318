import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import create_spec
from tests.support.backends import CPU, activated


@st.composite
def views(draw):
    """Sides of 70 span more than one tile, and seven axes are more than the kernel takes."""
    rank = draw(st.integers(2, 7))
    shape = [draw(st.sampled_from([1, 2, 3, 17, 70] if axis < 2 else [1, 2, 3])) for axis in range(rank)]
    shape = draw(st.permutations(shape))
    strides, extent = [0] * rank, 1
    for axis in draw(st.permutations(range(rank))):
        strides[axis] = extent * draw(st.sampled_from([1, 1, 0, 2, 3]))
        extent = max(extent, strides[axis] * shape[axis])
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.rand(last + 2).to(dtype).as_strided(shape, strides, 1), draw(st.permutations(range(rank)))


@pytest.mark.parametrize("variant", CPU)
@settings(max_examples=150)
@given(views())
def test_a_kernel_gets_the_same_values_dense_in_its_order(poisoned_allocations, variant, case):
    view, order = case
    seen = []
    with activated(variant):
        builder = PlanBuilder(view.device, "cpu", 1, 0)
        builder.add_torch_step(seen.append, builder.make_dense(create_spec(0, view), order))
        builder.build([])(view)
    assert seen[0].permute(order).is_contiguous()
    assert torch.equal(seen[0], view)
