"""Benchmark cases of the noise samplers. Images are uniform, so the rate differs from pixel to pixel.

Beside the functions' own options, a case may have `peak`, the photon count of white, and `levels`: "numbers",
tensors "per image" or "per pixel", or "ranges" from which each call draws.
"""

import functools
import importlib.util
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdenoise import noise
from fastdenoise.backends import GPU_BACKENDS, get_unavailability_reason, use_backend
from fastdenoise.bench import plain_noise
from fastdenoise.bench.calling import Call
from fastdenoise.bench.case import Case, Step, Workload, WrongResultError, require_close

MODULES = {
    "gaussian_noise": noise.GaussianNoise,
    "poisson_gaussian_noise": noise.PoissonGaussianNoise,
    "sensor_noise": noise.SensorNoise,
    "bernoulli_noise": noise.BernoulliNoise,
    "impulse_noise": noise.ImpulseNoise,
}
PER_PIXEL = "bernoulli_noise", "impulse_noise"
DIFFERENTIABLE = "gaussian_noise", "poisson_gaussian_noise"
CHECKED_PIXELS = 400_000


def _get_typical_levels(op: str, peak: float) -> list[float]:
    levels = {
        "gaussian_noise": [0.2],
        "poisson_gaussian_noise": [1 / peak, 1e-4],
        "sensor_noise": [1 / peak, 2e-3, 0.1, 5e-4, 1 / 4095],
    }
    return levels.get(op, [0.5])


def _create_levels(op: str, call: Call, form: str, peak: float) -> list[Any]:
    ranges = [(level / 2, level * 1.5) for level in _get_typical_levels(op, peak)]
    if form in ("numbers", "ranges"):
        return ranges if form == "ranges" else _get_typical_levels(op, peak)
    if form == "per image":
        shape = (call.shape[0], *[1] * (len(call.shape) - 1))
        return [torch.empty(shape, dtype=call.dtype, device=call.device).uniform_(*r) for r in ranges]
    return [call.create_random(*r)[:, :1].clone() if op in PER_PIXEL else call.create_random(*r) for r in ranges]


def _add_plain_noise(op: str, options: dict[str, Any], x: Tensor, *levels: Any) -> Any:
    draws, clip = options.get("draws", 1), options.get("clip")
    own = {
        name: options[name] for name in ("exact", "planes_per_row", "return_mask", "spatial_dims") if name in options
    }
    if isinstance(levels[0], tuple):
        levels = tuple(x.new_empty(len(x), *[1] * (x.dim() - 1)).uniform_(*bounds) for bounds in levels)
    noisy = getattr(plain_noise, op)(x.expand(draws, *x.shape) if draws > 1 else x, *levels, **own)
    return noisy.clamp(*clip) if clip else noisy


