"""Trains the head of torchvision's Faster R-CNN with online hard example mining (Shrivastava et al., 2016).

The task is to find rectangles and tell red ones from green ones.

    python examples/train_detector.py [--steps 150]
"""

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, box_iou

import fastdenoise.functional as FD

SIDE, WIDTH, CLASS_COUNT = 64, 16, 3
Target = dict[str, Tensor]


def compute_roi_losses(
    heads: RoIHeads, features: dict[str, Tensor], rois: list[Tensor], labels: Tensor, deltas: Tensor
) -> Tensor:
    """Each region's classification loss, plus its box regression loss if it is foreground."""
    pooled = heads.box_roi_pool(features, rois, [(SIDE, SIDE)] * len(rois))
    logits, regression = heads.box_predictor(heads.box_head(pooled))
    regression = regression.unflatten(1, (-1, 4))[torch.arange(len(labels)), labels]
    box_losses = F.smooth_l1_loss(regression, deltas, beta=1 / 9, reduction="none").sum(1)
    return F.cross_entropy(logits, labels, reduction="none") + torch.where(labels > 0, box_losses, 0)


def compute_loss(model: FasterRCNN, images: list[Tensor], targets: list[Target]) -> Tensor:
    batch, targets = model.transform(images, targets)
    features = {"0": model.backbone(batch.tensors)}
    proposals, proposal_losses = model.rpn(batch, features, targets)
    rois, _, labels, deltas = model.roi_heads.select_training_samples(proposals, targets)
    image_indices = torch.cat([torch.full_like(of_image, index) for index, of_image in enumerate(labels)])
    labels, deltas = torch.cat(labels), torch.cat(deltas)

    with torch.no_grad():  # the first pass scores every region
        losses = compute_roi_losses(model.roi_heads, features, rois, labels, deltas)
    kept = FD.select_hard_rois(losses, torch.cat(rois), image_indices, rois_per_image=16, nms_iou=0.7)

    # The second pass, with a graph, runs on the hardest only.
    hard_rois = [of_image[kept[image_indices == index]] for index, of_image in enumerate(rois)]
    hard_losses = compute_roi_losses(model.roi_heads, features, hard_rois, labels[kept], deltas[kept])
    return hard_losses.mean() + sum(proposal_losses.values())


def create_model() -> FasterRCNN:
    layers = [nn.Conv2d(3, WIDTH, 4, 4), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, 2, 1), nn.ReLU()]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = WIDTH  # type: ignore[assignment]
    return FasterRCNN(
        backbone,
        CLASS_COUNT,
        min_size=SIDE,
        rpn_anchor_generator=AnchorGenerator(((16, 28),), ((0.7, 1.4),)),
        rpn_post_nms_top_n_train=100,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 1),
        # The sampler passes every proposal on, so that mining alone chooses.
        box_batch_size_per_image=10_000,
    )


def generate_samples(count: int) -> tuple[list[Tensor], list[Target]]:
    images, targets = list(0.3 * torch.rand(count, 3, SIDE, SIDE)), []
    for image in images:
        corner, label = torch.randint(SIDE // 2, (2,)), torch.randint(1, CLASS_COUNT, (1,))
        box = torch.cat([corner, corner + torch.randint(14, SIDE // 2, (2,))])
        left, top, right, bottom = box.tolist()
        image[int(label) - 1, top:bottom, left:right] += 0.7
        targets.append({"boxes": box[None].float(), "labels": label})
    return images, targets


def main(steps: int = 150) -> None:
    torch.manual_seed(0)
    model = create_model()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        compute_loss(model, *generate_samples(2)).backward()
        optimizer.step()

    images, targets = generate_samples(20)
    with torch.no_grad():
        detections = model.eval()(images)
    hit_count = 0
    for found, target in zip(detections, targets, strict=True):
        overlaps = box_iou(found["boxes"][:1], target["boxes"])[:, 0] > 0.5
        hit_count += int((overlaps & (found["labels"][:1] == target["labels"])).sum())
    print(f"the top detection is correct in {hit_count} of {len(images)} new images")


if __name__ == "__main__":
    typer.run(main)
