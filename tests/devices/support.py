"""Images and probes for the tests on an accelerator."""

import contextlib
import math

import torch
from torch import nn

from fastdenoise.conv import Conv3x3
from fastdenoise.models.unet import FastUNet


def create_switch_unet():
    """With a random last layer, since a new FastUNet returns its input."""
    model = FastUNet(3, (16, 24), "switch")
    nn.init.normal_(model.tail.weight, std=0.02)
    return model


def create_ramp(sigma, side=128, channel_count=1):
    """Returns (noisy uint16, clean float32) images in 16-bit counts, with noise of `sigma` counts."""
    clean = torch.linspace(5000, 60000, side).expand(channel_count, side, side)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    return (clean + sigma * noise).round().to(torch.uint16), clean


def compute_error_decibels(result, clean):
    return 10 * math.log10((result.cpu().double() - clean).square().mean())


@contextlib.contextmanager
def record_layer_outputs():
    """Yields a set that collects the (device type, dtype) of the output of each Conv3x3 and Linear layer."""
    records = set()

    def record(module, inputs, output):
        if isinstance(module, (Conv3x3, nn.Linear)):
            records.add((output.device.type, output.dtype))

    with nn.modules.module.register_module_forward_hook(record):
        yield records
