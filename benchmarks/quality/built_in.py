"""Scores the built-in model on real noise and on clean photos, and PseudoISP's noise against the true noise.

python -m benchmarks.quality.built_in DATA      DATA holds {cc15,confocal,fmd4}/{noisy,gt}, kodak24 and bsd80

--simulated DIRECTORY also scores the sets that `simulated_devices` wrote there.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import typer
from torch import Tensor

from benchmarks.quality.scoring import compute_scores, load_images
from fastdenoise import denoise, fit_pseudo_isp, load_model


def run_denoise_command(directory: Path, model: Path | None) -> tuple[list[Tensor], float]:
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "fastdenoise", "denoise", str(directory), "-o", output]
        start = time.perf_counter()
        subprocess.run([*command, *(["--model", str(model)] if model else [])], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        return load_images(Path(output)), seconds


def measure_noise_statistics(noise: Tensor) -> Tensor:
    """The standard deviation, and the horizontal autocorrelation at 1, 2 and 3 pixels."""
    noise = noise - noise.mean((-2, -1), keepdim=True)
    correlations = [(noise[..., lag:] * noise[..., :-lag]).mean() / noise.var() for lag in (1, 2, 3)]
    return torch.stack([noise.std(), *correlations])


def compare_noise(directory: Path, model: Path | None) -> None:
    rows, network = [], load_model(model)
    for noisy, truth in zip(load_images(directory / "noisy"), load_images(directory / "gt"), strict=True):
        noisy, truth = noisy / 255, truth / 255
        estimate = denoise(noisy, network)
        isp = fit_pseudo_isp(noisy, estimate)
        copies = estimate.expand(8, -1, -1, -1)  # each draw has its own gain of 0.9 to 1.11
        made = noisy - truth, isp.noise(copies), isp.paper_synthesis(copies) - copies
        rows.append(torch.stack([measure_noise_statistics(noise) for noise in made]))
    table = torch.stack(rows).transpose(0, 1)
    for name, found in zip(("true noise", "PseudoISP", "the paper's synthesis"), table, strict=True):
        close = int(((found[:, 0] / table[0, :, 0] - 1).abs() <= 0.15).sum())
        sigma, *correlations = found.mean(0).tolist()
        lags = ", ".join(f"{value:.2f}" for value in correlations)
        print(f"{name}: sigma {sigma:.4f}, within 15% on {close} of {len(found)}; autocorrelation {lags}")


def main(data: Path, model: Path | None = None, noise: bool = True, simulated: Path | None = None) -> None:
    torch.manual_seed(0)
    for directory in data / "cc15", data / "confocal", data / "fmd4", *sorted(simulated.iterdir() if simulated else ()):
        truths, name = load_images(directory / "gt"), directory.name
        results, seconds = run_denoise_command(directory / "noisy", model)
        before, after = compute_scores(load_images(directory / "noisy"), truths), compute_scores(results, truths)
        gains = f"least gain {(after - before).min():.2f} dB"
        print(f"{name}: {before.mean():.2f} -> {after.mean():.2f} dB in {seconds:.1f} s; {gains}", flush=True)
    for name in "kodak24", "bsd80":
        kept = compute_scores(run_denoise_command(data / name, model)[0], load_images(data / name))
        counts = f"{int((kept < 38).sum())} under 38 dB, {int(kept.isinf().sum())} of {len(kept)} unchanged"
        print(f"clean {name}: {kept.min():.1f} dB at worst; {counts}", flush=True)
    if noise:
        compare_noise(data / "cc15", model)


if __name__ == "__main__":
    typer.run(main)
