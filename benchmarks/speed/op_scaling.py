"""Each op's time and peak memory, forward and backward, at 10 million elements and at ten times as many.

python -m benchmarks.speed.op_scaling

Linux only. Both sizes are beyond the caches, and the larger one has both more images and larger ones.
The regions are 200,000, and ten times as many.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from benchmarks.speed.memory import get_peak_megabytes, reset_peak_memory
from fastdenoise.bench import noise, norm, patches, pixels, selection
from fastdenoise.bench.calling import Call
from fastdenoise.bench.case import Case
from fastdenoise.bench.timer import time_interleaved

CPU = torch.device("cpu")
SHAPES = (10, 4, 500, 500), (20, 4, 1000, 1250)
CASES: list[Callable[[Call], Case]] = [
    norm.create_case,
    partial(norm.create_case, activation="relu", residual=True, num_groups=2),
    partial(patches.create_case, "patch_loss", patch_size=16),
    partial(patches.create_case, "patch_ohem_loss", patch_size=16),
    partial(patches.create_case, "patch_ohem_loss", patch_size=16, stride=4, nms_iou=0.3),
    partial(patches.create_case, "hardest_crops", patch_size=32, margin=8),
    pixels.create_case,
    selection.create_loss_case,
    lambda call: selection.create_region_case(replace(call, shape=(math.prod(call.shape) // 10**5, 2000))),
    lambda call: patches.create_case(
        "patch_ohem_loss", replace(call, shape=(2, 1, call.shape[0] * 2, *call.shape[2:])), patch_size=8
    ),
    *(partial(noise.create_case, op) for op in noise.MODULES),
    lambda call: noise.create_integer_case(replace(call, dtype=torch.uint8, training=False)),
]


def measure_cost(case: Case) -> tuple[float, float]:
    """Milliseconds, and megabytes beyond the inputs."""
    step = case.build().ours
    step()
    milliseconds = time_interleaved({"ours": step}, CPU, seconds=1.5)["ours"].median_ms
    initial_megabytes = reset_peak_memory()
    step()
    return milliseconds, get_peak_megabytes() - initial_megabytes


def main() -> None:
    print("| Op | ms | ms at 10× | ratio | MB | MB at 10× | ratio |\n|---|--:|--:|--:|--:|--:|--:|")
    for create_case in CASES:
        cases = [create_case(Call(shape, CPU)) for shape in SHAPES]
        columns = [f"{a:.0f} | {b:.0f} | {b / a:.1f}" for a, b in zip(*map(measure_cost, cases), strict=True)]
        print(f"| `{cases[0].op}`, {cases[0].name} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
