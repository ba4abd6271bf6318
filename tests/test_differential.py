"""The GPU backends against independent results, on seeded random calls that cover every pair of operand layouts.

FASTDENOISE_DIFFERENTIAL_SEED selects other calls, and FASTDENOISE_DIFFERENTIAL_ROUNDS multiplies their number.
"""

import copy
import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

import fastdenoise.functional as FD
from fastdenoise import use_backend
from tests.noise.backends import CUDA_ON_SIMULATOR, activate_noise_backend, on_cpu_kernels
from tests.noise.samplers import DIFFERENTIABLE, SAMPLERS
from tests.norm import oracle as norm_oracle
from tests.ohem import oracle as ohem_oracle
from tests.support.backends import CUDA_GPU, TRITON_GPU, TRITON_ON_CPU, activated
from tests.support.layouts import BROADCAST_LAYOUTS, LAYOUTS, copy_to_layout, cover_all_pairs, shrink_axes

SEED = int(os.environ.get("FASTDENOISE_DIFFERENTIAL_SEED", "0"))
ROUND_COUNT = int(os.environ.get("FASTDENOISE_DIFFERENTIAL_ROUNDS", "1"))
DTYPES = torch.float32, torch.float32, torch.bfloat16, torch.bfloat16, torch.float16, torch.float64
NOISE_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def parametrize_pairs(**factors):
    return pytest.mark.parametrize(tuple(factors), cover_all_pairs(*factors.values()))


@pytest.fixture(params=range(SEED, SEED + ROUND_COUNT), ids="seed{}".format)
def rng(request):
    """Seeds torch too. A call depends on its test and layouts, and not on the backend or on other tests."""
    names = [value for value in request.node.callspec.params.values() if isinstance(value, str)]
    generator = random.Random(repr((request.param, request.node.originalname, names)))
    torch.manual_seed(generator.getrandbits(32))
    return generator


@pytest.fixture(params=[TRITON_ON_CPU, TRITON_GPU])
def device(request, poisoned_allocations):
    with activated(request.param):
        yield request.param.device


@pytest.fixture(params=[TRITON_ON_CPU, TRITON_GPU, CUDA_ON_SIMULATOR, CUDA_GPU])
def noise_device(request, poisoned_allocations):
    with activate_noise_backend(request.param):
        yield request.param.device


def draw_shape(rng, channel_counts=(1, 3, 3, 4, 16, 19)):
    """(N, C, H, W), with sides that are multiples of 16, odd, or a mix that includes 1."""
    sides = rng.choice([(16, 32, 64), (16, 32, 64), (7, 13, 21, 37), (1, 1, 2, 16, 24, 35)])
    return rng.choice([1, 2, 3]), rng.choice(channel_counts), rng.choice(sides), rng.choice(sides)


def draw_norm_input(layer, shape, dtype, residual):
    """Redraws while a pre-activation is so near a kink that rounding would decide its gradient."""
    while True:
        x, linear_layer = norm_oracle.random_input(shape, "cpu", dtype), copy.deepcopy(layer).to("cpu", torch.float64)
        linear_layer.activation = None
        z = norm_oracle.expected_output(linear_layer, x.double(), residual)
        if all((z - kink).abs().min() > 2e-6 for kink in norm_oracle.KINKS.get(layer.activation, ())):
            return x


