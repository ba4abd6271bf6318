"""Fitting a PseudoISP to a camera's photos."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdenoise._checks import validate_integer
from fastdenoise.data.crops import CropSampler
from fastdenoise.data.datasets import Images, take_sources
from fastdenoise.data.loading import Scene
from fastdenoise.data.seeding import use_seed
from fastdenoise.devices import use_full_precision
from fastdenoise.inference.denoising import denoise
from fastdenoise.inference.tiling import select_evenly
from fastdenoise.models import spectra
from fastdenoise.models.noise_power import estimate_noise_power
from fastdenoise.models.pseudo_isp import PseudoISP, Size
from fastdenoise.noise.checks import check_image
from fastdenoise.noise.integers import convert_from_storage
from fastdenoise.recipes.photo_samples import sample_photo, sample_photos
from fastdenoise.training.config import Training
from fastdenoise.training.recipe import Recipe
from fastdenoise.training.trainer import train


class _Schedule(NamedTuple):
    steps: int
    batch: int
    crop: int
    learning_rate: float


SCHEDULES = {"cpu": _Schedule(150, 8, 32, 3e-3), "paper": _Schedule(14_000, 32, 60, 1e-4)}
_MAX_PHOTO_COUNT = 16
_MAX_LEVEL_RATIO = 2.0  # between photos of one camera at one ISO


class FitPseudoISP(Recipe):
    method_name = "FitPseudoISP"
    model: PseudoISP
    uses_muon = False

    def __init__(self, model: PseudoISP, pairs: Sequence[Tensor]) -> None:
        super().__init__()
        self.model = model
        _, self.batch, crop, self.learning_rate = SCHEDULES[model.settings["size"]]
        self.crops = CropSampler([Scene(pair, 0.0, 1.0) for pair in pairs], crop, transposes=False)
        self.settings = {**model.settings, **self.crops.settings}

    def forward(self, progress: float) -> Tensor:
        return self.model.loss(*self.crops.sample(self.batch, self.device))


def _convert_photo(name: str, photo: Tensor) -> Tensor:
    check_image(name, photo)
    if photo.dim() != 3 or len(photo) not in (1, 3) or min(photo.shape[1:]) < spectra.PATCH_SIZE:
        raise ValueError(
            f"{name} must be (1 or 3, H, W) with sides of {spectra.PATCH_SIZE} or more, got {tuple(photo.shape)}"
        )
    photo = convert_from_storage(photo.detach().cpu()).float()
    if not photo.isfinite().all():
        raise ValueError(f"{name} has pixels that are NaN or infinite")
    return photo


def _list_tensors(photos: Any) -> Sequence[Tensor] | None:
    """The photos of a tensor, a batch or a sequence of tensors. None for any other source."""
    if isinstance(photos, Tensor):
        return photos.unbind() if photos.dim() == 4 else [photos]
    is_tensor_list = isinstance(photos, (list, tuple)) and all(isinstance(photo, Tensor) for photo in photos)
    return photos if is_tensor_list else None


def _load_photos(noisy: Any, estimate: Any) -> list[Tensor]:
    """A bounded sample. Each item is (1, C, H, W), or (2, C, H, W) with the photo's estimate."""
    photos, estimates = _list_tensors(noisy), _list_tensors(estimate)
    if estimate is not None and (photos is None or estimates is None):
        kinds = f"{type(noisy).__name__} and {type(estimate).__name__}"
        raise TypeError(f"with an estimate, noisy and estimate must be tensors or lists of tensors, got {kinds}")
    if photos is None:
        is_file = isinstance(noisy, (str, Path)) and Path(noisy).is_file()
        samples = sample_photos([noisy] if is_file else take_sources(noisy, _MAX_PHOTO_COUNT), _MAX_PHOTO_COUNT)
        return [_convert_photo("each photo of noisy", sample)[None] for sample in samples]
    if estimates is not None and len(estimates) != len(photos):
        raise ValueError(f"noisy and estimate must have the same length, got {len(photos)} and {len(estimates)}")
    samples = []
    for index in select_evenly(range(len(photos)), _MAX_PHOTO_COUNT):
        suffix = f"[{index}]" if len(photos) > 1 else ""
        images = [_convert_photo(f"noisy{suffix}", photos[index])]
        if estimates is not None:
            images.append(_convert_photo(f"estimate{suffix}", estimates[index]))
            if images[1].shape != images[0].shape:
                shapes = f"{tuple(images[0].shape)}, got {tuple(images[1].shape)}"
                raise ValueError(f"estimate{suffix} must have the photo's shape, {shapes}")
        samples.append(torch.stack([sample_photo(image, (0.0, 1.0)) for image in images]))
    return samples


