import pytest
import torch
from torch.testing import assert_close

from fastdenoise.ohem import ohem_cross_entropy, patch_loss, patch_ohem_loss
from tests.ohem import oracle
from tests.ohem.oracle import assert_matches
from tests.ohem.steps import Step, batch, each_loss, loss_and_gradients

pytestmark = pytest.mark.gpu
# Enough pixels for the selection that takes several launches.
SHAPE = (2, 3, 96, 112)


def warmed_up(name):
    model, inputs = Step(name).cuda(), batch("cuda", SHAPE)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        loss_and_gradients(model, *inputs)
    torch.cuda.synchronize()
    return model, inputs, stream


@each_loss
def test_nothing_waits_for_the_gpu(name):
    model, inputs, _ = warmed_up(name)
    expected = loss_and_gradients(model, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = loss_and_gradients(model, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, expected)


@each_loss
def test_kernels_run_on_the_current_stream(name):
    model, (x, target), stream = warmed_up(name)
    fresh = torch.rand_like(target)
    expected = loss_and_gradients(model, x, fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would run before the copy
        found = loss_and_gradients(model, x, target.copy_(fresh))
    torch.cuda.synchronize()
    assert_close(found, expected)


@each_loss
def test_a_cuda_graph_replays_on_new_data(name):
    model, (x, target), stream = warmed_up(name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        found = loss_and_gradients(model, x, target)
    for _ in range(2):
        target.uniform_()
        graph.replay()
        assert_close(found, loss_and_gradients(model, x, target))


def test_selection_among_millions_equals_a_stable_sort():
    scores = torch.randn(1, 2001, 2501, device="cuda").mul(100).round()
    zeros = torch.zeros_like(scores)[:, None]
    kept = patch_ohem_loss(zeros, zeros, 1, 0.25, score_offset=-scores, return_selection=True).kept
    hardest = (scores + 0.0).flatten().argsort(descending=True, stable=True)[: -(-scores.numel() // 4)]
    assert torch.equal(kept.flatten().nonzero()[:, 0], hardest.sort().values)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wide_loads_on_many_tiles(dtype, layout):
    x, y = (torch.rand(2, 3, 64, 400, device="cuda").to(dtype, memory_format=layout) for _ in range(2))
    assert_matches(patch_loss, oracle.patch_loss, (x, y), 24, stride=16, loss="l2")
    assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, (x, y.argmax(1)), ratio=1)


@pytest.mark.sanitize
def test_odd_patches_with_suppression():
    x, y = torch.rand(2, 2, 3, 37, 53, dtype=torch.float64, device="cuda")
    options = {"stride": (1, 2), "nms_iou": 0.4, "per_image": True, "mask": y[:, :1] > 0.2}
    assert_matches(patch_ohem_loss, oracle.patch_ohem_loss, (x, y), (5, 7), 0.3, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "layout"), [((2, 5, 91, 93), torch.contiguous_format), ((2, 5, 7, 9), torch.channels_last)]
)
def test_odd_pixels(shape, layout):
    logits = torch.randn(shape, device="cuda").contiguous(memory_format=layout)
    labels = torch.randint(-1, 5, logits[:, 0].shape, device="cuda")
    assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, (logits, labels), ignore_index=-1)
