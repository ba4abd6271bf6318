"""Draws docs/images/ohem_patches.jpg: the patches that mining keeps on a real photo.

python -m benchmarks.figures.ohem
"""

import matplotlib.pyplot as plt
import torch
from skimage import data, filters

from fastdenoise.ohem import patch_ohem_loss

PATCH = 16
RATIO = 0.25
SIGMA = 25 / 255


def main() -> None:
    torch.manual_seed(0)
    clean = torch.from_numpy(data.astronaut()) / 255
    noisy = clean + SIGMA * torch.randn_like(clean)
    blurred = torch.from_numpy(filters.gaussian(noisy.numpy(), sigma=1.5, channel_axis=-1))
    prediction, target = (image.permute(2, 0, 1)[None] for image in (blurred, clean))
    _, kept, scores = patch_ohem_loss(prediction, target, PATCH, RATIO, return_selection=True)

    is_kept = kept[0].repeat_interleave(PATCH, 0).repeat_interleave(PATCH, 1)[..., None]
    panels = {
        "Prediction: the noisy photo, blurred": blurred.clamp(0, 1),
        "L1 loss of each patch": scores[0],
        f"The hardest {RATIO:.0%}": torch.where(is_kept, clean, clean / 4),
    }
    figure, axes = plt.subplots(1, len(panels), figsize=(12, 4.3), layout="constrained")
    for axis, (title, image) in zip(axes, panels.items(), strict=True):
        axis.imshow(image, cmap="magma")
        axis.set_title(title)
        axis.set_axis_off()
    figure.savefig("docs/images/ohem_patches.jpg", dpi=100, pil_kwargs={"quality": 85})


if __name__ == "__main__":
    main()
