"""Noise2Noise (Lehtinen et al. 2018), and Neighbor2Neighbor (Huang et al. 2021) for single noisy images."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdenoise._checks import validate_integer
from fastdenoise.data.corruptions import Corruption, CustomCorruption, create_corruption
from fastdenoise.data.crops import CropSampler
from fastdenoise.data.datasets import Images, open_image_set
from fastdenoise.data.loading import Pair
from fastdenoise.data.neighbors import sample_neighbor_indices, subsample
from fastdenoise.data.seeding import use_seed
from fastdenoise.inference.module_adapter import adapt_module
from fastdenoise.models.denoiser import Denoiser, use_evaluation_mode
from fastdenoise.models.inpainting import InpaintingNetwork
from fastdenoise.models.normalization import Norm
from fastdenoise.models.serialization import describe_architecture
from fastdenoise.models.unet import FastUNet, PaperUNet
from fastdenoise.noise.modules import LevelRange
from fastdenoise.training.checkpoints import read_run_settings
from fastdenoise.training.config import Training
from fastdenoise.training.distributed import resolve_local_device
from fastdenoise.training.evaluation import TRAINING_CROP_COUNT, VALIDATION_CROP_COUNT
from fastdenoise.training.losses import CustomLoss, NamedLoss, create_loss
from fastdenoise.training.recipe import Recipe
from fastdenoise.training.trainer import train

_NEIGHBOR_WEIGHT = 2.0
_GRAY_CROP_PROBABILITY = 1 / 16
_CUSTOM_NETWORK_STRIDE = 16


def create_default_network(channel_count: int = 3, norm: Norm = "none") -> FastUNet:
    return FastUNet(channel_count, (48, 64, 96), norm, gated=True)


def _accepts_grayscale(model: nn.Module) -> bool:
    if isinstance(model, Denoiser):
        return model.channels == 1
    with use_evaluation_mode(model), torch.no_grad():
        return adapt_module(model, 1, next(model.parameters(), torch.empty(0)).device) is not None


class Noise2Noise(Recipe):
    """`swaps_shots` says that source and target are two noisy shots, so that either can be the input."""

    method_name = "Noise2Noise"
    learning_rate = 3e-3

    def __init__(
        self,
        model: nn.Module,
        crops: CropSampler,
        batch_size: int,
        *,
        corruption: Corruption | CustomCorruption | None = None,
        loss: NamedLoss | CustomLoss | None = None,
        clean_targets: bool = False,
        swaps_shots: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.crops, self.batch_size, self.corruption = model, crops, batch_size, corruption
        self.loss = loss or NamedLoss(corruption.loss if corruption else "l2", None)
        self.clean_targets, self.swaps_shots = clean_targets, swaps_shots
        self.allows_bfloat16 = crops.is_8_bit
        # As `denoise` does, gives such a network each color site as a grayscale image.
        self._separates_sites = crops.images.mosaic != "none" and _accepts_grayscale(model)
        architecture = describe_architecture(model)
        self.settings = {
            "network": architecture.get("architecture", type(model).__name__),
            **architecture.get("settings", {}),
            **crops.settings,
            "mosaic": crops.images.mosaic,
            "noise": corruption and corruption.kind,
            "level": corruption and corruption.level,
            "batch": batch_size,
            "paired": crops.shot_count == 2,
            "loss": self.loss.name,
            "ohem": self.loss.ohem,
            "clean_targets": clean_targets,
        }

    def prepare(self, step: int, progress: float) -> None:
        self.crops.seek(step * self.batch_size)

    def predict(self, source: Tensor) -> Tensor:
        if self._separates_sites:
            return self._run_network(source.flatten(0, 1)[:, None]).reshape(source.shape)
        return self._run_network(source)

    def _run_network(self, source: Tensor) -> Tensor:
        height, width = source.shape[2:]
        padded, padding = source, 0
        if not isinstance(self.model, Denoiser):
            # Small images reduce the crop size, and a custom network may downsample. It may also work in place.
            padding = -height % _CUSTOM_NETWORK_STRIDE
            padded = F.pad(source, (0, padding, 0, padding), "replicate") if padding else source.clone()
        result = self.model(padded)
        if not isinstance(result, Tensor) or result.shape != padded.shape:
            actual = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"network must return a tensor of its input's shape, {tuple(padded.shape)}, got {actual}")
        return result[..., :height, :width] if padding else result

    def forward(self, progress: float) -> Tensor:
        shots, masks = self.crops.sample(self.batch_size, self.device), None
        if self.corruption:
            clean = shots[0]
            # A third draw ranks the patches: the target's own noise would bias the selection.
            shots, masks = self.corruption(clean, 3 if self.loss.ohem else 2)
            if self.clean_targets:
                shots[1:], masks = clean, None
            if self.corruption.is_additive:
                shots[0, 3::4].clamp_(0, 1)  # as in a saved file; a clipped target would be biased
        elif self.swaps_shots and torch.rand(()) < 0.5:
            shots = shots.flip(0)
        if self.crops.channel_count == 3 and torch.rand(()) < self.batch_size * _GRAY_CROP_PROBABILITY:
            shots[:, 0] = shots[:, 0, 1:2].clone()  # so that an RGB model can also denoise grayscale
        source, *targets = shots if len(shots) > 1 else self._sample_neighbor_pair(shots[0], progress)
        target_masks: list[Tensor | None] = [None] * len(targets) if masks is None else list(masks[1:])
        return self.loss(self.predict(source), targets, target_masks, progress)

    @torch.no_grad()
    def _sample_neighbor_pair(self, noisy: Tensor, progress: float) -> Pair:
        first, second = sample_neighbor_indices(noisy)
        source, target, denoised = subsample(noisy, first), subsample(noisy, second), self.predict(noisy)
        gap = subsample(denoised, first) - subsample(denoised, second)
        # The paper's d² + γ(d − gap)² is, but for a factor and a constant, the squared distance to this target.
        gamma = _NEIGHBOR_WEIGHT * progress
        return source, target + gap * (gamma / (1 + gamma))

    def _sample_pairs(self, crops: CropSampler, crop_count: int) -> list[Pair]:
        pairs = []
        for _ in range(0, crop_count, self.batch_size):
            shots = crops.sample(self.batch_size, self.device).expand(-1, -1, self.crops.channel_count, -1, -1)
            source, *targets = shots.contiguous()
            if targets:
                pairs.append((source, targets[0]))
            elif self.corruption:
                pairs.append((self.corruption(source)[0][0], source))
            else:
                first, second = sample_neighbor_indices(source)
                pairs.append((subsample(source, first), subsample(source, second)))
        return pairs

    def sample_training_pairs(self) -> list[Pair]:
        return self._sample_pairs(self.crops.restrict_to_memory(), TRAINING_CROP_COUNT)

    def sample_validation_pairs(self, images: Images) -> list[Pair]:
        image_set = open_image_set(images, mosaic=self.crops.images.mosaic)
        crops = CropSampler(image_set, self.crops.size, self.crops.transposes)
        actual, expected = crops.channel_count, self.crops.channel_count
        if actual != expected and (actual, expected) != (1, 3):
            raise ValueError(f"validation images must have {expected} channels, as in training, got {actual}")
        if crops.shot_count < self.crops.shot_count:
            # Neighboring pixels may share their noise, and would then score a model that removes none highest.
            raise ValueError("training on pairs needs validation pairs (--validation-pairs), got single images")
        return self._sample_pairs(crops, VALIDATION_CROP_COUNT)


def train_noise2noise(
    images: Images,
    training: Training | None = None,
    *,
    pairs: Images | None = None,
    noise: str | Callable[[Tensor], Any] | None = None,
    level: LevelRange | None = None,
    network: Literal["fast", "paper"] | nn.Module = "fast",
    norm: Norm = "none",
    ohem: float | None = None,
    batch: int = 16,
    crop: int = 64,
    loss: str | Callable[[Tensor, Tensor], Tensor] | None = None,
    clean_targets: bool = False,
    mosaic: str = "auto",
) -> Any:
    """Trains a denoiser without clean targets, and returns it on the CPU, in evaluation mode.

    Args:
        images: a directory, or a list, `Dataset` or `DataLoader` of images or of (source, target) pairs. An image
            is a file, a tensor (C, H, W) or an array (H, W, C), with any number of channels.
        training: by default 10 minutes.
        pairs: a second noisy shot of each scene. Directories are matched by name, and lists by index.
        noise: or a corruption to apply to `images`: "gaussian", "poisson", "poisson-gaussian", "sensor", "bernoulli",
            "impulse", "text", a noise module, a `PseudoISP`, or a callable from a batch (N, C, H, W) to a noisy one.
            With neither pairs nor noise, `images` are single noisy shots, whose noise must be independent from pixel
            to pixel.
        level: of a named corruption, or a (low, high) range; by default the paper's range.
        network: "fast", "paper", or a custom module, which is trained in place.
        norm: "switch" adds `SwitchNorm2d` layers to a named network.
        ohem: train on only this ratio of each crop's 16×16 patches, the hardest.
        batch: the number of crops in each step, in each process.
        crop: their side, which is reduced if an image is smaller.
        loss: in place of the corruption's own: a loss name of `patch_loss`, or a callable of (result, target).
        clean_targets: with `noise`, use the uncorrupted images as targets.
        mosaic: for single-channel images, their Bayer pattern such as "RGGB", "none" for grayscale, or "auto" to
            detect mosaics. A mosaic is packed into 4 channels.

    Raises:
        ValueError: if an option or an image is invalid, or the checkpoint is from another run.
        DivergedError: if training diverges.
    """
    training = (training or Training()).with_default_duration(minutes=10)
    if noise is not None and pairs is not None:
        raise ValueError("pairs and noise are mutually exclusive")
    if noise is None and (level is not None or clean_targets):
        raise ValueError(f"level and clean_targets require noise, got level={level!r}, clean_targets={clean_targets}")
    if not isinstance(network, nn.Module) and network not in ("fast", "paper"):
        raise ValueError(f"network must be 'fast', 'paper' or a module, got {network!r}")
    batch, crop = validate_integer("batch", batch), validate_integer("crop", crop, 16)
    device, stored_settings = resolve_local_device(training.device), read_run_settings(training)
    with use_seed(torch.device("cpu"), training.seed):
        corruption = None if noise is None else create_corruption(noise, level, crop, device)
        criterion = create_loss((corruption.loss if corruption else "l2") if loss is None else loss, ohem, device)
        image_set = open_image_set(images, pairs, stored_settings.get("mosaic", mosaic) if mosaic == "auto" else mosaic)
        is_paired = len(image_set.scenes[0].shots) == 2
        if is_paired and corruption:
            raise ValueError("noise cannot be combined with images that are (source, target) pairs")
        # A real sensor's noise can differ between rows and columns, so real shots are flipped but not transposed.
        crops = CropSampler(image_set, crop if is_paired or corruption else 2 * crop, transposes=bool(corruption))
        if isinstance(network, nn.Module):
            model = network
        elif network == "paper":
            model = PaperUNet(crops.channel_count, norm)
        elif stored_settings.get("network") == "FastUNet":  # the run may have started with other defaults
            model = FastUNet(crops.channel_count, stored_settings["widths"], norm, stored_settings.get("gated", False))
        elif corruption and corruption.kind == "bernoulli":
            model = InpaintingNetwork(crops.channel_count, norm=norm)
        else:
            model = create_default_network(crops.channel_count, norm)
    options: dict[str, Any] = {"clean_targets": clean_targets, "swaps_shots": pairs is not None}
    train(Noise2Noise(model, crops, batch, corruption=corruption, loss=criterion, **options), training)
    return model
