"""A whole training step of ResNet-50: converted to SwitchNorm and fused, against BatchNorm.

python -m benchmarks.speed.norm_resnet [--batch 8] [--no-compiled] [--device cuda --bfloat16]
"""

import copy
import itertools
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import nn
from torchvision.models import resnet50

from fastdenoise import convert_batchnorm, fuse_activations
from fastdenoise.bench.case import Step
from fastdenoise.bench.measure import measure_saved_bytes
from fastdenoise.bench.timer import time_interleaved


def create_training_step(
    model: nn.Module, batch_size: int, layout: torch.memory_format, compiled: bool, device: str, bfloat16: bool
) -> Step:
    model.to(device).to(memory_format=layout)
    images = torch.randn(batch_size, 3, 224, 224, device=device).to(memory_format=layout)
    labels = torch.randint(1000, (batch_size,), device=device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    forward = torch.compile(model, fullgraph=True, dynamic=False) if compiled else model

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            loss = F.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()

    return step


def main(
    batch: Annotated[list[int], typer.Option()] = [8, 16],  # noqa: B006
    eager: bool = True,
    compiled: bool = True,
    seconds: float = 10,
    device: str = "cpu",
    bfloat16: bool = False,
) -> None:
    modes = [False] * eager + [True] * compiled
    for compiling, size, layout in itertools.product(modes, batch, (torch.contiguous_format, torch.channels_last)):
        torch.compiler.reset()
        original = resnet50()
        models = {"BatchNorm": original, "SwitchNorm": fuse_activations(convert_batchnorm(copy.deepcopy(original)))}
        steps = {
            name: create_training_step(model, size, layout, compiling, device, bfloat16)
            for name, model in models.items()
        }
        for step in steps.values():
            step()
        before, after = time_interleaved(steps, torch.device(device), seconds).values()
        saved_before, saved_after = map(measure_saved_bytes, steps.values())
        print(
            f"{'compiled' if compiling else 'eager'}, batch {size}, {layout}: "
            f"{before.median_ms:.1f} → {after.median_ms:.1f} ms ({after.median_ms / before.median_ms:.2f}×, "
            f"spread {max(before.spread, after.spread):.0%}); "
            f"saved {saved_before / 1e6:.1f} → {saved_after / 1e6:.1f} MB ({saved_after / saved_before:.3f}×)"
        )


if __name__ == "__main__":
    typer.run(main)
