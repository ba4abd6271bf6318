"""Small models that end in each loss, for the tests of what torch does around an op."""

import itertools

import pytest
import torch
from torch import nn

from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import create_spec
from fastdenoise.backends import get_launcher_module
from fastdenoise.ohem import (
    OHEMCrossEntropyLoss,
    PatchOHEMLoss,
    hardest_crops,
    ohem_loss,
    patch_loss,
    patch_ohem_loss,
    select_hard_rois,
)
from fastdenoise.ohem.constants import SelectionProblem

FUSED_OP = {
    "patch_loss": "patch_losses",
    "mining": "mine_patches",
    "crops": "mine_patches",
    "cross_entropy": "mine_pixels",
    "any_loss": "mine_losses",
    "regions": "select_regions",
    "volume_crops": "mine_patches",
}
each_loss = pytest.mark.parametrize("name", FUSED_OP)


class Step(nn.Module):
    """A residual block, then the loss of that name."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.gain = nn.Parameter(torch.rand(3, 1, 1))
        self.mining = PatchOHEMLoss(4, 0.4, stride=2, nms_iou=0.3, loss="charbonnier")
        self.cross_entropy = OHEMCrossEntropyLoss(
            ratio=0.4, weight=torch.rand(3) + 0.5, label_smoothing=0.1, per_image=True
        )

    def forward(self, x, target):
        prediction = x + (self.gain * x).sin()
        if self.name == "patch_loss":
            return patch_loss(prediction, target, 4, loss="l2").square().sum()
        if self.name == "mining":
            return self.mining(prediction, target, mask=target > 0.1)
        if self.name == "crops":
            crops = hardest_crops(prediction, prediction, target, 4, margin=1)
            return patch_ohem_loss(crops.source, crops.target, 6, 1, mask=crops.mask, loss="l2")
        if self.name == "volume_crops":
            source, volume, target = (
                prediction[:, None],
                *(t[:, None].repeat_interleave(2, 4) for t in (prediction, target)),
            )
            crops = hardest_crops(source, volume, target, (2, 4, 4), margin=1, mask=target)
            return patch_ohem_loss(crops.source.repeat_interleave(2, 4), crops.target, 8, 1, mask=crops.mask, loss="l2")
        losses = (prediction - target).square()
        if self.name == "any_loss":
            return ohem_loss(losses, mask=target[:, :1] > 0.1, per_image=True, score_offset=target / 9).square()
        if self.name == "regions":
            losses, corners = losses.mean((1, 3)).flatten(), target[:, 0, :, :2].flatten(0, 1)
            boxes, images = torch.cat([corners, corners + 1], 1), (target[:, 1, :, 0] > 0.5).flatten().long()
            return (losses * select_hard_rois(losses, boxes, images, rois_per_image=3, nms_iou=0.4)).sum()
        return self.cross_entropy(prediction, target.argmax(1))


def batch(device="cpu", shape=(2, 3, 9, 14)):
    return torch.rand(shape, device=device, requires_grad=True), torch.rand(shape, device=device)


def select_hardest(backend, candidates, groups, rule):
    """A backend's selection alone: the kept mask, the mean loss and the count."""
    losses = candidates[0]
    outputs = torch.empty_like(losses, dtype=torch.bool), losses.new_empty(()), losses.new_empty(())
    tensors = *candidates, *outputs
    *inputs, kept, mean_loss, kept_count = itertools.starmap(create_spec, enumerate(tensors))
    builder = PlanBuilder(losses.device, backend, len(tensors), 0)
    problem = SelectionProblem(*inputs, groups, losses.numel() // groups, *rule, mean_loss, kept, kept_count)
    get_launcher_module("ohem", backend).plan_selection(builder, problem)
    builder.build([])(*tensors)
    return outputs


def loss_and_gradients(model, x, target):
    loss = model(x, target)
    return loss.detach(), *torch.autograd.grad(loss, [x, *model.parameters()])
