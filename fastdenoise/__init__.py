"""Fused PyTorch ops for training denoisers.

Names load on first use, so that the command line starts without waiting for torch.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdenoise.backends import backend_for as backend_for
    from fastdenoise.backends import use_backend as use_backend
    from fastdenoise.inference.denoising import denoise as denoise
    from fastdenoise.models.pseudo_isp import PseudoISP as PseudoISP
    from fastdenoise.models.serialization import load_model as load_model
    from fastdenoise.models.serialization import save_model as save_model
    from fastdenoise.noise import BernoulliNoise as BernoulliNoise
    from fastdenoise.noise import GaussianNoise as GaussianNoise
    from fastdenoise.noise import ImpulseNoise as ImpulseNoise
    from fastdenoise.noise import PoissonGaussianNoise as PoissonGaussianNoise
    from fastdenoise.noise import SensorNoise as SensorNoise
    from fastdenoise.norm import SwitchNorm1d as SwitchNorm1d
    from fastdenoise.norm import SwitchNorm2d as SwitchNorm2d
    from fastdenoise.norm import SwitchNorm3d as SwitchNorm3d
    from fastdenoise.norm import SyncSwitchableNorm2d as SyncSwitchableNorm2d
    from fastdenoise.norm import SyncSwitchNorm as SyncSwitchNorm
    from fastdenoise.norm import calibrate_batch_average as calibrate_batch_average
    from fastdenoise.norm import convert_batchnorm as convert_batchnorm
    from fastdenoise.norm import convert_normalization as convert_normalization
    from fastdenoise.norm import convert_sync_switchnorm as convert_sync_switchnorm
    from fastdenoise.norm import freeze_normalization as freeze_normalization
    from fastdenoise.norm import fuse_activations as fuse_activations
    from fastdenoise.norm import get_parameter_groups as get_parameter_groups
    from fastdenoise.norm import mixture_weights as mixture_weights
    from fastdenoise.ohem import OHEMCrossEntropyLoss as OHEMCrossEntropyLoss
    from fastdenoise.ohem import PatchOHEMLoss as PatchOHEMLoss
    from fastdenoise.recipes.adaptation import adapt as adapt
    from fastdenoise.recipes.built_in import train_built_in as train_built_in
    from fastdenoise.recipes.noise2noise import train_noise2noise as train_noise2noise
    from fastdenoise.recipes.noise_fitting import fit_pseudo_isp as fit_pseudo_isp
    from fastdenoise.recipes.smsda import train_smsda as train_smsda
    from fastdenoise.training.config import Training as Training
    from fastdenoise.training.config import TrainingMetrics as TrainingMetrics
    from fastdenoise.training.trainer import DivergedError as DivergedError

# Python started in a checkout finds this directory first; triton_kernels is in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

_MODULE_OF_NAME = {
    "denoise": "inference.denoising",
    "backend_for": "backends",
    "use_backend": "backends",
    "SwitchNorm1d": "norm",
    "SwitchNorm2d": "norm",
    "SwitchNorm3d": "norm",
    "SyncSwitchNorm": "norm",
    "calibrate_batch_average": "norm",
    "convert_batchnorm": "norm",
    "convert_sync_switchnorm": "norm",
    "SyncSwitchableNorm2d": "norm",
    "convert_normalization": "norm",
    "freeze_normalization": "norm",
    "fuse_activations": "norm",
    "get_parameter_groups": "norm",
    "mixture_weights": "norm",
    "OHEMCrossEntropyLoss": "ohem",
    "PatchOHEMLoss": "ohem",
    "BernoulliNoise": "noise",
    "GaussianNoise": "noise",
    "ImpulseNoise": "noise",
    "PoissonGaussianNoise": "noise",
    "SensorNoise": "noise",
    "PseudoISP": "models.pseudo_isp",
    "load_model": "models.serialization",
    "save_model": "models.serialization",
    "Training": "training.config",
    "TrainingMetrics": "training.config",
    "DivergedError": "training.trainer",
    "train_noise2noise": "recipes.noise2noise",
    "train_smsda": "recipes.smsda",
    "train_built_in": "recipes.built_in",
    "adapt": "recipes.adaptation",
    "fit_pseudo_isp": "recipes.noise_fitting",
}
__all__ = list(_MODULE_OF_NAME)


def __getattr__(name: str) -> Any:
    if name == "raw":
        return importlib.import_module(f"{__name__}.raw")
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF_NAME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
