"""A recipe that trains in milliseconds, and small custom networks."""

import signal

import torch
from torch import nn

from fastdenoise.data.corruptions import Corruption
from fastdenoise.data.crops import CropSampler
from fastdenoise.data.datasets import open_image_set
from fastdenoise.models.unet import FastUNet
from fastdenoise.recipes.noise2noise import Noise2Noise
from tests.recipes.support import training_photos


class ProbedRecipe(Noise2Noise):
    """Records each step's progress, and passes the loss of step `hook_step` through `hook`."""

    def __init__(self, hook_step=None, hook=None, norm="none", batch_size=2, widths=(24, 32)):
        torch.manual_seed(0)
        crops = CropSampler(open_image_set(training_photos()), 16)
        super().__init__(FastUNet(3, widths, norm), crops, batch_size, corruption=Corruption("gaussian"))
        self.hook_step, self.hook, self.progress_values = hook_step, hook, []

    def forward(self, progress):
        self.progress_values.append(progress)
        loss = super().forward(progress)
        return self.hook(loss) if len(self.progress_values) == self.hook_step else loss


def create_signal_hook(number):
    def send_signal(loss):
        signal.raise_signal(number)
        return loss

    return send_signal


def create_interrupt_callback(step):
    return lambda metrics: signal.raise_signal(signal.SIGINT) if metrics.step == step else None


class ResidualFilter(nn.Module):
    """A linear filter that starts as the identity, and records its training inputs."""

    def __init__(self, channel_count=3):
        super().__init__()
        self.filter, self.inputs = nn.Conv2d(channel_count, channel_count, 3, padding=1), []
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images):
        if self.training and torch.is_grad_enabled():
            self.inputs.append(images.clone())
        return images + self.filter(images)
