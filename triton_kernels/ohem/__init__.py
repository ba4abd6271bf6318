"""Plans the Triton kernels of the mining ops."""

from .losses import plan_loss_gradients
from .patch_launchers import plan_patch_gradients, plan_patch_losses
from .pixel_launchers import plan_pixel_gradients, plan_pixel_losses
from .regions import plan_region_selection
from .select import plan_selection
from .suppress import plan_suppression

__all__ = [
    "plan_loss_gradients",
    "plan_patch_gradients",
    "plan_patch_losses",
    "plan_pixel_gradients",
    "plan_pixel_losses",
    "plan_region_selection",
    "plan_selection",
    "plan_suppression",
]
