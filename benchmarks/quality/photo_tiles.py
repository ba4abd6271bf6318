"""A small classification task on real photos: which photo is this tile from?"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.io import ImageReadMode, decode_image


class Tiles(NamedTuple):
    images: Tensor
    labels: Tensor


def load_photos(directory: Path) -> list[Tensor]:
    """Normalized as for ImageNet."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return [(decode_image(str(path), ImageReadMode.RGB) / 255 - mean) / std for path in paths]


def split_tiles(photos: list[Tensor], size: int) -> tuple[Tiles, Tiles]:
    """Training and test tiles, four to one. No two tiles overlap."""
    tiles = [photo.unfold(1, size, size).unfold(2, size, size).flatten(1, 2).transpose(0, 1) for photo in photos]
    images, labels = torch.cat(tiles), torch.cat([torch.full((len(of),), label) for label, of in enumerate(tiles)])
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    test, train = order.tensor_split([len(order) // 5])
    return Tiles(images[train], labels[train]), Tiles(images[test], labels[test])


def fit_model(model: nn.Module, optimizer: torch.optim.Optimizer, tiles: Tiles, batch: int, epochs: int) -> None:
    steps = len(tiles.labels) // batch
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    model.train()
    for _ in range(epochs):
        for chosen in torch.randperm(len(tiles.labels))[: steps * batch].view(steps, batch):
            optimizer.zero_grad()
            F.cross_entropy(model(tiles.images[chosen]), tiles.labels[chosen]).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def measure_accuracy(model: Callable[[Tensor], Tensor], tiles: Tiles) -> float:
    predicted = torch.cat([model(images).argmax(1) for images in tiles.images.split(128)])
    return float((predicted == tiles.labels).float().mean())
