"""Trains Noise2Noise on one directory of clean photos and scores it on another, at the paper's test levels.

python -m benchmarks.quality.noise2noise BSD KODAK gaussian gaussian,switch impulse,l2 --minutes 1
python -m benchmarks.quality.noise2noise BSD KODAK gaussian gaussian,clean poisson bernoulli --minutes 30 --equal-steps
"""

import functools
from pathlib import Path
from typing import Any

import typer

from benchmarks.quality.scoring import load_images, run_timed, score_with_corruption
from fastdenoise import Training, TrainingMetrics, save_model, train_noise2noise

LEVELS = {"gaussian": 25, "poisson": 30, "bernoulli": 0.5, "impulse": 0.7, "text": 0.25}
VARIANTS: dict[str, dict[str, Any]] = {
    "clean": {"clean_targets": True},
    "switch": {"norm": "switch"},
    "ohem": {"ohem": 0.5},
    "l2": {"loss": "l2"},
    "paper": {"network": "paper"},
}


def main(
    train: Path,
    test: Path,
    runs: list[str],
    steps: int | None = None,
    minutes: float | None = None,
    equal_steps: bool = False,
    keep: Path | None = None,
) -> None:
    """Each run is a corruption, then variants after commas. --keep names a directory for the models.

    With --equal-steps, a run takes as many steps as the first run with the same corruption.
    """
    truths, step_counts = load_images(test), dict[str, int]()
    for run in runs:
        kind, *variants = run.split(",")
        options = {name: value for variant in variants for name, value in VARIANTS[variant].items()}
        history: list[TrainingMetrics] = []
        run_steps, run_minutes = (step_counts[kind], None) if equal_steps and kind in step_counts else (steps, minutes)
        training = Training(steps=run_steps, minutes=run_minutes, callbacks=[history.append], progress_bar=False)
        model, time = run_timed(
            functools.partial(train_noise2noise, train, training, noise=kind, level=LEVELS[kind], **options)
        )
        step_counts.setdefault(kind, len(history))
        if keep:
            save_model(model, keep / f"{run}.safetensors")
        checked, unchecked = (
            score_with_corruption(kind, LEVELS[kind], model, truths, check) for check in (True, False)
        )
        print(f"{run}: {checked:.2f} dB ({unchecked:.2f} unchecked) after {len(history)} steps and {time}", flush=True)


if __name__ == "__main__":
    typer.run(main)
