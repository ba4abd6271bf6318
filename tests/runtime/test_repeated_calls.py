"""A call that looks like an earlier one skips its checks and its planning. These only look alike."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import fastdenoise.functional as FD
from fastdenoise import use_backend
from fastdenoise._runtime.cache import plan_cache

SHAPE = (2, 4, 6, 6)
WEIGHT, LOGITS, TARGET = torch.linspace(1, 2, 4), torch.linspace(0, 1, 3), torch.linspace(0, 1, 288).view(SHAPE)
LABELS = torch.arange(72).view(2, 6, 6) % 4
OPS = {
    "switch_norm": lambda x: FD.switch_norm(x, WEIGHT, WEIGHT / 2, LOGITS, LOGITS / 2),
    "patch_loss": lambda x: FD.patch_loss(x, TARGET, 4, loss="l2"),
    "patch_ohem_loss": lambda x: FD.patch_ohem_loss(x, TARGET, 3, loss="l2"),
    "ohem_cross_entropy": lambda x: FD.ohem_cross_entropy(x, LABELS),
    # No noise, so that the reference draws the same.
    "gaussian_noise": lambda x: FD.gaussian_noise(x, 0.0, clip=(0.2, 0.9)),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def value_and_gradient(op, x):
    y = op(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y.square().sum(), x)


@each_op
def test_other_strides_and_lazy_negation_are_noticed(op):
    x = torch.rand(SHAPE)
    for view in x, x, x.transpose(2, 3), torch._neg_view(x), x.contiguous(memory_format=torch.channels_last), x:
        with use_backend("reference"):
            expected = value_and_gradient(op, view)
        assert_close(value_and_gradient(op, view), expected, rtol=1e-4, atol=1e-5)
        assert_close(op(view), expected[0])


@each_op
def test_the_gradient_mode_is_noticed(op):
    x = torch.rand(SHAPE, requires_grad=True)
    for enabled in False, False, True, True, False:
        with torch.set_grad_enabled(enabled):
            assert op(x).requires_grad == enabled


@each_op
def test_a_dispatch_mode_sees_a_repeated_call(op):
    seen, x = [], torch.rand(SHAPE)

    class Recording(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.append(function.namespace)
            return function(*arguments, **(options or {}))

    expected = op(x)
    for _ in range(2):
        with Recording():
            assert_close(op(x), expected)
    assert seen.count("fastdenoise") == 2


@each_op
def test_batched_gradients(op):
    x = torch.rand(SHAPE)
    assert_close(*[torch.autograd.functional.jacobian(op, x, vectorize=vectorize) for vectorize in (True, False)])


@each_op
def test_an_input_that_is_swapped_before_backward_is_refused(op):
    x = torch.rand(SHAPE, requires_grad=True)
    value_and_gradient(op, x)
    y = op(x)
    x.data = torch.rand(2, 4, 60, 60)
    with pytest.raises(RuntimeError, match="changed between forward and backward"):
        y.sum().backward()


def test_an_unbatched_input_under_vmap_gets_noise_for_each_sample():
    x = torch.zeros(50)
    FD.gaussian_noise(x, 1.0)
    rows = torch.vmap(lambda shift: FD.gaussian_noise(x, 1.0) + shift, randomness="different")(torch.zeros(2))
    assert not torch.equal(rows[0], rows[1])


def test_a_repeated_call_draws_the_same_key_as_a_first_one():
    x, draws = torch.zeros(3, 11, 13), []
    for _ in range(2):
        torch.manual_seed(5)
        draws.append([FD.gaussian_noise(x, 1.0), torch.rand(1)])
    assert_close(*draws, rtol=0, atol=0)


def test_equal_settings_of_another_type_and_new_levels_are_checked():
    x = torch.rand(SHAPE)
    assert_close(FD.patch_loss(x, TARGET, 4), FD.patch_loss(x, TARGET, [4, 4]))
    with pytest.raises(TypeError, match="patch_size must be an integer"):
        FD.patch_loss(x, TARGET, 4.0)
    FD.bernoulli_noise(x, 0.5)
    with pytest.raises(ValueError, match="p must be between 0 and 1"):
        FD.bernoulli_noise(x, 1.5)


@pytest.mark.parametrize("name", ["patch_size", "stride", "margin"])
@pytest.mark.parametrize("equal_pair", [(4.0, 1), (4, True)])
def test_an_equal_pair_of_other_types_is_checked(name, equal_pair):
    x = torch.rand(SHAPE)
    FD.hardest_crops(x, x, TARGET, **{"patch_size": 4, name: (4, 1)})
    with pytest.raises(TypeError, match=f"{name} must be an integer"):
        FD.hardest_crops(x, x, TARGET, **{"patch_size": 4, name: equal_pair})


def test_a_mutable_option_is_read_at_each_call():
    x, training = torch.rand(SHAPE), torch.tensor(True)
    buffers = {"running_mean": torch.zeros(4), "running_var": torch.ones(4), "momentum": 1.0}
    for value in True, False:
        results = [
            FD.switch_norm(x, WEIGHT, WEIGHT, LOGITS, LOGITS, training=t, **buffers)
            for t in (training.fill_(value), value)
        ]
        assert_close(*results)


@each_op
@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_profiler_records_a_repeated_call(op, requires_grad):
    def run_step():
        return value_and_gradient(op, x) if requires_grad else op(x)

    x = torch.rand(SHAPE)
    run_step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_step()
        run_step()
    assert sum(event.name.startswith("fastdenoise::") for event in profile.events()) == 2 * (1 + requires_grad)


@each_op
def test_zero_tensors_are_materialized(op):
    """The gradient of `sgn` is a ZeroTensor, whose data pointer is null."""
    x = torch.rand(SHAPE, requires_grad=True)
    value_and_gradient(op, x)
    assert not torch.autograd.grad(op(x).sgn().sum(), x)[0].any()
    assert_close(op(torch._efficientzerotensor(SHAPE)), op(torch.zeros(SHAPE)))


@each_op
def test_an_input_whose_storage_was_freed_raises(op):
    x = torch.rand(SHAPE)
    op(x)
    x.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        op(x)


@each_op
def test_the_cache_holds_no_operand(op):
    x = torch.rand(SHAPE)
    plan_cache.clear()
    value_and_gradient(op, x), op(x)
    references = weakref.ref(x), weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]