@parametrize_pairs(input_layout=LAYOUTS, grad_layout=BROADCAST_LAYOUTS, residual_layout=(*LAYOUTS, None))
def test_switch_norm(device, rng, input_layout, grad_layout, residual_layout):
    batch_size, channel_count, height, width = draw_shape(rng, (2, 3, 5, 16, 32))
    sides = rng.choice([(height, width)] * 5 + [(height * width,), (2, height, min(width, 7)), ()])
    shape, dtype = (batch_size + (8 if math.prod(sides) < 4 else 0), channel_count, *sides), rng.choice(DTYPES)
    options = {"activation": rng.choice(list(norm_oracle.ACTIVATIONS)), "unbiased": rng.random() < 0.7}
    options["num_groups"] = rng.choice([1, 1, max(channel_count // 4, 1)])
    if len(shape) >= 4:
        options["using_bn"] = rng.random() < 0.8
    layer = norm_oracle.random_layer(
        shape, device, rng.choice([dtype, torch.promote_types(dtype, torch.float32)]), **options
    )
    layer.train(rng.random() < 0.8)
    residual = residual_layout and torch.randn(shape).to(dtype)
    x = copy_to_layout(draw_norm_input(layer, shape, dtype, residual), input_layout, device, rng)
    # With mean 0, a broadcast gradient's few distinct values can cancel, and the bias gradient is then rounding noise.
    grad = copy_to_layout((torch.randn(shape) + 1).to(dtype), grad_layout, device, rng)
    residual = residual_layout and copy_to_layout(residual, residual_layout, device, rng)
    norm_oracle.check_layer(layer, x, grad, residual=residual)


def draw_patch_call(rng, device, input_layout, target_layout, mask_layout):
    shape, dtype, loss = draw_shape(rng), rng.choice(DTYPES), rng.choice(list(ohem_oracle.LOSS_PARAMETERS))
    x = copy_to_layout(torch.rand(shape).to(dtype), input_layout, device, rng)
    target = copy_to_layout(torch.rand(shape).to(rng.choice([dtype, dtype, torch.float32])), target_layout, device, rng)
    patch_size, stride = rng.choice(
        [(16, None), (16, None), (8, None), (32, None), ((5, 7), None), (8, 4), (6, (3, 5))]
    )
    options = {
        "patch_size": patch_size,
        "stride": stride,
        "loss": loss,
        "loss_parameter": ohem_oracle.LOSS_PARAMETERS[loss],
    }
    if mask_layout != "unmasked":
        mask = torch.rand(shape) < 0.8
        if mask_layout == "broadcast":
            mask, mask_layout = rng.choice([mask[:, :1], shrink_axes(mask, rng)]), rng.choice(LAYOUTS)
        options["mask"] = copy_to_layout(mask, mask_layout, device, rng)
    return x.requires_grad_(), target.requires_grad_(), options


def copy_to_float64(*tensors):
    return [tensor.detach().cpu().double().contiguous().requires_grad_() for tensor in tensors]


def assert_loss_matches(loss, inputs, expected_loss, expected_inputs, grad):
    ohem_oracle.assert_near(loss, expected_loss)
    expected_gradients = torch.autograd.grad(expected_loss, expected_inputs, grad.cpu().double())
    for gradient, expected in zip(torch.autograd.grad(loss, inputs, grad), expected_gradients, strict=True):
        ohem_oracle.assert_near(gradient, expected)


PATCH_LAYOUTS = {
    "input_layout": LAYOUTS,
    "target_layout": BROADCAST_LAYOUTS,
    "mask_layout": (*BROADCAST_LAYOUTS, "unmasked"),
}


@parametrize_pairs(**PATCH_LAYOUTS, grad_layout=BROADCAST_LAYOUTS)
def test_patch_loss(device, rng, input_layout, target_layout, mask_layout, grad_layout):
    *inputs, options = draw_patch_call(rng, device, input_layout, target_layout, mask_layout)
    losses, exact_inputs = FD.patch_loss(*inputs, **options), copy_to_float64(*inputs)
    grad = copy_to_layout(torch.rand(losses.shape, dtype=losses.dtype) + 0.5, grad_layout, device, rng)
    assert_loss_matches(losses, inputs, ohem_oracle.patch_loss(*exact_inputs, **options), exact_inputs, grad)


@parametrize_pairs(**PATCH_LAYOUTS)
def test_patch_ohem_loss(device, rng, input_layout, target_layout, mask_layout):
    *inputs, options = draw_patch_call(rng, device, input_layout, target_layout, mask_layout)
    exact_inputs = copy_to_float64(*inputs)
    if rng.random() < 0.3:
        grid_shape = ohem_oracle.patch_loss(*exact_inputs, **options).shape
        options["score_offset"] = copy_to_layout(torch.rand(grid_shape), rng.choice(BROADCAST_LAYOUTS), device, rng)
    options |= {"ratio": rng.choice([0.1, 0.25, 1.0]), "min_kept": rng.choice([1, 5]), "per_image": rng.random() < 0.3}
    options |= {
        "loss_threshold": rng.choice([None, None, 0.3391]),
        "nms_iou": rng.choice([None, 0.3]) if options["stride"] else None,
    }
    selection = FD.patch_ohem_loss(*inputs, return_selection=True, **options)
    expected_loss, expected_kept = ohem_oracle.mine(*exact_inputs, **options)
    assert torch.equal(selection.kept.cpu(), expected_kept)
    assert_loss_matches(selection.loss, inputs, expected_loss, exact_inputs, torch.full_like(selection.loss, 1.5))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_hardest_crops(device, rng, layout):
    """Its kernels are those of patch_ohem_loss, so the other layouts are drawn and not enumerated."""
    prediction, target, options = draw_patch_call(
        rng, device, layout, rng.choice(LAYOUTS), rng.choice(BROADCAST_LAYOUTS)
    )
    tensors = copy_to_layout(torch.rand(prediction.shape), rng.choice(LAYOUTS), device, rng), prediction, target
    with torch.no_grad():
        crops = FD.hardest_crops(*tensors, margin=2, **options)
        with use_backend("reference"):
            expected = FD.hardest_crops(*tensors, margin=2, **options)
    torch.testing.assert_close(crops, expected, rtol=0, atol=0)


def find_unambiguous_count(losses, ratio):
    """The least count of at least `ratio` of the losses whose selection does not depend on rounding."""
    ordered, count = losses.sort(descending=True).values, max(math.ceil(ratio * len(losses)), 1)
    while count < len(ordered) and ordered[count - 1] - ordered[count] < 1e-5:
        count += 1
    return count


@parametrize_pairs(logit_layout=LAYOUTS, label_layout=BROADCAST_LAYOUTS)
def test_ohem_cross_entropy(device, rng, logit_layout, label_layout):
    batch_size, class_count, height, width = draw_shape(rng, (2, 3, 16, 19, 19, 150))
    sides = rng.choice([(height, width)] * 4 + [(height * width,), (2, height, min(width, 7)), ()])
    logits = (2 * torch.randn(batch_size, class_count, *sides)).to(rng.choice(DTYPES))
    labels, ignore_index = torch.randint(class_count, (batch_size, *sides)), rng.choice([-100, 200])
    labels[torch.rand(labels.shape) < 0.1] = ignore_index
    logits = copy_to_layout(logits, logit_layout, device, rng).requires_grad_()
    labels = copy_to_layout(labels, label_layout, device, rng)
    weight = rng.choice([None, copy_to_layout(torch.rand(class_count) + 0.5, rng.choice(LAYOUTS), device, rng)])
    (exact_logits,), exact_weight = copy_to_float64(logits), None if weight is None else weight.cpu().double()
    losses = F.cross_entropy(exact_logits, labels.cpu(), exact_weight, ignore_index=ignore_index, reduction="none")
    options = {"ratio": rng.choice([0.0625, 0.25, 1.0]), "weight": weight, "ignore_index": ignore_index}
    options["min_kept"] = find_unambiguous_count(losses.detach()[labels.cpu() != ignore_index], options["ratio"])
    loss = FD.ohem_cross_entropy(logits, labels, **options)
    expected = ohem_oracle.ohem_cross_entropy(exact_logits, labels, **options)
    assert_loss_matches(loss, [logits], expected, [exact_logits], torch.full_like(loss, 1.5))


def compute_noise_and_gradients(model, x, level, grad, options):
    inputs = [x.requires_grad_(), *([level.requires_grad_()] if model in DIFFERENTIABLE else [])]
    noisy = SAMPLERS[model](x, level, **options)
    return [noisy.detach(), *torch.autograd.grad(noisy, inputs, grad)]


def find_mismatches(actual, expected):
    assert actual.shape == expected.shape
    assert actual.isfinite().all()
    return (actual.cpu().double() - expected).abs() > NOISE_TOLERANCES[actual.dtype] * (1 + expected.abs())


def parametrize_noise_layouts(*models):
    layouts = dict.fromkeys(("input_layout", "level_layout", "grad_layout"), BROADCAST_LAYOUTS)
    return parametrize_pairs(model=models, **layouts)


@parametrize_noise_layouts("gaussian", "bernoulli", "impulse")
def test_noise(noise_device, rng, model, input_layout, level_layout, grad_layout):
    check_noise(noise_device, rng, model, input_layout, level_layout, grad_layout)


@parametrize_noise_layouts("heteroscedastic", "poisson", "sensor")
def test_signal_dependent_noise(noise_device, rng, model, input_layout, level_layout, grad_layout):
    check_noise(noise_device, rng, model, input_layout, level_layout, grad_layout)


def check_noise(noise_device, rng, model, input_layout, level_layout, grad_layout):
    """The expected values are the C++ backend's for the same seed, on contiguous tensors of at least float32."""
    shape, dtype = draw_shape(rng, (1, 3, 3, 4)), rng.choice(DTYPES)
    options = {"seed": rng.getrandbits(64), "draws": rng.choice([1, 1, 2])}
    is_per_pixel = model in ("bernoulli", "impulse")
    if not is_per_pixel and rng.random() < 0.3:
        options["clip"] = 0.0, 1.0
    level_shape = (shape[0], 1, *shape[2:]) if is_per_pixel else shape
    level = (0.01 + 0.9 * torch.rand(level_shape) ** 4).to(
        rng.choice([dtype, torch.promote_types(dtype, torch.float32)])
    )
    if level_layout == "broadcast":
        level, level_layout = shrink_axes(level, rng), rng.choice(LAYOUTS)
    x = copy_to_layout((0.05 + 0.9 * torch.rand(shape)).to(dtype), input_layout, noise_device, rng)
    level = copy_to_layout(level, level_layout, noise_device, rng)
    grad = torch.rand((2, *shape) if options["draws"] == 2 else shape).to(dtype)
    grad = copy_to_layout(grad, grad_layout, noise_device, rng)
    results = compute_noise_and_gradients(model, x, level, grad, options)
    with on_cpu_kernels():
        exact_dtype = torch.promote_types(dtype, torch.float32)
        dense = [tensor.detach().to("cpu", exact_dtype).contiguous() for tensor in (x, level, grad)]
        expected = compute_noise_and_gradients(model, *dense, options)

    assert [result.dtype for result in results] == [dtype, dtype, level.dtype][: len(results)]
    # Rounding may turn a Poisson acceptance, which changes that element's count and the gradients that it enters.
    changed = find_mismatches(results[0], expected[0])
    assert changed.sum() <= (1e-3 * changed.numel() if model in ("poisson", "sensor") else 0)
    for gradient, expected_gradient in zip(results[1:], expected[1:], strict=True):
        assert not find_mismatches(gradient, expected_gradient)[changed.sum_to_size(gradient.shape) == 0].any()
