"""The fixed cases of the mining losses."""

import functools

import torch

from fastdenoise.bench import patches, pixels, selection
from fastdenoise.bench.calling import Call
from fastdenoise.bench.case import Case

mined = functools.partial(patches.create_case, "patch_ohem_loss")


def list_gpu_cases(device: torch.device) -> list[Case]:
    large = Call((16, 3, 1024, 1024), device)
    return [
        mined(Call((16, 3, 256, 256), device), quick=True, patch_size=16),
        mined(large, patch_size=16),
        mined(large, patch_size=16, stride=8),
        mined(Call((8, 3, 1021, 1021), device, torch.bfloat16, "channels-last"), patch_size=16),
        pixels.create_case(Call((4, 19, 256, 512), device)),
        pixels.create_case(Call((8, 19, 512, 1024), device)),
        pixels.create_case(Call((4, 19, 512, 512), device, torch.bfloat16, "channels-last")),
        pixels.create_case(Call((8, 21, 513, 513), device, torch.bfloat16)),
        mined(Call((2, 4, 128, 128, 128), device), patch_size=(4, 16, 16)),
        selection.create_loss_case(Call((16, 1024, 1024), device)),
        *selection.list_region_cases(device),
    ]


def list_cases(device: torch.device) -> list[Case]:
    if device.type != "cpu":
        return list_gpu_cases(device)
    usual = Call((16, 3, 256, 256), device)
    return [
        mined(usual, quick=True, patch_size=16),
        mined(usual, patch_size=16, stride=8),
        mined(Call((8, 3, 321, 481), device), patch_size=14),
        mined(Call((8, 3, 321, 481), device, torch.bfloat16, "channels-last"), patch_size=24, stride=10),
        mined(Call((4, 1, 64, 64), device), patch_size=8),
        pixels.create_case(Call((4, 19, 256, 512), device)),
        pixels.create_case(Call((4, 21, 321, 481), device)),
        pixels.create_case(Call((2, 150, 128, 128), device, torch.bfloat16, "channels-last")),
        pixels.create_case(Call((4, 19, 256, 512), device), label_smoothing=0.1),
        mined(Call((2, 1, 96, 96, 96), device), patch_size=(4, 16, 16)),
        mined(Call((2, 3, 15, 180, 321), device), patch_size=(3, 12, 12)),
        mined(Call((1, 4, 61, 90, 75), device, torch.bfloat16, "channels-last"), patch_size=16, stride=8),
        selection.create_loss_case(Call((1_000_003,), device)),
        selection.create_loss_case(Call((8, 3, 321, 481), device, torch.bfloat16, "channels-last"), ratio=0.02),
        selection.create_loss_case(Call((12, 700, 900), device), per_image=True, mask=True),
        *selection.list_region_cases(device),
    ]
