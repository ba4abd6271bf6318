"""The paper's claim in miniature: accuracy with each normalization at batch 2 and batch 32, over three seeds.

python -m benchmarks.quality.norm_small_batches PHOTO_DIRECTORY
"""

import functools
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import typer
from torch import nn

from benchmarks.quality.photo_tiles import Tiles, fit_model, load_photos, measure_accuracy, split_tiles
from fastdenoise import SwitchNorm2d, calibrate_batch_average

NORMS: dict[str, Callable[[int], nn.Module]] = {
    "BatchNorm": nn.BatchNorm2d,
    "GroupNorm": functools.partial(nn.GroupNorm, 8),
    "SwitchNorm": SwitchNorm2d,
}


def create_network(norm: Callable[[int], nn.Module], classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((3, 16, 32, 64)):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False), norm(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def train_and_test(name: str, batch: int, epochs: int, train: Tiles, test: Tiles) -> dict[str, float]:
    model = create_network(NORMS[name], int(train.labels.max()) + 1)
    # The learning rate is proportional to the batch size, as in the paper.
    optimizer = torch.optim.SGD(model.parameters(), 0.1 * batch / 32, momentum=0.9, weight_decay=1e-4, fused=True)
    fit_model(model, optimizer, train, batch, epochs)
    scores = {name: measure_accuracy(model.eval(), test)}
    if name == "SwitchNorm":
        calibrate_batch_average(model, train.images[:2048].split(batch))
        scores["SwitchNorm, batch average"] = measure_accuracy(model, test)
    return scores


def main(directory: Path, epochs: int = 4) -> None:
    train, test = split_tiles(load_photos(directory)[:40], 32)
    for name, batch in itertools.product(NORMS, (32, 2)):
        runs = []
        for seed in range(3):
            torch.manual_seed(seed)
            runs.append(train_and_test(name, batch, epochs, train, test))
        for label in runs[0]:
            scores = [100 * run[label] for run in runs]
            print(f"{label}, batch {batch}: {statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}%")


if __name__ == "__main__":
    typer.run(main)
