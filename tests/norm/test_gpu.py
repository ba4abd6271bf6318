"""What only a real device can show. The other tests run on it too, through the `triton` parameter."""

import copy

import pytest
import torch

from tests.norm.oracle import check_layer, random_input, random_layer, step

pytestmark = pytest.mark.gpu
SHAPE = (3, 5, 7, 7)


def test_runs_on_the_current_stream():
    layer, values = random_layer(SHAPE, "cuda").eval(), random_input(SHAPE, "cuda")
    expected, x = step(layer, values, values), torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would see the zeros
        results = step(layer, x.copy_(values), x)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_cuda_graph_replays_on_new_values():
    layer, x = random_layer(SHAPE, "cuda"), random_input(SHAPE, "cuda")
    step(copy.deepcopy(layer), x, x)
    twin, graph = copy.deepcopy(layer), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer, x, x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(results, step(twin, x, x), rtol=0, atol=0)


def test_three_launches_each_way_and_no_host_synchronization():
    layer, x = random_layer(SHAPE, "cuda"), random_input(SHAPE, "cuda")
    step(layer, x, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(layer, x, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) == 6


@pytest.mark.parametrize("channels_last", [False, True])
def test_many_programs_give_the_same_bits_every_time(channels_last):
    x = random_input((8, 96, 72, 72), "cuda", channels_last=channels_last)
    layer, grad = random_layer(x.shape, "cuda"), torch.randn_like(x)
    first = check_layer(copy.deepcopy(layer), x, grad)
    for _ in range(20):
        torch.testing.assert_close(step(copy.deepcopy(layer), x, grad), first, rtol=0, atol=0)