def _get_images(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _require_same_moments(ours: Tensor, expected: Tensor, x: Tensor) -> None:
    """Within six standard errors, on a sample of the pixels."""
    channel_axis = 1 - x.dim()
    step = max(1, ours.numel() // x.shape[1] // CHECKED_PIXELS) | 1
    noises = [
        (y.detach() - x.detach().float()).movedim(channel_axis, -1).flatten(0, -2)[::step].double()
        for y in (ours, expected)
    ]
    for power in 1, 2, 3:
        excess = (noises[0] ** power - noises[1] ** power).mean(1)
        mean, error = float(excess.mean()), float(excess.std()) / math.sqrt(len(excess))
        if not abs(mean) <= 6 * error:
            raise WrongResultError(f"the noise's moment {power} is off by {mean:.3g} ± {error:.1g}")


def _compute_surrogate(op: str, noisy: Tensor, x: Tensor, *levels: Any) -> Tensor:
    """A formula whose slopes are those of the op, given the noise that it drew."""
    if op not in DIFFERENTIABLE:
        return x * (noisy == x) if op in PER_PIXEL else x.expand(noisy.shape)
    spread = plain_noise.compute_deviation(x, *levels) if len(levels) > 1 else levels[0]
    return x + spread * ((noisy - x) / spread).detach()


def _check(op: str, options: dict[str, Any], x: Tensor, levels: list[Any]) -> None:
    levels = [sum(level) / 2 if isinstance(level, tuple) else level for level in levels]
    noisy = _get_images(getattr(noise, op)(x, *levels, **options))
    wide = [t.detach().double().requires_grad_(t.requires_grad) if isinstance(t, Tensor) else t for t in (x, *levels)]
    _require_same_moments(noisy, _get_images(_add_plain_noise(op, options, *wide)).to(x.dtype), x)
    if noisy.requires_grad:
        grad = torch.rand_like(noisy)
        if "clip" in options:  # rounding hides which side of a bound a value was on
            grad *= (noisy > options["clip"][0]) & (noisy < options["clip"][1])
        expected = _compute_surrogate(op, noisy.detach().double(), *wide)
        for given, exact in zip((x, *levels), wide, strict=True):
            # The oracle recovers the noise from rounded values, which is too coarse for a level in half precision.
            if isinstance(given, Tensor) and given.requires_grad and (given is x or x.element_size() > 2):
                found = torch.autograd.grad(noisy, given, grad, retain_graph=True)[0]
                truth = torch.autograd.grad(expected, exact, grad.double(), retain_graph=True)[0]
                require_close("a gradient", found, truth, max(1e-4, 4 * torch.finfo(x.dtype).eps))


def _create_numpy_step(op: str, x: Tensor, levels: list[Any]) -> Step:
    image, numbers = x.numpy(), np.random.default_rng(0)
    first, *rest = (level.numpy() if isinstance(level, Tensor) else level for level in levels)
    if op == "gaussian_noise":
        return lambda: image + first * numbers.standard_normal(x.shape, np.float32)
    return lambda: (
        numbers.poisson(image / first).astype(np.float32) * first
        + numbers.standard_normal(x.shape, np.float32) * rest[0] ** 0.5
    )


def _run_on_backend(name: str, step: Step) -> object:
    with use_backend(name):
        return step()


def _create_workload(op: str, call: Call, options: dict[str, Any]) -> Workload:
    options = dict(options)
    form = options.pop("levels", "numbers")
    levels = _create_levels(op, call, form, options.pop("peak", 40))
    # A replaced pixel is told from a kept one by its value.
    x = call.create_random(2, 3) if op in PER_PIXEL else call.create_random()
    tensors = [x, *(level for level in levels if isinstance(level, Tensor))]
    leaves = [t.requires_grad_() for t in (tensors if op in DIFFERENTIABLE else [x]) if call.training]
    if "generator" in options:
        options["generator"] = torch.Generator(call.device)

    sample = getattr(noise, op)

    def function(x: Tensor) -> Any:
        return sample(x, *levels, **options)

    has_module = form in ("numbers", "ranges") and call.interface != "function"
    module = MODULES[op](*levels, **options) if has_module else function
    draws = options.get("draws", 1)
    grad = torch.rand_like(_get_images(module(x))) if call.training else x
    ours = call.create_step(call.select_interface(function, module), [x], leaves, grad)
    baselines = call.create_baselines(functools.partial(_add_plain_noise, op, options), [x, *levels], leaves, grad)
    is_simple = op in DIFFERENTIABLE and not options and form != "ranges" and not call.training
    if is_simple and x.is_cpu and x.dtype == torch.float32:
        baselines["numpy"] = _create_numpy_step(op, x, levels)
    names = [
        name for name in GPU_BACKENDS["noise"] if x.is_cuda and not get_unavailability_reason(name, "noise", "cuda")
    ]

    def check() -> None:
        _check(op, options, x, levels)
        for name in names:
            _run_on_backend(name, lambda: _check(op, options, x, levels))

    peers: dict[str, Step] = {name: functools.partial(_run_on_backend, name, ours) for name in names}
    traffic = sum(t.nbytes for t in tensors + leaves) + draws * x.nbytes * (1 + call.training)
    return Workload(ours, baselines, check, traffic, peers)


def _create_integer_workload(call: Call, sigma: float) -> Workload:
    white, module = torch.iinfo(call.dtype).max, noise.GaussianNoise(sigma)
    x = call.create_empty().copy_(torch.randint(white + 1, call.shape, dtype=torch.int32, device=call.device))
    ours = call.create_step(
        call.select_interface(functools.partial(noise.gaussian_noise, sigma=sigma), module), [x], [], x
    )
    baselines = call.create_baselines(plain_noise.integer_gaussian_noise, [x, sigma], [], x)
    if call.dtype is torch.uint8 and importlib.util.find_spec("torchvision"):
        from torchvision.transforms import v2

        baselines["torchvision"] = functools.partial(v2.GaussianNoise(sigma=sigma), x)

    def check() -> None:
        _require_same_moments(module(x).float(), plain_noise.integer_gaussian_noise(x, sigma).float(), x)

    return Workload(ours, baselines, check, 2 * x.nbytes)


def create_integer_case(call: Call, sigma: float = 0.1) -> Case:
    """Gaussian noise on uint8 or uint16 images, forward only."""
    return Case(
        "gaussian_noise", call.format_name({"sigma": sigma}), functools.partial(_create_integer_workload, call, sigma)
    )


def create_case(op: str, call: Call, quick: bool = False, **options: Any) -> Case:
    return Case(op, call.format_name(options), functools.partial(_create_workload, op, call, options), quick)


gaussian = functools.partial(create_case, "gaussian_noise", levels="per pixel")
poisson = functools.partial(create_case, "poisson_gaussian_noise", peak=40)


def _create_call(device: torch.device, *shape: int, training: bool = False, **form: Any) -> Call:
    return Call(shape, device, interface="function", training=training, **form)


def list_gpu_cases(device: torch.device) -> list[Case]:
    images = functools.partial(_create_call, device)
    return [
        gaussian(images(16, 3, 256, 256), quick=True),
        gaussian(images(32, 3, 1024, 1024)),
        gaussian(images(8, 3, 509, 509, dtype=torch.bfloat16, layout="channels-last")),
        gaussian(images(16, 3, 1021, 1021, layout="channels-last", training=True)),
        poisson(images(8, 3, 512, 512)),
        poisson(images(32, 3, 1024, 1024), peak=4),
        poisson(images(32, 3, 1024, 1024, dtype=torch.bfloat16), exact=False),
    ]


def list_cases(device: torch.device) -> list[Case]:
    if device.type != "cpu":
        return list_gpu_cases(device)
    images = functools.partial(_create_call, device)
    batch = images(16, 3, 256, 256)
    return [
        gaussian(batch, quick=True),
        *(poisson(batch, peak=peak) for peak in (4, 40, 3000)),
        gaussian(images(5, 3, 321, 481, layout="channels-last", training=True)),
        poisson(images(8, 4, 128, 128, dtype=torch.bfloat16, layout="channels-last"), exact=False),
        poisson(images(1, 3, 64, 64)),
        create_case("impulse_noise", images(5, 3, 321, 481)),
        create_case("impulse_noise", images(2, 2, 48, 96, 96), spatial_dims=3),
        create_integer_case(Call((16, 3, 256, 256), device, torch.uint8, training=False)),
        create_integer_case(Call((1, 3, 375, 500), device, torch.uint8, "channels-last", training=False)),
        create_integer_case(Call((4, 4, 500, 750), device, torch.uint16, training=False)),
    ]
