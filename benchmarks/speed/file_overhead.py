"""The time that `fastdenoise denoise` spends outside the network, and its peak memory. Needs Linux.

python -m benchmarks.speed.file_overhead [--file-count N] [--suffix png]

The inputs are 24-megapixel noisy photos. Imports and loading the model are not counted.
"""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import skimage.data
import torch
import typer
from PIL import Image

from benchmarks.speed.memory import get_peak_megabytes
from fastdenoise import load_model
from fastdenoise.recipes.files import denoise_files


def write_photos(directory: Path, file_count: int, suffix: str) -> None:
    pixels = np.asarray(Image.fromarray(skimage.data.astronaut()).resize((6000, 4000)), np.float32)
    pixels += 6 * np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(first := directory / f"0.{suffix}", quality=95)
    for index in range(1, file_count):
        (directory / f"{index}.{suffix}").write_bytes(first.read_bytes())


def main(file_count: int = 1, suffix: str = "jpg") -> None:
    model = load_model()
    timestamps: list[float] = []

    def record_time(module: torch.nn.Module, *_: object) -> None:
        timestamps.append(time.perf_counter())

    model.register_forward_pre_hook(record_time)
    model.register_forward_hook(record_time)
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as outputs:
        with ProcessPoolExecutor(1) as process:  # keeps the generator's memory out of the peak
            process.submit(write_photos, Path(inputs), file_count, suffix).result()
        start = time.perf_counter()
        outcomes = denoise_files(inputs, outputs, model, device="cpu")
        seconds = time.perf_counter() - start
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise RuntimeError(errors)
    network_seconds = sum(timestamps[1::2]) - sum(timestamps[::2])
    print(f"{seconds:.1f} s, {1 - network_seconds / seconds:.1%} outside the network")
    print(f"peak memory {get_peak_megabytes():.0f} MB")


if __name__ == "__main__":
    typer.run(main)
