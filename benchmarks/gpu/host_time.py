"""The host time of a forward and backward step on the Triton path, over that of an empty autograd.Function.

The kernels are skipped, so this runs on the simulator. Steps are chained, which spreads the cost of starting backward.

    tests/ptx_simulator/run python -m benchmarks.gpu.host_time
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fastdenoise.functional as FD
from fastdenoise import OHEMCrossEntropyLoss, PatchOHEMLoss, SwitchNorm2d, use_backend
from fastdenoise.bench.case import Step
from fastdenoise.bench.timer import time_interleaved

CHAIN_LENGTH = 20
# Small, since malloc maps and unmaps large blocks, where a GPU's allocator caches them. The losses get enough pixels
# for the selection that takes three launches.
SHAPE, LOSS_SHAPE = (2, 16, 8, 8), (2, 2, 72, 72)


class EmptyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def create_chain_step(layers: list[Any]) -> Step:
    x, grad = torch.rand(SHAPE, requires_grad=True), torch.rand(SHAPE)
    leaves = [x, *(p for layer in layers if isinstance(layer, torch.nn.Module) for p in layer.parameters())]

    def run_step() -> None:
        y = x
        for layer in layers:
            y = layer(y)
        torch.autograd.grad(y, leaves, grad)

    return run_step


def create_loss_step(compute_loss: Callable[[Tensor], Tensor]) -> Step:
    """Losses do not chain, so each gets a leaf of its own."""
    leaves, grads = (
        [torch.rand(LOSS_SHAPE, requires_grad=True) for _ in range(CHAIN_LENGTH)],
        [torch.ones(())] * CHAIN_LENGTH,
    )
    return lambda: torch.autograd.grad(list(map(compute_loss, leaves)), leaves, grads)


def main() -> None:
    os.environ["GPU_SIMULATOR_SKIP_KERNELS"] = "1"
    torch.set_num_threads(1)
    target, labels = torch.rand(LOSS_SHAPE), torch.zeros(LOSS_SHAPE[0], *LOSS_SHAPE[2:], dtype=torch.int64)
    patches, pixels = PatchOHEMLoss(), OHEMCrossEntropyLoss()
    steps = {
        "empty Function": create_chain_step([EmptyFunction.apply] * CHAIN_LENGTH),
        "SwitchNorm2d": create_chain_step([SwitchNorm2d(SHAPE[1]) for _ in range(CHAIN_LENGTH)]),
        "PatchOHEMLoss": create_loss_step(lambda x: patches(x, target)),
        "OHEMCrossEntropyLoss": create_loss_step(lambda x: pixels(x, labels)),
        "gaussian_noise": create_chain_step([lambda x: FD.gaussian_noise(x, 0.1)] * CHAIN_LENGTH),
    }
    with use_backend("triton"):
        for step in steps.values():
            step()
        timings = time_interleaved(steps, torch.device("cpu"), seconds=5)
    for name, timing in timings.items():
        ratio = timing.median_ms / timings["empty Function"].median_ms
        print(f"{name}: {timing.median_ms * 1e3 / CHAIN_LENGTH:.1f} µs, {ratio:.1f}×, spread {timing.spread:.0%}")


if __name__ == "__main__":
    main()
