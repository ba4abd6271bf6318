"""Scores a recipe's model on fixed batches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdenoise.data.loading import Pair
from fastdenoise.models.denoiser import use_evaluation_mode
from fastdenoise.training.distributed import all_reduce_max
from fastdenoise.training.recipe import Recipe

# The sizes of the fixed samples on which a model is scored.
TRAINING_CROP_COUNT, VALIDATION_CROP_COUNT = 16, 128


def compute_psnr(pairs: Sequence[Pair], error_floor: float) -> float:
    """Of the mean squared error over all pairs, in the process where that is highest. NaN counts as -inf dB."""
    squared_error = torch.stack([(result.float() - target).square().sum() for result, target in pairs]).sum().item()
    error = squared_error / sum(target.numel() for _, target in pairs)
    (error,) = all_reduce_max([math.inf if math.isnan(error) else error], pairs[0][1].device)
    return -10 * math.log10(error + error_floor)


def evaluate_model(recipe: Recipe, pairs: Sequence[Pair]) -> float:
    """The PSNR of the model's results against the targets."""
    with use_evaluation_mode(recipe.model), torch.no_grad():
        return compute_psnr([(recipe.predict(source), target) for source, target in pairs], recipe.error_floor)


def render_samples(recipe: Recipe, pair: Pair, max_count: int = 8) -> Tensor:
    """An image (1 or 3, H, W) in [0, 1], with rows of sources, results and targets."""
    source, target = (images[:max_count] for images in pair)
    with use_evaluation_mode(recipe.model), torch.no_grad():
        columns = torch.cat([source, recipe.predict(source).float(), target], dim=2)
    grid = torch.cat(columns.unbind(), dim=2)
    return (grid if len(grid) == 3 else grid.mean(0, keepdim=True)).nan_to_num().clamp(0, 1).cpu()
