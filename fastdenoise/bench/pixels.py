"""Mined cross-entropy against the same written by hand in PyTorch."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise.bench.calling import Call
from fastdenoise.bench.case import Case, Workload, require_close
from fastdenoise.ohem import OHEMCrossEntropyLoss, ohem_cross_entropy

IGNORED = -1


def _create_workload(call: Call, options: dict[str, Any]) -> Workload:
    """`weight` is True in the options, if used. `per_image` excludes `loss_threshold`, so that k is uniform."""
    logits, dtype = call.create_random(-3, 3).requires_grad_(call.training), get_accumulation_dtype(call.dtype)
    labels = torch.randint(call.shape[1], (call.shape[0], *call.shape[2:]), device=call.device)
    group_count = call.shape[0] if options.get("per_image") else 1
    labels.view(group_count, -1)[:, : labels.numel() // group_count // 16] = IGNORED
    weight = 0.5 + torch.rand(call.shape[1], dtype=dtype, device=call.device) if "weight" in options else None
    options = {"ratio": 0.2, **options, "weight": weight, "ignore_index": IGNORED}
    smoothing = options.get("label_smoothing", 0.0)

    def compute_pixel_losses(logits: Tensor, labels: Tensor) -> Tensor:
        wide = logits.to(get_accumulation_dtype(logits.dtype))
        class_weight = None if weight is None else weight.to(wide.dtype)
        return F.cross_entropy(
            wide, labels, class_weight, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
        )

    # PyTorch is told k, which spares it counting pixels and waiting for the count.
    valid = int((labels != IGNORED).sum()) // group_count
    k = max(math.ceil(round(options["ratio"] * valid, 6)), options.get("min_kept", 1))
    if "loss_threshold" in options:
        k = max(k, int((compute_pixel_losses(logits.detach(), labels) > options["loss_threshold"]).sum()))
    k = min(k, valid) * group_count

    def plain(logits: Tensor, labels: Tensor) -> Tensor:
        return (
            compute_pixel_losses(logits, labels)
            .view(group_count, -1)
            .topk(k // group_count, sorted=False)
            .values.mean()
        )

    # As a GradScaler would, which keeps float16 gradients clear of underflow.
    scale = torch.tensor(float(k), dtype=dtype, device=call.device)
    arguments = (logits, labels), [logits], scale
    function = functools.partial(ohem_cross_entropy, **options)
    ours = call.create_step(call.select_interface(function, OHEMCrossEntropyLoss(**options)), *arguments)

    def check() -> None:
        value, *gradient = ours()
        wide = logits.detach().double().requires_grad_()
        require_close("the loss", value, plain(wide, labels), 1e-5)
        if call.training:
            # Ties at the k-th rank may fall either way, so the oracle follows our choice once it is seen to be right.
            total = compute_pixel_losses(wide, labels)[gradient[0].any(1)].sum()
            require_close("the loss of the kept pixels", value, total / k, 1e-5)
            tolerance = max(torch.finfo(call.dtype).eps, 1e-5)
            require_close("the gradient", gradient[0], torch.autograd.grad(total, wide)[0], tolerance)

    passes = 2 + k / labels.numel() if call.training else 1
    return Workload(ours, call.create_baselines(plain, *arguments), check, int(logits.nbytes * passes) + labels.nbytes)


def create_case(call: Call, **options: Any) -> Case:
    return Case("ohem_cross_entropy", call.format_name(options), functools.partial(_create_workload, call, options))
