"""Switchable Normalization (Luo et al., ICLR 2019)."""

from fastdenoise.norm.calibration import calibrate_batch_average
from fastdenoise.norm.conversion import convert_batchnorm, convert_normalization
from fastdenoise.norm.fusion import fuse_activations
from fastdenoise.norm.mixtures import mixture_weights
from fastdenoise.norm.modules import SwitchNorm, SwitchNorm1d, SwitchNorm2d, SwitchNorm3d
from fastdenoise.norm.ops import switch_norm
from fastdenoise.norm.synchronised import SyncSwitchableNorm2d, SyncSwitchNorm, convert_sync_switchnorm
from fastdenoise.norm.timm_registration import register_with_timm
from fastdenoise.norm.training_tools import freeze_normalization, get_parameter_groups

__all__ = [
    "SwitchNorm",
    "SwitchNorm1d",
    "SwitchNorm2d",
    "SwitchNorm3d",
    "SyncSwitchNorm",
    "SyncSwitchableNorm2d",
    "calibrate_batch_average",
    "convert_batchnorm",
    "convert_normalization",
    "convert_sync_switchnorm",
    "freeze_normalization",
    "fuse_activations",
    "get_parameter_groups",
    "mixture_weights",
    "switch_norm",
]

register_with_timm()
