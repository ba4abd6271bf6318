"""Trains a small denoiser the Noise2Noise way: it sees only pairs of noisy crops.

The model and the crops are channels-last, and each step runs fused noise sampling, SwitchNorm2d and patch mining.

python examples/train_denoiser.py [FOLDER_OF_PHOTOS] [--steps 300]
"""

import random
from pathlib import Path
from typing import Annotated

import skimage
import torch
import typer
from rich.progress import track
from skimage.util import img_as_float32
from torch import Tensor, nn

import fastdenoise.functional as FD
from fastdenoise import PatchOHEMLoss, SwitchNorm2d, backend_for

CROP, BATCH, WIDTH, SIGMA = 48, 8, 32, 25 / 255
SUFFIXES = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp"


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(3, WIDTH, 3, padding=1), nn.ReLU()]
        for _ in range(3):
            layers += [nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False), SwitchNorm2d(WIDTH, activation="relu")]
        last = nn.Conv2d(WIDTH, 3, 3, padding=1, bias=False)
        nn.init.zeros_(last.weight)  # start by changing nothing
        self.noise = nn.Sequential(*layers, last)

    def forward(self, noisy: Tensor) -> Tensor:
        return noisy - self.noise(noisy - 0.5)


def load_photos(directory: Path | None) -> list[Tensor]:
    if directory is None:
        arrays = [getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")]
    else:
        paths = [path for path in sorted(directory.glob("[!.]*")) if path.suffix.lower() in SUFFIXES]
        arrays = [skimage.io.imread(path) for path in paths]
    images = [torch.atleast_3d(torch.from_numpy(img_as_float32(array))).movedim(2, 0) for array in arrays]
    photos = [image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1) for image in images]  # gray, alpha
    if not photos or min(min(photo.shape[1:]) for photo in photos) < 2 * CROP:
        raise typer.BadParameter(f"{directory} must hold photos, each at least {2 * CROP} pixels on a side")
    return photos


def sample_crop(photo: Tensor) -> Tensor:
    top, left = (random.randint(0, size - CROP) for size in photo.shape[1:])
    return photo[:, top : top + CROP, left : left + CROP]


@torch.no_grad()
def compute_psnr(model: nn.Module, photos: list[Tensor]) -> float:
    model.eval()
    errors = [(model(FD.gaussian_noise(photo[None], SIGMA, seed=0)) - photo).square().mean() for photo in photos]
    return float(-10 * torch.stack(errors).log10().mean())


def train(model: nn.Module, photos: list[Tensor], steps: int, device: str) -> list[float]:
    """Returns the loss of each step."""
    model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    criterion = PatchOHEMLoss(patch_size=16, ratio=0.75, loss="l2")
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in track(range(steps), "training", transient=True):
        crops = torch.stack([sample_crop(photo) for photo in random.choices(photos, k=BATCH)])
        source, target = FD.gaussian_noise(crops.to(device, memory_format=torch.channels_last), SIGMA, draws=2)
        loss = criterion(model(source), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def main(
    directory: Annotated[Path | None, typer.Argument(exists=True, file_okay=False)] = None,
    steps: Annotated[int, typer.Option(min=1)] = 300,
) -> None:
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    photos = load_photos(directory)
    training = [photo[:, CROP:] for photo in photos]
    held_out = [photo[:, :CROP].to(device) for photo in photos]

    model = Denoiser().to(device)
    print(
        f"PSNR before: {compute_psnr(model, held_out):.2f} dB, on {device} with the {backend_for(held_out[0])} backend"
    )
    losses = train(model, training, steps, device)
    print(f"loss: {losses[0]:.4f} at the first step, {losses[-1]:.4f} at the last")
    print(f"PSNR after: {compute_psnr(model, held_out):.2f} dB")


if __name__ == "__main__":
    typer.run(main)
