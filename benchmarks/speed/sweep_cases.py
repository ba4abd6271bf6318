"""Draws benchmark cases that nobody chose. A case depends only on the seed and its number."""

import dataclasses
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastdenoise.bench import noise, norm, patches, pixels, selection
from fastdenoise.bench.calling import INTERFACES, LAYOUTS, Call
from fastdenoise.bench.case import Case
from fastdenoise.norm.constants import ACTIVATIONS
from fastdenoise.ohem.constants import LOSSES

MIN_ELEMENT_COUNT, MAX_BYTES = 100, 10**9
# Sizes are log-uniform on each side of this. The few cases above it take as long as all the others.
LARGE_ELEMENT_COUNT, LARGE_PROBABILITY = 10**7, 0.06
DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_SUPPRESSED_COUNT = 5000  # patches in an image, since torchvision's suppression is quadratic


@dataclass(frozen=True)
class SampledCase:
    family: str
    case: Case
    call: Call
    threads: int
    uses_avx512: bool
    """Whether it runs on AVX-512, where the CPU has that. The others run on AVX2."""

    @property
    def input_bytes(self) -> int:
        return math.prod(self.call.shape) * self.call.dtype.itemsize


class CaseSampler(random.Random):
    def sample_log_uniform(self, low: float, high: float) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))

    def sample_options(self, **choices: list[Any]) -> dict[str, Any]:
        """Each option leaves its default three times in ten."""
        return {name: self.choice(values) for name, values in choices.items() if self.random() < 0.3}

    def sample_call(self, channels: Callable[[int], int], spatial_axes: int, max_size_ratio: float = 1.0) -> Call:
        dtype = self.choice(DTYPES)
        max_count = MAX_BYTES * max_size_ratio / max(dtype.itemsize, 4)  # PyTorch widens halves
        bounds = (
            (LARGE_ELEMENT_COUNT, max_count)
            if self.random() < LARGE_PROBABILITY
            else (MIN_ELEMENT_COUNT, LARGE_ELEMENT_COUNT)
        )
        elements = self.sample_log_uniform(*bounds)
        shape = [0, channels(elements)]
        left = elements / shape[1]
        shape[0] = self.sample_log_uniform(1, min(64, left / 4**spatial_axes)) if spatial_axes else max(2, round(left))
        left /= shape[0]
        for axes_left in range(spatial_axes, 0, -1):
            shape.append(max(2, round(left ** (1 / axes_left) * (self.uniform(0.6, 1.6) if axes_left > 1 else 1))))
            left /= shape[-1]
        layout = self.choices(LAYOUTS, weights=(4, 4, 1, 1, 1, 1))[0]
        return Call(tuple(shape), torch.device("cpu"), dtype, layout, self.choice(INTERFACES), self.random() < 0.5)

    def sample_channel_count(self, elements: int) -> int:
        return self.choice((1, 3, 3, 4) if elements < 2000 else (1, 3, 3, 3, 4, self.sample_log_uniform(2, 32)))


def _sample_norm_case(sampler: CaseSampler) -> tuple[Case, Call]:
    spatial_axes = sampler.choice((0, 1, 2, 2, 2, 2, 3))
    call = sampler.sample_call(
        lambda elements: sampler.sample_log_uniform(2, min(2048, elements / 4**spatial_axes / 2)), spatial_axes
    )
    options = sampler.sample_options(activation=list(ACTIVATIONS[1:]), using_moving_average=[False], residual=[True])
    options |= sampler.sample_options(unbiased=[False])
    if group_counts := [count for count in (2, 3, 8, 32) if call.shape[1] % count == 0 and call.shape[1] > count]:
        options |= sampler.sample_options(num_groups=group_counts)
    if spatial_axes > 1:
        options |= sampler.sample_options(using_bn=[False])
    return norm.create_case(call, **options), call


