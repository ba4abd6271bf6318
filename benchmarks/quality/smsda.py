"""PSNR against training time for marginalized and sampled auto-encoders, and how near the two losses are.

python -m benchmarks.quality.smsda BSD SET12 10 30 120
"""

from pathlib import Path

import torch
import typer

from benchmarks.quality.scoring import load_images, score_with_corruption
from fastdenoise import Training, train_smsda
from fastdenoise.data.crops import CropSampler
from fastdenoise.data.datasets import open_image_set
from fastdenoise.models.autoencoder import StackedAutoEncoder
from fastdenoise.recipes.smsda import SMSDA

LEVEL = 25


@torch.no_grad()
def format_loss_ratios(model: StackedAutoEncoder, crops: CropSampler) -> str:
    recipe = SMSDA(model, crops, LEVEL, sampled=False, greedy_share=1)
    patches = torch.cat([recipe.sample_patches() for _ in range(40)])
    errors = ([recipe.compute_layer_error(depth, patches, sampled)[0] for sampled in (False, True)] for depth in (0, 1))
    return "marginalized / sampled loss by layer: " + ", ".join(f"{one / other:.2f}" for one, other in errors)


def main(train: Path, test: Path, seconds: list[float], greedy_share: float = 0.3) -> None:
    truths, crops = load_images(test), CropSampler(open_image_set(train), 32)
    torch.manual_seed(0)
    print(f"untrained; {format_loss_ratios(StackedAutoEncoder(), crops)}")
    for length in seconds:
        for name, sampled in ("marginalized", False), ("sampled", True):
            training = Training(minutes=length / 60, progress_bar=False)
            model = train_smsda(train, training, level=LEVEL, sampled=sampled, greedy_share=greedy_share)
            score = score_with_corruption("gaussian", LEVEL, model, truths)
            print(f"{name}, {length:g} s: {score:.2f} dB; {format_loss_ratios(model, crops)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
