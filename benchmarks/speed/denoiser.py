"""Inference speed of the networks, and where the time of a Noise2Noise step goes.

python -m benchmarks.speed.denoiser PHOTO_DIRECTORY
"""

import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import typer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastdenoise import Training, TrainingMetrics, denoise, load_model, train_noise2noise, use_backend
from fastdenoise.recipes.noise2noise import create_default_network

WARM_UP_STEPS = 256
REMAINDER_PART = "crops, noise, loss and loop"


def measure_throughput(model: torch.nn.Module, height: int, width: int) -> float:
    image, seconds = np.random.default_rng(0).normal(128, 10, (height, width, 3)).astype(np.uint8), []
    for _ in range(3):
        start = time.perf_counter()
        denoise(image, model, device="cpu")
        seconds.append(time.perf_counter() - start)
    return height * width / 1e6 / median(seconds)


def measure_step_time(directory: Path, step_count: int) -> dict[str, float]:
    """The seconds of each part of a step, after the first steps, in which Muon whitens more often."""
    totals, history, model = defaultdict[str, float](float), list[TrainingMetrics](), create_default_network()
    current_part, start = REMAINDER_PART, time.perf_counter()

    def begin_part(part: str) -> None:
        nonlocal current_part, start
        now = time.perf_counter()
        if WARM_UP_STEPS <= len(history) < WARM_UP_STEPS + step_count:
            totals[current_part] += now - start
        current_part, start = part, now

    def end_forward(module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> None:
        begin_part(REMAINDER_PART)
        if output.requires_grad:
            output.register_hook(lambda _: begin_part("network, backward"))

    model.register_forward_pre_hook(lambda *_: begin_part("network, forward"))
    model.register_forward_hook(end_forward)
    callbacks = [lambda _: begin_part(REMAINDER_PART), history.append]
    training = Training(steps=WARM_UP_STEPS + step_count, device="cpu", callbacks=callbacks, progress_bar=False)
    with register_optimizer_step_pre_hook(lambda *_: begin_part("optimizers")):
        train_noise2noise(directory, training, noise="gaussian", network=model)
    return {part: seconds / step_count for part, seconds in totals.items()}


def main(directory: Path, steps: int = 128) -> None:
    parts = measure_step_time(directory, steps)
    print(f"a step takes {1e3 * sum(parts.values()):.1f} ms")
    for part, seconds in parts.items():
        print(f"  {part}: {seconds / sum(parts.values()):.1%}")
    for name, model in ("default network", create_default_network()), ("built-in model", load_model()):
        for size in (512, 512), (3000, 4000):
            print(f"{name}, {size[0]}×{size[1]}: {measure_throughput(model, *size):.1f} megapixels a second")
        with use_backend("reference"):
            print(f"{name}, 512×512, plain torch: {measure_throughput(model, 512, 512):.1f} megapixels a second")


if __name__ == "__main__":
    typer.run(main)
