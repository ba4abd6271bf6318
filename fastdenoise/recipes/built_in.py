"""How the built-in model is trained: on synthetic images and noise only."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.data.loading import Pair
from fastdenoise.data.seeding import use_seed
from fastdenoise.data.synthetic.pairs import generate_pairs
from fastdenoise.data.synthetic.pool import ScenePool
from fastdenoise.models.block_features import BLOCK_SIDE, BlockFeatures, invert_unit, measure_blocks, measure_spectrum
from fastdenoise.models.denoiser import Denoiser
from fastdenoise.models.equivariant import EquivariantUNet
from fastdenoise.models.serialization import load_denoiser
from fastdenoise.training.checkpoints import read_run_settings
from fastdenoise.training.config import Training
from fastdenoise.training.distributed import get_rank, resolve_local_device
from fastdenoise.training.losses import ERROR_FLOOR, compute_log_error
from fastdenoise.training.recipe import Recipe
from fastdenoise.training.trainer import train

_CROPS_PER_SIDE = 3
# Generating a batch costs as much as four steps, so each is cropped many times. With fewer images in between, the
# profiler would memorize them.
_CACHED_IMAGE_COUNT, _CPU_STEPS_PER_BATCH, _ACCELERATOR_STEPS_PER_BATCH = 1024, 20, 4
# Small crops learn more in the same time. Larger ones at the end show the coarse levels more than their padding.
_LARGE_CROP_PROGRESS = 0.7
_JPEG_PERIOD = 8

# The terms of the loss's floor. Without them, flat crops and clean images would dominate.
_NOISE_FLOOR_RATIO, _MIN_FLOOR = 0.1, 1e-10
_FIRST_TEXTURE_RATIO, _LAST_TEXTURE_RATIO = 0.15, 0.015
_MAX_TEXTURE_SIGMA = 0.04  # or the noise in dense text would not count
# The true noise supervises the profile directly, which is faster than through the U-Net.
_LEVEL_WEIGHT, _SPECTRUM_WEIGHT = 0.1, 0.3
_MIN_NOISE_POWER = 0.01  # in square units


class Scale(NamedTuple):
    """Crops in a batch, their side, and the scenes that they are cut from; all multiples of 16."""

    batch: int
    crop: int
    pool: int


CPU_SCALE, ACCELERATOR_SCALE = Scale(16, 64, 768), Scale(64, 96, 8192)


class _Batch(NamedTuple):
    """Images that are larger than a crop. The noise profile is that of a whole image, as in inference."""

    noisy: Tensor
    clean: Tensor
    blocks: BlockFeatures
    noise_power: Tensor
    noise_spectrum: Tensor

    @classmethod
    def from_pair(cls, noisy: Tensor, clean: Tensor) -> "_Batch":
        blocks = measure_blocks(noisy)
        noise = noisy - clean
        spectrum = measure_spectrum(noise * invert_unit(blocks.unit))
        return cls(noisy, clean, blocks, noise.square().mean((1, 2, 3), keepdim=True), spectrum)


def _compute_level_error(log_sigma: Tensor, noise: Tensor) -> Tensor:
    """Compares the estimated and the true noise power of each block. `noise` is in the profile's units."""
    estimated = F.avg_pool2d((2 * log_sigma).exp(), BLOCK_SIDE // 2)
    actual = F.avg_pool2d(noise.square(), BLOCK_SIDE)
    return F.smooth_l1_loss(estimated.log(), (actual + _MIN_NOISE_POWER).log())


class BuiltInRecipe(Recipe):
    method_name = "BuiltInRecipe"
    learning_rate = 2e-3  # 3e-3 without clipping diverges
    gradient_clip_norm = 1.5
    allows_bfloat16 = True  # only the network's normalized input and its correction are rounded
    error_floor = ERROR_FLOOR

    def __init__(self, model: Denoiser, scale: Scale, device: torch.device, seed: int) -> None:
        super().__init__()
        self.model = model
        self.scale, self.seed, self.pool = scale, seed, ScenePool(scale.pool, _CROPS_PER_SIDE * scale.crop, device)
        self.settings = {**model.settings, "batch": scale.batch, "crop": scale.crop, "pool": scale.pool}
        self._batches: dict[int, tuple[int, _Batch]] = {}
        self._slot_count = max(_CACHED_IMAGE_COUNT // scale.batch, 1)
        self._steps_per_batch = _CPU_STEPS_PER_BATCH if device.type == "cpu" else _ACCELERATOR_STEPS_PER_BATCH

    def sample_training_pairs(self) -> list[Pair]:
        return [generate_pairs(self.pool, self.scale.batch)]

    def prepare(self, step: int, progress: float) -> None:
        """Takes the cache's slots in turn. Their batches are replaced at staggered steps."""
        visit_count, slot = divmod(step, self._slot_count)
        generation = (visit_count + slot) // self._steps_per_batch
        if slot not in self._batches or self._batches[slot][0] != generation:
            with use_seed(self.device, self.seed, "batch", slot, generation, get_rank()):
                self._batches[slot] = generation, _Batch.from_pair(*generate_pairs(self.pool, self.scale.batch))
        self._batch = self._batches[slot][1]

    def _sample_crops(self, progress: float) -> Pair:
        crop = self.scale.crop
        crop += crop // (2 * BLOCK_SIDE) * BLOCK_SIDE if progress > _LARGE_CROP_PROGRESS else 0
        is_aligned, *flips = torch.randint(2, (3,)).tolist()
        period = _JPEG_PERIOD if is_aligned else 1
        top, left = (period * torch.randint((self.pool.crop - crop) // period + 1, (2,))).tolist()
        dims = [dim for dim, flip in zip((2, 3), flips, strict=True) if flip]
        noisy, clean = (images[..., top : top + crop, left : left + crop].flip(dims) for images in self._batch[:2])
        return noisy, clean

    def forward(self, progress: float) -> Tensor:
        batch, (noisy, clean) = self._batch, self._sample_crops(progress)
        if not isinstance(self.model, EquivariantUNet):  # the BlindUNet of a checkpoint from release 0.3.0
            return compute_log_error(self.model(noisy.clamp(-1, 2)), clean.clamp(-1, 2), ERROR_FLOOR)
        with torch.autocast(self.device.type, enabled=False):
            profile = self.model.profiler(batch.blocks)
        denoised, log_sigma = self.model.predict(noisy, profile)
        texture_ratio = _LAST_TEXTURE_RATIO * (_FIRST_TEXTURE_RATIO / _LAST_TEXTURE_RATIO) ** (1 - progress) ** 2
        texture_power = profile.unit.clamp_max(_MAX_TEXTURE_SIGMA).square()
        floor = _NOISE_FLOOR_RATIO * batch.noise_power + texture_ratio * texture_power + _MIN_FLOOR
        level_error = _compute_level_error(log_sigma, (noisy - clean) * invert_unit(profile.unit))
        log_spectrum = (batch.noise_spectrum + _MIN_NOISE_POWER).log() / 3
        spectrum_error = F.smooth_l1_loss(profile.embedding[:, : log_spectrum.shape[1]], log_spectrum, beta=0.2)
        error = compute_log_error(denoised, clean, floor[:, 0])
        return error + _LEVEL_WEIGHT * level_error + _SPECTRUM_WEIGHT * spectrum_error


def train_built_in(training: Training | None = None, scale: Scale | None = None) -> Denoiser:
    """Trains a model like the built-in one from random weights, on synthetic images.

    Args:
        training: by default 60 minutes.
        scale: (batch size, crop side, scene count), all multiples of 16. The default is (16, 64, 768) on a CPU, and
            (64, 96, 8192) on an accelerator.

    Raises:
        DivergedError: if training diverges.
    """
    training = (training or Training()).with_default_duration(minutes=60)
    device = resolve_local_device(training.device)
    stored = read_run_settings(training)
    scale = scale or (CPU_SCALE if device.type == "cpu" else ACCELERATOR_SCALE)._replace(
        **{name: stored[name] for name in Scale._fields if name in stored}
    )
    with use_seed(device, training.seed, get_rank()):
        model: Denoiser = EquivariantUNet()  # also when resuming, so that the pool gets the same random numbers
        model = load_denoiser(training.checkpoint) if stored else model
        recipe = BuiltInRecipe(model, scale, device, training.seed)
    train(recipe, training)
    return model
