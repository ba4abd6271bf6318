"""What `batch_logit` trades: how far pretrained predictions drift, and how freely the mixture then learns.

python -m benchmarks.quality.norm_conversion PHOTO_DIRECTORY [--no-tune]
"""

import copy
from pathlib import Path

import timm
import torch
import typer

from benchmarks.quality.photo_tiles import fit_model, load_photos, measure_accuracy, split_tiles
from fastdenoise import convert_batchnorm, mixture_weights

MODELS = "resnet18.a1_in1k", "resnet50.a1_in1k"
LOGITS = 0, 5, 8, 12, None


@torch.no_grad()
def print_drift(photos: list[torch.Tensor]) -> None:
    images = torch.stack([photo[:, 48:272, 48:272] for photo in photos[:16]])
    for name in MODELS:
        model = timm.create_model(name, pretrained=True).eval()
        expected = model(images)
        for logit in LOGITS:
            logits = convert_batchnorm(copy.deepcopy(model), batch_logit=logit)(images)
            drift, same = (logits - expected).norm() / expected.norm(), logits.argmax(1) == expected.argmax(1)
            print(f"{name}, batch_logit {logit}: drift {drift:.2%}, same top class {same.float().mean():.0%}")


def print_learning(photos: list[torch.Tensor], logit: float | None, mixture_rate: float) -> None:
    train, test = split_tiles(photos[:40], 64)
    torch.manual_seed(0)
    model = convert_batchnorm(timm.create_model(MODELS[0], pretrained=True, num_classes=40), batch_logit=logit)
    named = dict(model.named_parameters())
    mixture = [named.pop(name) for name in list(named) if name.endswith(("mean_weight", "var_weight"))]
    optimizer = torch.optim.Adam(named.values(), 1e-3, fused=True)
    optimizer.add_param_group({"params": mixture, "lr": mixture_rate})
    fit_model(model, optimizer, train, batch=8, epochs=1)
    weights = torch.tensor([[mean.batch, var.batch] for mean, var in mixture_weights(model).values()])
    print(
        f"batch_logit {logit}, mixture learning rate {mixture_rate}: "
        f"accuracy {measure_accuracy(model.eval(), test):.1%}, "
        f"BN weight {weights.mean():.1%} on average, {weights.min():.1%} at least"
    )


def main(directory: Path, tune: bool = True) -> None:
    photos = load_photos(directory)
    print_drift(photos)
    for logit in LOGITS if tune else ():
        for mixture_rate in 1e-3, 0.3:
            print_learning(photos, logit, mixture_rate)


if __name__ == "__main__":
    typer.run(main)
