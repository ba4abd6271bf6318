"""Adapting a denoiser to some photos' noise: denoise, fit a noise model, synthesize, fine-tune, and again."""

import copy
import functools
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdenoise.data.crops import CropSampler
from fastdenoise.data.datasets import Images, open_image_set, take_sources
from fastdenoise.data.image_set import ImageSet
from fastdenoise.data.loading import Pair, Scene, compute_checksum
from fastdenoise.data.seeding import use_seed
from fastdenoise.data.synthetic.cameras import simulate_optics
from fastdenoise.data.synthetic.pool import ScenePool, SceneWeights
from fastdenoise.inference.denoising import Model
from fastdenoise.inference.tiling import select_evenly
from fastdenoise.models.denoiser import Denoiser
from fastdenoise.models.pseudo_isp import PseudoISP
from fastdenoise.models.residual_noise import ResidualNoise
from fastdenoise.models.serialization import load_denoiser
from fastdenoise.recipes.model_comparison import AdaptationResult, run_denoiser
from fastdenoise.recipes.noise_fitting import fit_pseudo_isp
from fastdenoise.recipes.photo_samples import convert_channels, sample_photos, tile_color_sites
from fastdenoise.training.config import Training
from fastdenoise.training.distributed import resolve_local_device
from fastdenoise.training.losses import ERROR_FLOOR, compute_log_error
from fastdenoise.training.recipe import Recipe
from fastdenoise.training.trainer import train

_CROP_SIZE = 64
_PHOTOS_PER_STEP = 4
_CROPS_PER_PHOTO = 4
_CLEAN_PROBABILITY = 0.25
_POOL_SIZE, _SCENE_WEIGHTS = 48, SceneWeights(0.85, 0.03, 0.06, 0.06, 0, 0)
_STEPS_PER_MINUTE = 500
# A denoiser that leaves more of the noise than this makes estimates too noisy to learn from.
_MAX_TRUSTED_NOISE_RATIO = 0.25
# And one that is trusted removes most of it, so a higher estimate of the noise is partly texture.
_MAX_NOISE_PER_REMOVED = 1.3
_TRUST_PHOTO_COUNT = 3
_FLOOR_RATIO = 0.3


class AdaptationBudget(NamedTuple):
    """Fitting takes seconds for each photo and round, so a short run has fewer of both."""

    photo_count: int
    round_count: int

    @classmethod
    def for_training(cls, training: Training) -> "AdaptationBudget":
        minutes = training.minutes or (training.steps or 0) / _STEPS_PER_MINUTE
        return cls(min(max(int(8 * minutes), 2), 24), min(max(int(minutes / 3), 1), 3))


