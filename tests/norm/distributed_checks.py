"""Run under torchrun by test_distributed.py. Each process compares itself with one process on the joined batch."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fastdenoise import calibrate_batch_average, convert_sync_switchnorm, mixture_weights, use_backend
from tests.norm.oracle import PARAMETERS, assert_agree, expected_output, expected_step, random_input, random_layer, step
from tests.support import interpreter
from tests.support.backends import USES_SIMULATOR


def local(joined, sizes):
    return joined.split(sizes)[dist.get_rank()]


def check_step(sizes, sample, channels_last=False, dtype=torch.float64, offset=0, compiled=False, **options):
    shape = (sum(sizes), *sample)
    layer, x = random_layer(shape, dtype=dtype, **options), random_input(shape, "cpu", dtype, channels_last) + offset
    grad = torch.randn_like(x)
    expected = expected_step(layer, x, grad)
    convert_sync_switchnorm(layer)
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else None
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
        results = step(layer, local(x, sizes), local(grad, sizes), forward)
    assert collective.call_count == 2
    for name in PARAMETERS:
        dist.all_reduce(results[name])
    for name in "yx":
        expected[name] = local(expected[name], sizes)
        assert results[name].shape == expected[name].shape
        if not results[name].numel():
            del results[name], expected[name]
    assert_agree(results, expected, 2e-3 if offset else None)


def check_residual_and_groups(sizes):
    x = random_input((sum(sizes), 6, 7, 7), dtype=torch.float64)
    layer = random_layer(x.shape, dtype=x.dtype, activation="relu", num_groups=3, unbiased=False)
    residual, grad = torch.randn_like(x), torch.randn_like(x)
    expected = expected_step(layer, x, grad, residual)
    results = step(convert_sync_switchnorm(layer), local(x, sizes), local(grad, sizes), None, local(residual, sizes))
    for name in PARAMETERS:
        dist.all_reduce(results[name])
    torch.testing.assert_close(results, expected | {key: local(expected[key], sizes) for key in ("x", "y", "residual")})


def check_sharded_mixture():
    layer = random_layer((1, 4, 1, 1))
    expected = mixture_weights(layer)
    assert mixture_weights(fully_shard(layer, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))) == expected


def check_all_empty():
    layer = convert_sync_switchnorm(random_layer((0, 4, 3, 3)))
    before = copy.deepcopy(layer.state_dict())
    layer(torch.zeros(0, 4, 3, 3)).sum().backward()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert not layer.weight.grad.any()


def check_gradient_penalty(sizes):
    def penalty_gradient(forward, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(forward(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    x = random_input((sum(sizes), 4, 3, 3), dtype=torch.float64)
    layer = random_layer(x.shape, dtype=torch.float64)
    expected = penalty_gradient(lambda x: expected_output(copy.deepcopy(layer), x), x)
    found = penalty_gradient(convert_sync_switchnorm(layer), local(x, sizes))
    torch.testing.assert_close(found, local(expected, sizes))


def check_ddp(sizes, is_synchronized):
    """Unsynchronized layers equal one process only when they leave the batch out."""
    x = random_input((sum(sizes), 3, 6, 6), dtype=torch.float64)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), random_layer((1, 4, 1, 1), using_bn=is_synchronized)).double()
    twin = copy.deepcopy(model)
    parallel = nn.parallel.DistributedDataParallel(convert_sync_switchnorm(model) if is_synchronized else model)
    for _ in range(2):
        twin(x).sin().sum().backward()
        (parallel(local(x, sizes)).sin().sum() * len(sizes)).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    if is_synchronized:
        calibrate_batch_average(model, [local(x, sizes)])
        calibrate_batch_average(twin, [x])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def check_subgroup():
    group, x = dist.new_group([0, 1]), random_input((4, 4, 3, 3))
    layer = random_layer(x.shape)
    expected = copy.deepcopy(layer)(x)
    if dist.get_rank() < 2:
        torch.testing.assert_close(convert_sync_switchnorm(layer, group)(local(x, [1, 3])), local(expected, [1, 3]))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    if not USES_SIMULATOR:
        interpreter.streamline()
    unequal, with_empty = [1, 4, 2][: dist.get_world_size()], [0, 3, 2][: dist.get_world_size()]
    # The kernels never see the number of processes, so the emulated ones run with only one of them.
    for backend in "reference", "cpu", *["triton"] * (dist.get_world_size() == 2):
        with use_backend(backend):
            for sizes in unequal, with_empty:
                check_step(sizes, (5, 7, 7))
                check_step(sizes, (5, 7, 7), channels_last=True, activation="silu", using_moving_average=False)
                check_step(sizes, (5, 7, 7), dtype=torch.float32, offset=1000)
                for sample in (6,), (6, 5), (3, 2, 3, 4):
                    check_step(sizes, sample)
                check_gradient_penalty(sizes)
                check_residual_and_groups(sizes)
            check_all_empty()
    check_step(unequal, (5, 7, 7), compiled=True)
    check_ddp(unequal, is_synchronized=False)
    check_ddp(with_empty, is_synchronized=True)
    check_subgroup()
    check_sharded_mixture()
    print(f"process {dist.get_rank()} agrees")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
