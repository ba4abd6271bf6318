"""Per-patch losses and online hard example mining."""

from fastdenoise.ohem.crops import Crops, hardest_crops
from fastdenoise.ohem.losses import ohem_loss
from fastdenoise.ohem.modules import OHEMCrossEntropyLoss, PatchOHEMLoss
from fastdenoise.ohem.ops import Selection, ohem_cross_entropy, patch_loss, patch_ohem_loss
from fastdenoise.ohem.regions import select_hard_rois

__all__ = [
    "Crops",
    "OHEMCrossEntropyLoss",
    "PatchOHEMLoss",
    "Selection",
    "hardest_crops",
    "ohem_cross_entropy",
    "ohem_loss",
    "patch_loss",
    "patch_ohem_loss",
    "select_hard_rois",
]