class Adaptation(Recipe):
    method_name = "Adaptation"
    error_floor = ERROR_FLOOR
    trusted_learning_rate, untrusted_learning_rate = 7e-4, 2.5e-3

    def __init__(
        self, model: nn.Module, photos: Sequence[Tensor], clean: ImageSet | None, round_count: int, training: Training
    ) -> None:
        super().__init__()
        self.channels = model.channels if isinstance(model, Denoiser) else max(map(len, photos))
        self.photos = [part for photo in photos for part in photo.split(self.channels)]
        # Synthetic noise is clipped where the photo's is.
        self.limits = [(min(photo.min().item(), 0), max(photo.max().item(), 1)) for photo in self.photos]
        self.crop = min(_CROP_SIZE, *(min(photo.shape[1:]) // 16 * 16 for photo in photos))
        self.clean = CropSampler(clean, self.crop) if clean else None
        self.crop = self.clean.size // 16 * 16 if self.clean else self.crop
        self.learning_rate = self.trusted_learning_rate
        self.model, self.round_count, self.seed = model, round_count, training.seed
        # All else about a round follows from the model that it began with, so a checkpoint needs only that.
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        self.teacher_round, self.is_teacher_trusted = 0, False
        self.prepared_round: int | None = None
        self.settings = {
            "pixels": sum(photo.numel() for photo in photos),
            "image checksum": compute_checksum(Scene(photo[None], 0.0, 1.0) for photo in photos),
            "clean": self.clean and self.clean.settings,
        }

    def get_state(self) -> dict[str, Tensor]:
        return {
            **self.teacher.state_dict(prefix="teacher."),
            "teachers_round": torch.tensor(self.teacher_round),
            "teacher_is_trusted": torch.tensor(self.is_teacher_trusted),
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.teacher.load_state_dict({name: state[f"teacher.{name}"] for name in self.teacher.state_dict()})
        self.teacher_round, self.is_teacher_trusted = int(state["teachers_round"]), bool(state["teacher_is_trusted"])

    def run_teacher(self, photo: Tensor) -> Tensor:
        return run_denoiser(self.teacher, photo, self.channels, self.device)

    def estimate_clean_image(self, photo: Tensor) -> Tensor:
        """The mean over four flips, which is a little better than the teacher itself."""
        flips = (), (1,), (2,), (1, 2)
        return torch.stack([self.run_teacher(photo.flip(flip)).flip(flip) for flip in flips]).mean(0)

    def fit_isp(self, photo: Tensor, estimate: Tensor) -> PseudoISP:
        # A level from the built-in model's residual would leave out the noise that it has yet to learn.
        training = Training(seed=self.seed, device=self.device, progress_bar=False)
        return fit_pseudo_isp(photo, estimate, training, calibrate=False)

    def measure_residual_noise_ratio(self, photo: Tensor, noise_model: PseudoISP) -> float:
        """Of the power of the photo's synthetic noise, after the teacher, on an image with no detail to protect."""
        smooth = F.interpolate(F.avg_pool2d(photo[None, :, :512, :512], 32), scale_factor=32.0, mode="bilinear")[0]
        noise = noise_model.noise(smooth)
        return float((self.run_teacher(smooth + noise) - smooth).square().sum() / (noise.square().sum() + 1e-12))

    def fit_noise_models(self) -> Sequence[nn.Module]:
        """Also decides on trust: a PseudoISP has the spectrum of flat regions, with what the teacher misses."""
        pairs = list(zip(self.photos, self.estimates, strict=True))
        isps = {index: self.fit_isp(*pairs[index]) for index in select_evenly(range(len(pairs)), _TRUST_PHOTO_COUNT)}
        with use_seed(torch.device("cpu"), self.seed):
            ratio = median(self.measure_residual_noise_ratio(self.photos[index], isp) for index, isp in isps.items())
        self.is_teacher_trusted = ratio < _MAX_TRUSTED_NOISE_RATIO
        # A teacher that has only just learned the noise still leaves too much of it for its residual to serve.
        if self.is_start_trusted:
            return [self.fit_trusted_noise_model(*pair) for pair in pairs]
        models = [isps.get(index) or self.fit_isp(*pair) for index, pair in enumerate(pairs)]
        if self.is_teacher_trusted:
            with use_seed(torch.device("cpu"), self.seed):
                for (photo, estimate), isp in zip(pairs, models, strict=True):
                    max_std = _MAX_NOISE_PER_REMOVED * (photo - estimate).std()
                    isp.shaping *= (max_std / (isp.noise(estimate).std() + 1e-12)).clamp_max(1)
        return models

    def fit_trusted_noise_model(self, photo: Tensor, estimate: Tensor) -> nn.Module:
        return ResidualNoise(photo, estimate)

    def prepare(self, step: int, progress: float) -> None:
        if self.clean:
            self.clean.seek(step * _PHOTOS_PER_STEP * _CROPS_PER_PHOTO)
        round_index = int(progress * self.round_count)
        # A trusted teacher stays: training on its estimates smooths a little, and rounds would compound that.
        if self.prepared_round is not None and (self.is_teacher_trusted or round_index == self.prepared_round):
            self.prepared_round = round_index
            return
        if round_index != self.teacher_round and not self.is_teacher_trusted:
            self.teacher.load_state_dict(self.model.state_dict())
            self.teacher_round = round_index
        self.estimates = list(map(self.estimate_clean_image, self.photos))
        self.noise_models = self.fit_noise_models()
        self.learning_rate = self.trusted_learning_rate if self.is_teacher_trusted else self.untrusted_learning_rate
        self.crops = [
            CropSampler([Scene(estimate[None], 0.0, 1.0)], self.crop, transposes=False) for estimate in self.estimates
        ]
        for noise_model in self.noise_models:
            noise_model.to(self.device)
        self.prepared_round = round_index

    @property
    def is_start_trusted(self) -> bool:
        return self.is_teacher_trusted and self.teacher_round == 0

    def average_with_teacher_weights(self) -> None:
        """Averaging with a good start keeps most of the gain, and softens the loss where the noise was misjudged."""
        if self.is_start_trusted:
            for trained, original in zip(self.model.parameters(), self.teacher.parameters(), strict=True):
                trained.data.lerp_(original, 0.5)

    @functools.cached_property
    def pool(self) -> ScenePool:
        with use_seed(self.device, self.seed, "pool"):
            return ScenePool(_POOL_SIZE, self.crop, self.device)

    def sample_other_images(self, count: int) -> Tensor:
        if self.clean:
            return self.clean.sample(count, self.device)[0, ..., : self.crop, : self.crop]
        return simulate_optics(self.pool.sample_crops(count, _SCENE_WEIGHTS, unscaled_ratio=0.12))

    def synthesize_pairs(self, index: int) -> Tensor:
        """(2, crops, C, crop, crop): inputs and targets with one photo's noise."""
        if self.is_teacher_trusted:
            clean = self.crops[index].sample(_CROPS_PER_PHOTO, self.device)[0]
        else:
            clean = convert_channels(self.sample_other_images(_CROPS_PER_PHOTO), len(self.photos[index]))
        return torch.stack([self.noise_models[index](clean).clamp(*self.limits[index]), clean])

    def sample_batch(self) -> Pair:
        pairs = list(map(self.synthesize_pairs, torch.randint(len(self.photos), (_PHOTOS_PER_STEP,)).tolist()))
        if torch.rand(()) < _CLEAN_PROBABILITY:  # so that the model still leaves images without noise alone
            pairs[0] = self.sample_other_images(_CROPS_PER_PHOTO).expand(2, -1, -1, -1, -1)
        crops = torch.stack([convert_channels(pair, self.channels) for pair in pairs], dim=1)
        if self.is_start_trusted:
            # A blind model estimates the noise better from 2×2 crops. A weak model learns more slowly with the seams.
            noisy, clean = torch.cat(torch.cat(crops.unbind(2), dim=-1).chunk(2, dim=-1), dim=-2)
        else:
            noisy, clean = crops.flatten(1, 2)
        return noisy, clean

    def sample_training_pairs(self) -> list[Pair]:
        return [] if self.prepared_round is None else [self.sample_batch()]

    def forward(self, progress: float) -> Tensor:
        noisy, clean = self.sample_batch()
        # A floor that follows the noise keeps a clean image from outweighing all the others.
        return compute_log_error(self.model(noisy), clean, ERROR_FLOOR + _FLOOR_RATIO * (noisy - clean).square().mean())


def run_adaptation(
    images: Images,
    training: Training,
    model: Model = None,
    clean: Images | None = None,
    skip_bad: bool = False,
    recipe_type: type[Adaptation] = Adaptation,
) -> AdaptationResult:
    """The arguments are those of `adapt`. `training` has a duration."""
    if model is None and training.resume:  # the built-in model may be another than when the run began
        model = training.checkpoint
    start = model if isinstance(model, nn.Module) else load_denoiser(model)
    network = copy.deepcopy(start).float()
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise ValueError("the model has no parameters that require a gradient")
    budget, device = AdaptationBudget.for_training(training), resolve_local_device(training.device)
    photos = sample_photos(take_sources(images, budget.photo_count), budget.photo_count, skip_bad)
    if not photos and not skip_bad:
        raise ValueError("there are no images to adapt to")
    photos = list(map(tile_color_sites, photos))
    if channel_counts := {*map(len, photos), network.channels if isinstance(network, Denoiser) else 1} - {1, 3}:
        raise ValueError(
            f"images and model must have 1 or 3 channels, got {min(channel_counts)}; use train_noise2noise"
        )
    if not photos:
        return AdaptationResult(start, network, None, True)
    with use_seed(device, training.seed):
        clean_set = None if clean is None else open_image_set(clean)
        recipe = recipe_type(network, photos, clean_set, budget.round_count, training)
    train(recipe, training)
    recipe.average_with_teacher_weights()
    return AdaptationResult(start, network, recipe.channels, recipe.is_start_trusted)


def adapt(
    images: Images,
    training: Training | None = None,
    *,
    model: Model = None,
    clean: Images | None = None,
    skip_bad: bool = False,
) -> Any:
    """Returns a copy of a denoiser that is adapted to the noise of `images`, with no clean version of them.

    Args:
        images: a directory, or a list, `Dataset` or `DataLoader` of grayscale or RGB images. They may mix cameras
            and ISO levels.
        training: by default 10 minutes.
        model: a model file, or any module that maps (N, C, H, W) with white at 1 to the same; by default the
            built-in model.
        clean: unrelated clean images to put the noise on, in place of generated ones.
        skip_bad: pass over images that are broken or too small, rather than raise. If all are, the copy is unchanged.

    Raises:
        ValueError: if an option or an image is invalid, or the checkpoint is from another run.
        DivergedError: if training diverges.
    """
    training = (training or Training()).with_default_duration(minutes=10)
    return run_adaptation(images, training, model, clean, skip_bad).adapted
