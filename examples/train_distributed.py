"""Converts a BatchNorm network, and trains it on several processes with two images each.

The task is to tell which of four photos a crop comes from.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py [--steps 200]
"""

import os

import skimage
import torch
import torch.distributed as dist
import torch.nn.functional as F
import typer
from torch import Tensor, nn

from fastdenoise import calibrate_batch_average, convert_batchnorm, convert_sync_switchnorm, mixture_weights

CROP, LOCAL_BATCH = 32, 2


def create_block(before: int, after: int) -> list[nn.Module]:
    return [nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]


def sample(photos: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(len(photos), (count,))
    crops = []
    for photo in (photos[label] for label in labels):
        top, left = (int(torch.randint(size - CROP, ())) for size in photo.shape[1:])
        crops.append(photo[:, top : top + CROP, left : left + CROP])
    return torch.stack(crops), labels.to(photos[0].device)


def main(steps: int = 200) -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    torch.manual_seed(dist.get_rank())
    arrays = [getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")]
    photos = [torch.from_numpy(array).movedim(2, 0).to(device) / 255 for array in arrays]

    network = nn.Sequential(
        *create_block(3, 16), *create_block(16, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)
    )
    model = convert_sync_switchnorm(convert_batchnorm(network, batch_logit=0)).to(device)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        crops, labels = sample(photos, LOCAL_BATCH)
        optimizer.zero_grad()
        F.cross_entropy(parallel(crops), labels).backward()
        optimizer.step()

    calibrate_batch_average(model, (sample(photos, LOCAL_BATCH) for _ in range(50)))
    if dist.get_rank() == 0:
        crops, labels = sample(photos, 400)
        print(mixture_weights(model))
        print(f"accuracy: {(model.eval()(crops).argmax(1) == labels).float().mean():.0%}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