def _convert_to_even_rgb(images: Tensor) -> Tensor:
    height, width = (size // 2 * 2 for size in images.shape[-2:])
    return images[..., :height, :width].expand(*images.shape[:-3], 3, -1, -1)


def _calibrate_level(model: PseudoISP, pairs: Sequence[Tensor], built_in_estimates: Sequence[Tensor]) -> None:
    """Scales the noise to the power that it has over the whole photos, textured regions included."""
    model_powers, photo_powers = [], []
    for (photo, estimate), built_in_estimate in zip(pairs, built_in_estimates, strict=True):
        (noise,) = model.draw_unit_gain_noise(estimate[None])
        model_powers.append(spectra.compute_cross_power(noise, noise))
        photo_powers.append(estimate_noise_power(photo, estimate, built_in_estimate, noise))
    if not all(model_powers):
        return
    model.shaping *= math.sqrt(sum(photo_powers) / sum(model_powers))
    gains = [math.sqrt(power / model_power) for power, model_power in zip(photo_powers, model_powers, strict=True)]
    if max(gains) > _MAX_LEVEL_RATIO * min(gains):
        warnings.warn(
            f"the photos' noise has standard deviations from {math.sqrt(min(photo_powers)):.2g} to "
            f"{math.sqrt(max(photo_powers)):.2g}, and the model has their mean: fit one for each camera and ISO",
            stacklevel=3,
        )


def fit_pseudo_isp(
    noisy: Tensor | Images,
    estimate: Tensor | Sequence[Tensor] | None = None,
    training: Training | None = None,
    *,
    size: Size = "cpu",
    draws: int = 1,
    calibrate: bool = True,
) -> PseudoISP:
    """Learns the noise of one camera at one ISO, and returns a module that adds such noise to any image.

    Args:
        noisy: a photo (C, H, W) with white at 1 or at an integer dtype's maximum, a batch or a list of photos, a file,
            a list of files, or a directory. Up to 16 photos are used, and up to a megapixel of each.
        estimate: a denoiser's result for each tensor in `noisy`; by default the built-in model's.
        training: by default 150 steps for size "cpu", and the paper's 14,000 for "paper".
        size: of the networks, as in `PseudoISP`.
        draws: of each call of the module, as in `PseudoISP`.
        calibrate: takes the level from the built-in model's residual on the whole photos. With False it is that of
            the flattest regions, whose texture then counts as noise.

    Raises:
        TypeError: if `estimate` is given and `noisy` is not a tensor or a list of tensors.
        ValueError: if there is no photo, or one is not finite, has other than 1 or 3 channels or a side under 32.
    """
    draws = validate_integer("draws", draws)
    training = training or Training(progress_bar=size == "paper")
    if not (samples := _load_photos(noisy, estimate)):
        raise ValueError(f"noisy must contain at least one photo, got {noisy!r}")
    built_in_estimates = []
    if calibrate or estimate is None:
        built_in_estimates = [denoise(sample[0], device=training.device) for sample in samples]
    if estimate is None:
        samples = [torch.stack([photo, result]) for (photo,), result in zip(samples, built_in_estimates, strict=True)]
    with use_seed(torch.device("cpu"), training.seed), use_full_precision(torch.device("cpu")):
        model = PseudoISP(size)
        recipe = FitPseudoISP(model, [sample.expand(-1, 3, -1, -1).contiguous() for sample in samples])
        train(recipe, training.with_default_duration(steps=SCHEDULES[size].steps))
        model.match_spectrum(pairs := list(map(_convert_to_even_rgb, samples)))
        if calibrate:
            _calibrate_level(model, pairs, list(map(_convert_to_even_rgb, built_in_estimates)))
    model.draws = draws
    return model.requires_grad_(False)
