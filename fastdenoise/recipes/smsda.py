"""Stacked marginalized sparse denoising auto-encoders (Ma et al. 2018), and the sampled SSDA (Xie et al. 2012)."""

import torch
from torch import Tensor

import fastdenoise.functional as FD
from fastdenoise._checks import check_number
from fastdenoise.data.crops import CropSampler
from fastdenoise.data.datasets import Images, open_image_set
from fastdenoise.data.loading import Pair
from fastdenoise.data.seeding import use_seed
from fastdenoise.models.autoencoder import ACTIVITY, CONTRAST, StackedAutoEncoder, compute_activity
from fastdenoise.models.bases import view_blocks
from fastdenoise.training.config import Training
from fastdenoise.training.evaluation import TRAINING_CROP_COUNT, VALIDATION_CROP_COUNT
from fastdenoise.training.recipe import Recipe
from fastdenoise.training.trainer import train

_SPARSITY_WEIGHT, _WEIGHT_DECAY = 0.01, 1e-4
_BATCH_SIZE, _CROP_SIZE = 32, 32


def compute_sparsity_penalty(code: Tensor) -> Tensor:
    """The summed KL divergence of each unit's mean activity from the target activity."""
    activity = compute_activity(code.float().mean(0)).clamp(1e-6, 1 - 1e-6)
    return (ACTIVITY * (ACTIVITY / activity).log() + (1 - ACTIVITY) * ((1 - ACTIVITY) / (1 - activity)).log()).sum()


class SMSDA(Recipe):
    """Trains the layers one by one for the first `greedy_share` of the run, then all together on sampled noise."""

    method_name = "SMSDA"
    model: StackedAutoEncoder
    learning_rate = 4e-3
    trains_in_stages = True

    def __init__(
        self, model: StackedAutoEncoder, crops: CropSampler, level: float, sampled: bool, greedy_share: float
    ) -> None:
        super().__init__()
        self.model, self.crops, self.sampled, self.greedy_share = model, crops, sampled, greedy_share
        self.sigma = level / 255
        self.settings = {
            **model.settings,
            **crops.settings,
            "level": level,
            "sampled": sampled,
            "greedy_share": greedy_share,
        }

    def prepare(self, step: int, progress: float) -> None:
        self.crops.seek(step * _BATCH_SIZE)

    def _sample_pairs(self, crops: CropSampler, crop_count: int) -> list[Pair]:
        clean = crops.sample(crop_count, self.device)[0].mean(1, keepdim=True)
        return [(FD.gaussian_noise(batch, self.sigma), batch) for batch in clean.split(_BATCH_SIZE)]

    def sample_training_pairs(self) -> list[Pair]:
        return self._sample_pairs(self.crops.restrict_to_memory(), TRAINING_CROP_COUNT)

    def sample_validation_pairs(self, images: Images) -> list[Pair]:
        return self._sample_pairs(CropSampler(open_image_set(images), _CROP_SIZE), VALIDATION_CROP_COUNT)

    def sample_patches(self) -> Tensor:
        gray = self.crops.sample(_BATCH_SIZE, self.device)[0].mean(1)
        return view_blocks(gray, self.model.patch).reshape(-1, self.model.patch**2)

    def forward(self, progress: float) -> Tensor:
        clean = self.sample_patches()
        if progress >= self.greedy_share:
            result = self.model.denoise_patches(FD.gaussian_noise(clean, self.sigma))
            return (CONTRAST * (result - clean)).square().sum() / (2 * len(clean))
        depth = int(progress / self.greedy_share * len(self.model.layers))
        error, code = self.compute_layer_error(depth, clean, self.sampled)
        layer = self.model.layers[depth]
        weights = layer.encoder.weight.square().sum() + layer.decoder.weight.square().sum()
        return error + _SPARSITY_WEIGHT * compute_sparsity_penalty(code) + _WEIGHT_DECAY / 2 * weights

    def compute_layer_error(self, depth: int, patches: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
        """One layer's denoising error and code. The layers below it are held fixed."""
        model, clean = self.model, self.model.center_patches(patches)
        *below, layer = model.layers[: depth + 1]
        if sampled:
            both = torch.stack([model.center_patches(FD.gaussian_noise(patches, self.sigma)), clean])
            for fixed in below:
                both = fixed.encode(both).detach()
            return layer.compute_error(*both)
        # White noise, less its mean over the patch.
        covariance = CONTRAST * self.sigma**2 * model.center_patches(torch.eye(clean.shape[1], device=clean.device))
        with torch.no_grad():
            for fixed in below:
                clean = fixed.encode(clean)
                covariance = fixed.propagate_covariance(clean, covariance)
        return layer.compute_marginalized_error(clean, covariance)


def train_smsda(
    images: Images,
    training: Training | None = None,
    *,
    level: float = 25.0,
    sampled: bool = False,
    greedy_share: float = 0.3,
) -> StackedAutoEncoder:
    """Trains a stacked auto-encoder to remove white Gaussian noise from images like the given clean ones.

    Args:
        images: a directory, or a list, `Dataset` or `DataLoader` of images.
        training: by default 2 minutes.
        level: the noise's sigma, out of 255.
        sampled: draw the noise while training each layer, as SSDA does, instead of marginalizing it.
        greedy_share: the fraction of the run spent on single layers; the rest fine-tunes the stack.

    Raises:
        ValueError: if an option or an image is invalid, or the checkpoint is from another run.
        DivergedError: if training diverges.
    """
    training = (training or Training()).with_default_duration(minutes=2)
    check_number("level", level, 0.1, 255)
    check_number("greedy_share", greedy_share, 0, 1)
    with use_seed(torch.device("cpu"), training.seed):
        model = StackedAutoEncoder()
    train(SMSDA(model, CropSampler(open_image_set(images), _CROP_SIZE), level, sampled, greedy_share), training)
    return model
