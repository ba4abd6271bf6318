"""Draws the two figures of docs/noise.md: python -m benchmarks.figures.noise"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from skimage import data

from fastdenoise.noise import bernoulli_noise, gaussian_noise, impulse_noise, poisson_gaussian_noise, sensor_noise

IMAGES = Path(__file__).parents[2] / "docs" / "images"
CAMERAS = [(1e-4, 1e-8), (1e-3, 1e-6), (1.2e-2, 2e-4)]  # (shot, read_var)
DRAWS_PER_POINT = 1_000_000


def draw_models() -> None:
    photo = torch.from_numpy(data.astronaut()[20:220, 125:325]).permute(2, 0, 1) / 255
    panels = {
        "clean": photo,
        "gaussian_noise, sigma a ramp": gaussian_noise(photo, torch.linspace(0, 0.3, photo.shape[-1])),
        "poisson_gaussian_noise, shot=0.05": poisson_gaussian_noise(photo, 0.05, 1e-4),
        "sensor_noise, row_sigma=0.05": sensor_noise(photo, 0.01, 0.02, -0.2, 0.05, planes_per_row=3),
        "bernoulli_noise, p=0.5": bernoulli_noise(photo, 0.5),
        "impulse_noise, p=0.5": impulse_noise(photo, 0.5),
    }
    figure, axes = plt.subplots(2, 3, figsize=(8.4, 6.1), layout="constrained")
    for axis, (title, image) in zip(axes.flat, panels.items(), strict=True):
        axis.imshow(image.clamp(0, 1).permute(1, 2, 0), interpolation="nearest")
        axis.set_title(title, fontsize=10)
        axis.set_axis_off()
    figure.savefig(IMAGES / "noise_models.jpg", dpi=100, pil_kwargs={"quality": 85})


def draw_variance() -> None:
    signal = torch.logspace(-4, 0, 25)
    figure, axis = plt.subplots(figsize=(6.4, 4), layout="constrained")
    worst = 0.0
    for shot, read_var in CAMERAS:
        measured = poisson_gaussian_noise(signal[:, None].expand(-1, DRAWS_PER_POINT), shot, read_var).var(1)
        expected = shot * signal + read_var
        worst = max(worst, float((measured / expected - 1).abs().max()))
        (line,) = axis.loglog(signal, expected, linewidth=1, label=f"shot={shot:g}, read_var={read_var:g}")
        axis.loglog(signal, measured, "o", markersize=4, color=line.get_color())
    axis.set(xlabel="signal x", ylabel="variance", title="Measured (dots) and shot·x + read_var (lines)")
    axis.legend(frameon=False)
    figure.savefig(IMAGES / "noise_variance.png", dpi=100)
    print(f"The measured variance is within {worst:.2%} of the formula.")


if __name__ == "__main__":
    torch.manual_seed(0)
    draw_models()
    draw_variance()
