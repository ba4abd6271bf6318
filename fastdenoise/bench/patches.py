"""The patch losses and the two-pass crops against the same written by hand in PyTorch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise.bench.calling import Call
from fastdenoise.bench.case import Case, Workload, WrongResultError, require_close
from fastdenoise.ohem import PatchOHEMLoss, hardest_crops, patch_loss, patch_ohem_loss

_POINTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l1": lambda x, y: (x - y).abs(),
    "l2": lambda x, y: F.mse_loss(x, y, reduction="none"),
    "charbonnier": lambda x, y: ((x - y).square() + 1e-6).sqrt(),
    "huber": lambda x, y: F.huber_loss(x, y, reduction="none"),
    "relative_l2": lambda x, y: ((x - y) / (x.detach() + 0.01)).square(),
}


class Patches:
    """One case's tensors and plain formulas. Options have `mask` as True or "weights", `score_offset` as True."""

    def __init__(self, call: Call, options: dict[str, Any]) -> None:
        self.prediction, self.target = call.create_random().requires_grad_(call.training), call.create_random()
        self.options = options = dict(options)
        self.patch, self.stride = options["patch_size"], options.get("stride", options["patch_size"])
        loss, exponent = options.get("loss", "l1"), options.get("loss_parameter")
        self.pointwise = (lambda x, y: ((x - y).abs() + 1e-8) ** exponent) if loss == "l0" else _POINTWISE[loss]
        if "mask" in options:
            weights = torch.rand(call.shape[0], 1, *call.shape[2:], device=call.device).sub_(0.1).relu_()
            options["mask"] = weights if options["mask"] == "weights" else weights > 0
        self.mask = options.get("mask")
        self.grid = patch_loss(self.target, self.target, self.patch, stride=self.stride).shape
        if "score_offset" in options:
            options["score_offset"] = torch.rand(self.grid, device=call.device) / 20
        self.offset, self.iou = options.get("score_offset"), options.get("nms_iou")
        self.groups = call.shape[0] if options.get("per_image") else 1
        self.candidates = None if self.mask is None else self._pool(self.mask.float()) > 0
        if self.iou is not None:
            rows, columns = torch.cartesian_prod(*(torch.arange(size) * self.stride for size in self.grid[1:])).T
            ends = (columns + self.patch).clamp(max=call.shape[3]), (rows + self.patch).clamp(max=call.shape[2])
            self.boxes = torch.stack([columns, rows, *ends], 1).to(call.device)

    def count_kept(self) -> Tensor:
        """Tells PyTorch how many patches to keep, which spares it counting. Returns those that ours keeps."""
        options = {name: value for name, value in self.options.items() if name != "margin"}
        kept: Tensor = patch_ohem_loss(self.prediction, self.target, return_selection=True, **options).kept
        counts = kept.view(self.groups, -1).sum(1, keepdim=True)
        self.k = int(counts.max())
        self.in_use = None if counts.min() == self.k else torch.arange(self.k, device=kept.device) < counts
        return kept

    def _pool(self, values: Tensor) -> Tensor:
        if values.dim() == 4:
            return F.avg_pool2d(values, self.patch, self.stride, ceil_mode=True).squeeze(1)
        sides = self.patch if isinstance(self.patch, tuple) else (self.patch,) * 3
        axes = list(zip(values.shape[2:], sides, strict=True))
        if self.stride != self.patch or any(size % side for size, side in axes):
            return F.avg_pool3d(values, self.patch, self.stride, ceil_mode=True).squeeze(1)
        # Where it applies, this is faster than pooling.
        return values.reshape(-1, *(count for size, side in axes for count in (size // side, side))).mean((2, 4, 6))

    def compute_losses(self, prediction: Tensor, target: Tensor) -> Tensor:
        dtype = get_accumulation_dtype(prediction.dtype)
        errors = self.pointwise(prediction.to(dtype), target.to(dtype)).mean(1, keepdim=True)
        if self.mask is None:
            return self._pool(errors)
        weighted = errors * self.mask if self.mask.is_floating_point() else torch.where(self.mask, errors, 0)
        return self._pool(weighted) / self._pool(self.mask.to(dtype)).clamp(min=1e-9)

    @torch.compiler.disable
    def _suppress_overlaps(self, scores: Tensor) -> Tensor:
        from torchvision.ops import nms  # only the sweep draws this option, and it has the test extra

        boxes, left = self.boxes.to(scores.dtype), torch.full_like(scores, -torch.inf)
        for of_image, left_of_image in zip(scores.flatten(1), left.flatten(1), strict=True):
            survivors = nms(boxes, of_image, self.iou)
            left_of_image[survivors] = of_image[survivors]
        return left

    def select_hardest(self, losses: Tensor) -> Tensor:
        """(groups, k) indices into each group's patches."""
        scores = losses.detach() if self.offset is None else losses.detach() - self.offset
        if self.candidates is not None:
            scores = torch.where(self.candidates, scores, -torch.inf)
        if self.iou is not None:
            scores = self._suppress_overlaps(scores.contiguous())
        return scores.reshape(self.groups, -1).topk(self.k, sorted=self.in_use is not None).indices

    def compute_mined_loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        losses = self.compute_losses(prediction, target)
        if self.offset is None and self.iou is None and self.in_use is None:
            return losses.reshape(self.groups, -1).topk(self.k, sorted=False).values.mean()
        chosen = losses.reshape(self.groups, -1).gather(1, self.select_hardest(losses))
        return chosen.mean() if self.in_use is None else (chosen * self.in_use).sum() / self.in_use.sum()

    def extract_crops(self, source: Tensor, prediction: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        per_image = self.grid[1] * self.grid[2]
        index = self.select_hardest(self.compute_losses(prediction, target))
        index = (index + per_image * torch.arange(self.groups, device=index.device)[:, None]).flatten()
        image, margin = index // per_image, self.options["margin"]
        corners, inside, sides = [], [], []
        for position, size in zip(
            (index % per_image // self.grid[2], index % self.grid[2]), source.shape[2:], strict=True
        ):
            sides.append(min(self.patch + 2 * margin, size))
            corners.append((position * self.stride - margin).clamp(0, size - sides[-1]))
            lines = (corners[-1] - position * self.stride)[:, None] + torch.arange(sides[-1], device=index.device)
            inside.append((lines >= 0) & (lines < self.patch))

        def gather_crops(images: Tensor) -> Tensor:
            return images.unfold(2, sides[0], 1).unfold(3, sides[1], 1)[image, :, corners[0], corners[1]]

        mask = inside[0][:, None, :, None] & inside[1][:, None, None, :]
        return gather_crops(source), gather_crops(target), mask if self.mask is None else mask & gather_crops(self.mask)


def _create_loss_workload(op: str, call: Call, options: dict[str, Any]) -> Workload:
    patches, mines = Patches(call, options), op == "patch_ohem_loss"
    prediction, target = inputs = patches.prediction, patches.target
    function = module = functools.partial(patch_ohem_loss if mines else patch_loss, **patches.options)
    # As a GradScaler would, which keeps float16 gradients clear of underflow.
    grad = torch.tensor(prediction.numel() / 64, dtype=get_accumulation_dtype(call.dtype), device=call.device)
    if mines:
        kept = patches.count_kept()
        per_call = {name: patches.options[name] for name in ("mask", "score_offset") if name in options}
        settings = {name: value for name, value in patches.options.items() if name not in per_call}
        module = functools.partial(PatchOHEMLoss(**settings), **per_call)
    else:
        kept = torch.ones(patches.grid, dtype=torch.bool, device=call.device)
        grad = grad / kept.numel() * (0.5 + torch.rand(patches.grid, device=call.device)).to(grad.dtype)
    plain = patches.compute_mined_loss if mines else patches.compute_losses
    ours = call.create_step(call.select_interface(function, module), inputs, [prediction], grad)

    def check() -> None:
        value, *gradient = ours()
        wide = prediction.detach().double().requires_grad_()
        require_close("the loss", value, plain(wide, target), 1e-5)
        if call.training:
            # Ties at the k-th rank may fall either way, so the oracle follows our choice once it is seen to be right.
            losses = patches.compute_losses(wide, target)
            expected = losses[kept].mean() if mines else losses
            require_close("the loss of the kept patches", value, expected, 1e-5)
            tolerance = max(torch.finfo(call.dtype).eps, 1e-5)
            require_close("the gradient", gradient[0], torch.autograd.grad(expected, wide, grad.double())[0], tolerance)

    # Both images are read. Backward reads them again under the kept patches, and writes one gradient.
    passes = 3 + 2 * float(kept.float().mean()) if call.training else 2
    return Workload(
        ours, call.create_baselines(plain, inputs, [prediction], grad), check, int(prediction.nbytes * passes)
    )


def _create_crop_workload(call: Call, options: dict[str, Any]) -> Workload:
    patches = Patches(call, options)
    patches.count_kept()
    inputs = call.create_random(), patches.prediction, patches.target
    function = functools.partial(hardest_crops, **patches.options)
    ours = call.create_step(call.select_interface(function, function), inputs, [], inputs[0])
    (crops,) = ours()

    def check() -> None:
        (crops,) = ours()
        for crop, (image, top, left) in zip(crops.source, crops.origins.tolist(), strict=True):
            if not torch.equal(crop, inputs[0][image, :, top : top + crop.shape[1], left : left + crop.shape[2]]):
                raise WrongResultError(f"the crop at {image, top, left} is not the source's")

    passes = 2 * patches.target.nbytes + 4 * crops.source.nbytes + crops.mask.nbytes
    return Workload(ours, call.create_baselines(patches.extract_crops, inputs, [], inputs[0]), check, passes)


def create_case(op: str, call: Call, quick: bool = False, **options: Any) -> Case:
    if op == "hardest_crops":
        call = dataclasses.replace(call, training=False)
        return Case(op, call.format_name(options), functools.partial(_create_crop_workload, call, options), quick)
    return Case(op, call.format_name(options), functools.partial(_create_loss_workload, op, call, options), quick)
