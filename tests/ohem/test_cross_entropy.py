import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdenoise.ohem import ohem_cross_entropy
from tests.ohem import oracle
from tests.ohem.oracle import TOLERANCES, assert_matches
from tests.support.layouts import copy_to_layout

LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "strided": lambda t: torch.stack([t, t], -1)[..., 1],
}
both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def problem(backend, *shape, layout="contiguous", dtype=torch.float32, ignore_index=-100):
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    labels[torch.rand(labels.shape) < 0.2] = ignore_index
    return LAYOUTS[layout]((3 * torch.randn(shape)).to(backend.device, dtype)), labels.to(backend.device)


def loss_and_gradient(logits, labels, **options):
    loss = ohem_cross_entropy(logits.requires_grad_(), labels, **options)
    return loss, torch.autograd.grad(loss, logits)[0]


@both_layouts
@pytest.mark.parametrize(
    "shape", [(2, 19, 8, 16), (2, 3, 35, 31), (1, 150, 3, 5), (7, 1300), (2, 2, 3, 4, 5), (3, 1, 5)], ids=str
)
def test_shapes(backend, layout, shape):
    tensors = problem(backend, *shape, layout=layout)
    (gradient,) = assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, tensors, ratio=0.3)
    if backend.name != "reference" and shape[1] > 1:
        assert gradient.stride()[1:] == tensors[0].stride()[1:]


@pytest.mark.parametrize("layout", ["cropped", "stepped", "transposed", "broadcast"])
@pytest.mark.parametrize("shape", [(2, 3, 3, 70), (2, 19, 2, 67), (2, 13, 1100), (90, 14), (2, 3, 2, 3, 65)], ids=str)
def test_views_with_rows_long_enough_to_read_in_place(instruction_set, shape, layout):
    rng = random.Random(f"{shape} {layout}")
    for ratio in (0.1, 1.0) * 4 if layout != "broadcast" else (1.0,) * 4:  # broadcast logits have tied losses
        values = torch.randn(shape, dtype=rng.choice([torch.float32, torch.float64]))
        tensors = copy_to_layout(values, layout, "cpu", rng), torch.randint(shape[1], (shape[0], *shape[2:]))
        assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, tensors, ratio=ratio)


@both_layouts
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_dtypes_with_weights(backend, layout, dtype):
    logits, labels = problem(backend, 2, 5, 7, 9, layout=layout, dtype=dtype, ignore_index=255)
    options = {"weight": torch.rand(10, device=backend.device)[::2], "ignore_index": 255}
    assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, (logits, labels.byte()), **options)


@pytest.mark.parametrize("options", [{"min_kept": 70}, {"loss_threshold": 0.7}, {"ignore_index": 1}], ids=str)
def test_options(backend, options):
    tensors = problem(backend, 2, 5, 7, 9, ignore_index=options.get("ignore_index", -100))
    assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, tensors, **options)


def test_a_ratio_of_one_is_the_plain_loss(backend):
    def plain(logits, labels, ratio):
        return F.cross_entropy(logits, labels.cpu())

    assert_matches(ohem_cross_entropy, plain, problem(backend, 2, 5, 7, 9), ratio=1)


@both_layouts
def test_large_offsets_and_minus_infinity(backend, layout):
    logits, labels = problem(backend, 2, 11, 7, 9, layout=layout)
    logits += 1e4
    logits[:, 0] = logits[:, 9] = -math.inf
    labels[(labels == 0) | (labels == 9)] = 1
    assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, (logits, labels))


def test_ties_go_to_the_lower_index(backend):
    logits = torch.zeros(2, 5, 7, 9, device=backend.device)
    _, gradient = loss_and_gradient(logits, torch.ones_like(logits[:, 0]).long(), ratio=0.6)
    assert gradient.any(1).flatten().tolist() == [True] * 76 + [False] * 50


@both_layouts
@pytest.mark.parametrize("bad", [[math.nan, 0], [-math.nan, 0], [math.inf, 0], [-math.inf, -math.inf]], ids=str)
def test_a_valid_pixel_without_a_softmax_gives_nan(backend, layout, bad):
    logits, labels = problem(backend, 2, 5, 7, 9, layout=layout)
    logits[1, :, 2, 3], labels[1, 2, 3] = bad[1], 4
    logits[1, 2, 2, 3] = bad[0]
    loss, gradient = loss_and_gradient(logits, labels, ratio=0.01)
    assert loss.isnan()
    assert gradient.isnan().nonzero().tolist() == [[1, c, 2, 3] for c in range(5)]


@both_layouts
def test_ignored_pixels_have_no_effect(backend, layout):
    logits, labels = problem(backend, 2, 5, 7, 9, layout=layout)
    ignored = (labels == -100)[:, None].expand_as(logits)
    expected = loss_and_gradient(logits.clone(), labels)
    found = loss_and_gradient(logits.masked_fill_(ignored, math.nan), labels)
    assert all(map(torch.equal, found, expected))
    assert not found[1][ignored].any()


@pytest.mark.parametrize("shape", [(2, 5, 7, 9), (0, 5, 7, 9), (2, 5, 0, 9)])
def test_nothing_valid_gives_zero_with_a_graph(backend, shape):
    logits, labels = problem(backend, *shape)
    loss, gradient = loss_and_gradient(logits, labels.fill_(-100))
    assert loss.item() == 0
    assert torch.equal(gradient, torch.zeros_like(logits))


