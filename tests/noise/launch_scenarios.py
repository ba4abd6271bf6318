"""Calls whose Triton launches are compiled ahead of time. They run in a process of their own."""

import functools

import torch

from fastdenoise import noise


def _run(function, shape, levels, dtype=torch.float32, channels_last=False, backward=False, **options):
    """A level that is a tuple is the shape of a tensor."""
    x = torch.empty(shape, dtype=dtype)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    learned = backward and function != "sensor_noise"
    levels = [torch.empty(s, dtype=dtype).requires_grad_(learned) if isinstance(s, tuple) else s for s in levels]
    y = getattr(noise, function)(x.requires_grad_(backward), *levels, **options)
    if backward:
        torch.autograd.grad(y, [t for t in (x, *levels) if getattr(t, "requires_grad", False)], y)


def _scenario(*arguments, **options):
    return functools.partial(_run, *arguments, **options)


BATCH, PER_IMAGE = (4, 4, 64, 64), (4, 1, 1, 1)
ALIGNED = {
    "gaussian map": _scenario("gaussian_noise", BATCH, [BATCH], backward=True),
    "poisson per image": _scenario("poisson_gaussian_noise", BATCH, [PER_IMAGE, PER_IMAGE], draws=2),
    "impulse": _scenario("impulse_noise", BATCH, [0.5]),
    "odd interleaved channels": _scenario("gaussian_noise", (2, 3, 61, 67), [0.1], torch.bfloat16, True, True),
    "odd planes": _scenario("bernoulli_noise", (2, 3, 61, 67), [(2, 1, 1, 1)], torch.float16),
}
OTHERS = {
    "one value": _scenario("bernoulli_noise", (1,), [0.5], torch.float16),
    "odd channels-last": _scenario(
        "poisson_gaussian_noise", (2, 3, 7, 5), [(3, 1, 1), 0.1], torch.bfloat16, True, True, exact=False, draws=2
    ),
    "sensor": _scenario("sensor_noise", BATCH, [PER_IMAGE, 0.1, 0.1, 0.1, 0.1], planes_per_row=2, clip=(0, 1)),
    "8-bit interleaved": _scenario("gaussian_noise", (2, 3, 61, 67), [0.1], torch.uint8, True),
    "double": _scenario("poisson_gaussian_noise", (3, 5), [0.1, 0.1], torch.float64, clip=(0, 1)),
    "over two billion": _scenario("gaussian_noise", (2, 2**30 + 8), [0.1], torch.float16),
}
