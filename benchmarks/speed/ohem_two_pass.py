"""Times a whole training step with mining in one pass, and in two passes over `hardest_crops`.

python -m benchmarks.speed.ohem_two_pass
"""

from functools import partial
from typing import Annotated

import torch
import typer
from torch import Tensor, nn

from fastdenoise.bench.case import Step, require_close
from fastdenoise.bench.measure import measure_saved_bytes
from fastdenoise.bench.timer import time_interleaved
from fastdenoise.ohem import hardest_crops, patch_ohem_loss

SHAPE = (2, 3, 192, 192)
LAYERS = 6  # of 3×3, so a margin of as many pixels gives the exact gradient
WIDTH = 32
SETTINGS = [(32, 0.1), (32, 0.25), (32, 0.5), (16, 0.25)]


def create_denoiser() -> nn.Module:
    widths = [SHAPE[1], *[WIDTH] * (LAYERS - 1)]
    layers: list[nn.Module] = []
    for width in widths[:-1]:
        layers += [nn.Conv2d(width, WIDTH, 3, padding=1), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(WIDTH, SHAPE[1], 3, padding=1))


def compute_one_pass_loss(model: nn.Module, noisy: Tensor, target: Tensor, patch: int, ratio: float) -> Tensor:
    return patch_ohem_loss(model(noisy), target, patch, ratio)


def compute_two_pass_loss(model: nn.Module, noisy: Tensor, target: Tensor, patch: int, ratio: float) -> Tensor:
    with torch.no_grad():
        prediction = model(noisy)
    crops = hardest_crops(noisy, prediction, target, patch, ratio, margin=LAYERS)
    return patch_ohem_loss(model(crops.source), crops.target, patch + 2 * LAYERS, 1, mask=crops.mask)


def main(device_name: Annotated[str, typer.Option("--device")] = "cpu") -> None:
    device = torch.device(device_name)
    torch.manual_seed(0)
    model = create_denoiser().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    target = torch.rand(SHAPE, device=device).contiguous(memory_format=torch.channels_last)
    noisy = target + 0.1 * torch.randn_like(target)

    def train(loss: Step) -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss())
        optimizer.step()

    print("| Patch | Ratio | One pass | Two passes | Speed-up | Saved for backward |\n" + "|---" * 6 + "|")
    for patch, ratio in SETTINGS:
        losses = [
            partial(form, model, noisy, target, patch, ratio) for form in (compute_one_pass_loss, compute_two_pass_loss)
        ]
        require_close("the two-pass loss", losses[1](), losses[0]().double(), 1e-3)
        steps: dict[str, Step] = {str(i): partial(train, loss) for i, loss in enumerate(losses)}
        one, two = (timing.median_ms for timing in time_interleaved(steps, device, seconds=3).values())
        memory = " → ".join(f"{measure_saved_bytes(loss) / 1e6:.0f}" for loss in losses)
        print(f"| {patch} | {ratio} | {one:.0f} ms | {two:.0f} ms | {one / two:.2f}× | {memory} MB |")


if __name__ == "__main__":
    typer.run(main)