@both_layouts
@pytest.mark.parametrize("label", [5, -1, 2**32 + 1, -(2**63)])
def test_a_label_outside_the_classes(backend, layout, label):
    logits, labels = problem(backend, 2, 5, 7, 9, layout=layout)
    labels[1, 6, 8] = label
    weight = torch.ones(5, device=backend.device)
    if backend.name == "triton":
        loss, gradient = loss_and_gradient(logits, labels, weight=weight)
        assert loss.isnan()
        assert gradient[1, :, 6, 8].isnan().all()
    else:
        with pytest.raises(ValueError, match=rf"classes in \[0, 5\).*got {label}"):
            ohem_cross_entropy(logits, labels, weight=weight)


@settings(max_examples=10)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 40), st.integers(1, 5), st.integers(1, 20)),
    layout=st.sampled_from(list(LAYOUTS)),
    dtype=st.sampled_from(list(TOLERANCES)),
)
def test_any_shape_strides_and_dtype(backend, shape, layout, dtype):
    logits, labels = problem(backend, *shape, layout=layout, dtype=dtype)
    assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, (logits, labels.mT.contiguous().mT), ratio=0.5)


@pytest.mark.parametrize("confidence", [0.0, 12.0], ids=["threshold-decides", "count-decides"])
def test_the_documented_settings_reproduce_the_peers(confidence):
    labels = torch.randint(4, (2, 16, 20))
    logits = torch.randn(2, 4, 16, 20).double() + confidence * F.one_hot(labels).movedim(-1, 1)
    labels[:, :4] = 255
    losses = F.cross_entropy(logits, labels, ignore_index=255, reduction="none")
    valid = losses[labels != 255].sort(descending=True).values

    def ours(**options):
        return ohem_cross_entropy(logits, labels, ignore_index=255, **options)

    probabilities = (-valid).exp()
    mmsegmentation = valid[probabilities < max(0.7, probabilities[50])].mean()
    torch.testing.assert_close(ours(ratio=1e-12, min_kept=50, loss_threshold=-math.log(0.7)), mmsegmentation)
    bisenet = valid[: max(len(valid) // 16, int((valid > -math.log(0.7)).sum()))].mean()
    torch.testing.assert_close(ours(ratio=1 / 16, loss_threshold=-math.log(0.7)), bisenet)
    detectron2 = losses.flatten().topk(int(0.2 * labels.numel())).values.mean()
    torch.testing.assert_close(ours(ratio=1e-12, min_kept=int(0.2 * labels.numel())), detectron2)


@both_layouts
@pytest.mark.parametrize("classes", [2, 4, 11, 12])
def test_ignored_nan_has_no_effect_where_most_pixels_are_kept(backend, layout, classes):
    logits, labels = problem(backend, 1, classes, 9, 13, layout=layout)
    assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, (logits, labels), ratio=0.8)
    _, expected = loss_and_gradient(logits.detach(), labels, ratio=0.8)
    spoiled = logits.detach().masked_fill((labels == -100)[:, None], math.nan)
    assert torch.equal(loss_and_gradient(LAYOUTS[layout](spoiled), labels, ratio=0.8)[1], expected)


@pytest.mark.parametrize(
    ("shape", "is_channels_last", "dtype", "is_weighted", "smoothing", "ratio"),
    [
        ((2, 5, 9, 12), False, torch.float32, True, 0.1, 0.2),
        ((3, 19, 7, 9), False, torch.float64, False, 1.0, 0.9),
        ((2, 19, 7, 9), True, torch.float32, True, 0.3, 0.5),
        ((2, 3, 7, 9), True, torch.float64, True, 0.1, 0.5),
        ((2, 150, 3, 5), True, torch.bfloat16, False, 0.1, 1.0),
    ],
)
def test_label_smoothing_matches_torch(backend, shape, is_channels_last, dtype, is_weighted, smoothing, ratio):
    # The offset would cancel in a plain sum of the logits.
    logits = (3 * torch.randn(shape) + (1e4 if dtype is torch.float32 else 0)).to(backend.device, dtype)
    logits = logits.contiguous(memory_format=torch.channels_last) if is_channels_last else logits
    labels = torch.randint(-1, shape[1], (shape[0], *shape[2:]), device=backend.device)
    weight = torch.rand(shape[1], device=backend.device) + 0.5 if is_weighted else None
    options = {"ratio": ratio, "weight": weight, "ignore_index": -1, "label_smoothing": smoothing, "per_image": True}
    oracle.assert_matches(ohem_cross_entropy, oracle.ohem_cross_entropy, (logits, labels), **options)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_selection_of_labels_with_a_channel_axis(backend, requires_grad):
    logits = torch.randn(2, 5, 9, 12, device=backend.device, requires_grad=requires_grad)
    labels = torch.randint(-1, 5, (2, 1, 9, 12), device=backend.device)
    loss, kept, scores = ohem_cross_entropy(logits, labels, ignore_index=-1, per_image=True, return_selection=True)
    labels = labels[:, 0].cpu()
    losses = torch.nn.functional.cross_entropy(logits.cpu().double(), labels, ignore_index=-1, reduction="none")
    expected_loss, expected_kept = oracle.mine_values(losses, 0.2, mask=labels != -1, per_image=True)
    oracle.assert_near(loss, expected_loss)
    oracle.assert_near(scores, losses)
    assert torch.equal(kept.cpu(), expected_kept)
    assert (loss.requires_grad, scores.requires_grad) == (requires_grad, False)