def _sample_ohem_case(sampler: CaseSampler) -> tuple[Case, Call]:
    weights = {"patch_loss": 2, "patch_ohem_loss": 4, "hardest_crops": 1, "ohem_cross_entropy": 3}
    weights |= {"ohem_loss": 2, "select_hard_rois": 1}
    (op,) = sampler.choices(list(weights), list(weights.values()))
    if op == "select_hard_rois":
        shape, interface = (
            (sampler.sample_log_uniform(1, 32), sampler.sample_log_uniform(50, 4000)),
            sampler.choice(INTERFACES),
        )
        call = Call(shape, torch.device("cpu"), sampler.choice((torch.float32, torch.float64)), interface=interface)
        return selection.create_region_case(
            call, **sampler.sample_options(rois_per_image=[8, 512], nms_iou=[0.3, 0.9])
        ), call
    rule = sampler.sample_options(ratio=[0.02, 0.1, 0.5, 0.9], min_kept=[4, 64])
    if op == "ohem_loss":
        call = sampler.sample_call(sampler.sample_channel_count, sampler.choice((0, 1, 2, 2, 3)))
        return selection.create_loss_case(call, **rule, **sampler.sample_options(per_image=[True], mask=[True])), call
    if op == "ohem_cross_entropy":
        call = sampler.sample_call(
            lambda elements: sampler.sample_log_uniform(2, min(1000, elements / 16)), sampler.choice((0, 1, 2, 2, 2, 3))
        )
        rule |= sampler.sample_options(loss_threshold=[0.5, 5.0], weight=[True], label_smoothing=[0.1])
        if "loss_threshold" not in rule and len(call.shape) > 2:
            rule |= sampler.sample_options(per_image=[True])
        return pixels.create_case(call, **rule), call
    # Crops with their margins can outgrow the input several times.
    spatial_axes = 2 if op == "hardest_crops" else sampler.choice((2, 2, 3))
    call = sampler.sample_call(
        sampler.sample_channel_count, spatial_axes, max_size_ratio=0.1 if op == "hardest_crops" else 1
    )
    patch = sampler.sample_log_uniform(2, min(64, *call.shape[2:]))
    options: dict[str, Any] = {"patch_size": patch}
    masks = [True] if op == "hardest_crops" else [True, "weights"]
    options |= sampler.sample_options(mask=masks, stride=[sampler.sample_log_uniform(max(1, patch / 4), patch)])
    if sampler.random() < 0.6:
        options["loss"] = sampler.choice(LOSSES[1:])
    if options.get("loss") == "l0":
        options["loss_parameter"] = sampler.choice((0.3, 0.5, 1.4))
    if op != "patch_loss":
        options |= rule | sampler.sample_options(per_image=[True], score_offset=[True])
        stride = options.get("stride", patch)
        can_suppress = spatial_axes == 2 and math.prod(call.shape[2:]) <= MAX_SUPPRESSED_COUNT * stride**2
        if stride < patch and can_suppress and sampler.random() < 0.5:
            options["nms_iou"] = sampler.choice((0.11, 0.31, 0.71))
    if op == "patch_ohem_loss":
        options |= sampler.sample_options(loss_threshold=[0.2, 0.4])
    elif op == "hardest_crops":
        options["margin"] = sampler.randint(0, options.get("stride", patch) // 2)
    return patches.create_case(op, call, **options), call


def _sample_noise_case(sampler: CaseSampler) -> tuple[Case, Call]:
    if sampler.random() < 0.12:
        dtype = sampler.choice((torch.uint8, torch.uint8, torch.uint16))
        call = dataclasses.replace(sampler.sample_call(sampler.sample_channel_count, 2), dtype=dtype, training=False)
        return noise.create_integer_case(call), call
    op = sampler.choice(("poisson_gaussian_noise", *noise.MODULES))
    options = sampler.sample_options(draws=[2, 2, 3])
    if op in noise.PER_PIXEL:
        options |= sampler.sample_options(spatial_dims=[3])
    call = sampler.sample_call(
        sampler.sample_channel_count, options.get("spatial_dims", 2), max_size_ratio=1 / options.get("draws", 1)
    )
    as_module = call.interface != "function"
    options["levels"] = sampler.choice(("numbers", "ranges") if as_module else ("numbers", "per image", "per pixel"))
    if op not in noise.PER_PIXEL:
        options |= sampler.sample_options(clip=[(0.0, 1.0)])
    if op in ("poisson_gaussian_noise", "sensor_noise"):
        options["peak"] = sampler.sample_log_uniform(2, 5000)
    own: dict[str, dict[str, list[Any]]] = {
        "poisson_gaussian_noise": {"exact": [False]},
        "sensor_noise": {"planes_per_row": [2]} if call.shape[1] % 2 == 0 else {},
        "bernoulli_noise": {"return_mask": [True]},
    }
    options |= sampler.sample_options(**own.get(op, {}))
    if call.interface == "function":
        options |= sampler.choice((sampler.sample_options(seed=[7]), sampler.sample_options(generator=[True])))
    return noise.create_case(op, call, **options), call


FAMILIES = {"norm": _sample_norm_case, "ohem": _sample_ohem_case, "noise": _sample_noise_case}


def sample_case(seed: int, number: int) -> SampledCase:
    sampler = CaseSampler(f"{seed} {number}")
    family = list(FAMILIES)[number % len(FAMILIES)]
    return SampledCase(
        family, *FAMILIES[family](sampler), threads=sampler.choice((1, 2)), uses_avx512=sampler.random() < 0.5
    )
