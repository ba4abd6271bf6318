"""Mining over unreduced losses and over regions, against the same written by hand in PyTorch."""

import dataclasses
import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise.bench.calling import Call, Forward
from fastdenoise.bench.case import Case, Workload, WrongResultError, require_close
from fastdenoise.ohem import ohem_loss, select_hard_rois

_IMAGE_SIDE, _OBJECT_COUNT = 800, 12


def _create_loss_workload(call: Call, options: dict[str, Any]) -> Workload:
    """`mask` is True in the options, if used."""
    losses = call.create_random().square_().requires_grad_(call.training)
    group_count = call.shape[0] if options.get("per_image") else 1
    mask = torch.rand(call.shape[-1], device=call.device) < 0.9 if "mask" in options else None
    if mask is not None:
        mask[0] = True
    options = {**options, "mask": mask}
    function: Forward = functools.partial(ohem_loss, **options)
    # PyTorch is told k, which spares it counting.
    kept = function(losses, return_selection=True).kept
    kept_count = int(kept.sum())

    def plain(losses: Tensor) -> Tensor:
        candidates = losses if mask is None else torch.where(mask, losses, -torch.inf)
        hardest = candidates.reshape(group_count, -1).topk(kept_count // group_count, sorted=False).values
        return hardest.mean(dtype=get_accumulation_dtype(losses.dtype))

    arguments = [losses], [losses], torch.tensor(kept_count).to(call.device, get_accumulation_dtype(call.dtype))
    ours = call.create_step(call.select_interface(function, function), *arguments)

    def check() -> None:
        value, *gradient = ours()
        require_close("the loss", value, plain(losses.double()), 1e-5)
        require_close("the loss of the kept values", value, losses[kept].double().mean(), 1e-5)
        if call.training:
            require_close("the gradient", gradient[0], kept.double(), 1e-5)

    return Workload(ours, call.create_baselines(plain, *arguments), check, losses.nbytes * (2 if call.training else 1))


def create_loss_case(call: Call, **options: Any) -> Case:
    return Case("ohem_loss", call.format_name(options), functools.partial(_create_loss_workload, call, options))


def _create_region_workload(call: Call, options: dict[str, Any]) -> Workload:
    from torchvision.ops import nms

    # Proposals cluster around a few objects, as a region proposal network's do.
    image_count, region_count = call.shape
    objects = torch.rand(image_count, _OBJECT_COUNT, 4) * torch.tensor([1, 1, 0.3, 0.3]) + 0.05
    centers, sides = objects[:, torch.randint(_OBJECT_COUNT, (region_count,))].chunk(2, 2)
    centers, sides = centers + 0.2 * sides * torch.randn_like(sides), sides * (0.25 * torch.randn_like(sides)).exp()
    boxes = (_IMAGE_SIDE * torch.cat([centers - sides / 2, centers + sides / 2], 2)).to(call.device, call.dtype)
    inputs = torch.rand(call.shape, dtype=call.dtype, device=call.device).flatten(), boxes.flatten(0, 1)
    image_indices = torch.arange(image_count, device=call.device).repeat_interleave(region_count)
    function = functools.partial(select_hard_rois, image_indices=image_indices, **options)

    def plain(losses: Tensor, boxes: Tensor) -> Tensor:
        # One call for each image is faster than `batched_nms`, and its result is sorted, so the top k are a slice.
        kept = torch.zeros(call.shape, dtype=torch.bool, device=call.device)
        for image, (of_boxes, of_losses) in enumerate(
            zip(boxes.split(region_count), losses.split(region_count), strict=True)
        ):
            kept[image, nms(of_boxes, of_losses, options.get("nms_iou", 0.7))[: options.get("rois_per_image", 64)]] = (
                True
            )
        return kept.flatten()

    ours = call.create_step(call.select_interface(function, function), inputs, [], boxes)

    def check() -> None:
        if not torch.equal(ours()[0], plain(*inputs)):
            raise WrongResultError("the selected regions differ from torchvision's")

    traffic = sum(tensor.nbytes for tensor in (*inputs, image_indices))
    return Workload(ours, call.create_baselines(plain, inputs, [], boxes), check, traffic)


def create_region_case(call: Call, **options: Any) -> Case:
    """The shape of `call` is (images, regions in each)."""
    call = dataclasses.replace(call, training=False)
    return Case(
        "select_hard_rois", call.format_name(options), functools.partial(_create_region_workload, call, options)
    )


def list_region_cases(device: torch.device) -> list[Case]:
    """None without torchvision, which is their baseline."""
    shapes = [(2, 2000), (16, 1000)] if importlib.util.find_spec("torchvision") else []
    return [create_region_case(Call(shape, device)) for shape in shapes]
