"""Adapts a denoiser to a directory's noisy photos and scores each round, with parts of the method replaced.

python -m benchmarks.quality.adaptation CC15 default paper --minutes 10 [--model START]      CC15 holds noisy and gt
"""

import functools
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor, nn

from benchmarks.quality.scoring import compute_scores, load_images, run_timed
from fastdenoise import PseudoISP, Training, denoise, load_model
from fastdenoise.data.crops import CropSampler
from fastdenoise.data.loading import Scene
from fastdenoise.recipes.adaptation import Adaptation, run_adaptation
from fastdenoise.recipes.model_comparison import AdaptationResult
from fastdenoise.recipes.photo_samples import convert_channels


class PaperPseudoISP(PseudoISP):
    def forward(self, clean: Any, *others: Any, draws: int | None = None) -> Tensor:
        return self.paper_synthesis(clean)


class IspNoise(Adaptation):
    """A PseudoISP also for a trusted start."""

    def fit_trusted_noise_model(self, photo: Tensor, estimate: Tensor) -> nn.Module:
        return self.fit_isp(photo, estimate)


class PaperNoise(IspNoise):
    def fit_isp(self, photo: Tensor, estimate: Tensor) -> PseudoISP:
        model = PaperPseudoISP().requires_grad_(False)
        model.load_state_dict(super().fit_isp(photo, estimate).state_dict())
        return model


class PaperPairs(Adaptation):
    """Once the teacher is trusted, half of the pairs are the photo itself against its estimate."""

    def synthesize_pairs(self, index: int) -> Tensor:
        pairs = super().synthesize_pairs(index)
        if not self.is_teacher_trusted:
            return pairs
        if torch.rand(()) < 0.5:
            scene = Scene(torch.stack([self.photos[index], self.estimates[index]]), 0.0, 1.0)
            return CropSampler([scene], self.crop, transposes=False).sample(pairs.shape[1], self.device)
        clean = convert_channels(self.sample_other_images(pairs.shape[1]), pairs.shape[2])
        return torch.stack([self.noise_models[index](clean).clamp(*self.limits[index]), clean])


class NoFlips(Adaptation):
    def estimate_clean_image(self, photo: Tensor) -> Tensor:
        return self.run_teacher(photo)


class NoAveraging(Adaptation):
    def average_with_teacher_weights(self) -> None:
        pass


class Paper(PaperNoise, PaperPairs, NoFlips, NoAveraging):
    pass


VARIANTS: dict[str, type[Adaptation]] = {
    "default": Adaptation,
    "isp-noise": IspNoise,
    "paper-noise": PaperNoise,
    "paper-pairs": PaperPairs,
    "no-flips": NoFlips,
    "no-averaging": NoAveraging,
    "paper": Paper,
}


def main(
    directory: Path,
    variants: list[str],
    model: Path | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    rounds: int | None = None,
    every: int = 1,
) -> None:
    """--every N adapts to only every Nth photo, and scores the others separately."""
    photos, truths, start = load_images(directory / "noisy"), load_images(directory / "gt"), load_model(model)
    training = Training(steps=steps, minutes=minutes, device="cpu", progress_bar=False).with_default_duration(
        minutes=10
    )

    def score_network(network: nn.Module) -> Tensor:
        return compute_scores((denoise(photo, network) for photo in photos), truths)

    def print_gains(label: str, gains: Tensor) -> None:
        seen = gains[::every]
        others = f"; other photos {(gains.sum() - seen.sum()) / (len(gains) - len(seen)):+.2f}" if every > 1 else ""
        print(f"  {label}: {seen.mean():+.2f} dB, {seen.min():+.2f} at worst{others}", flush=True)

    def run_variant(recipe_type: type[Adaptation]) -> AdaptationResult:
        class ReportingRecipe(recipe_type):  # type: ignore[valid-type, misc]
            def __init__(self, *arguments: Any) -> None:
                super().__init__(*arguments)
                self.round_count: int = rounds or self.round_count

            def prepare(self, step: int, progress: float) -> None:
                if (finished_count := int(progress * self.round_count)) > (self.prepared_round or 0):
                    print_gains(f"round {finished_count}", score_network(self.model) - initial_scores)
                super().prepare(step, progress)

        return run_adaptation(photos[::every], training, start, recipe_type=ReportingRecipe)

    initial_scores = score_network(start)
    print(f"start: {initial_scores[::every].mean():.2f} dB")
    for variant in variants:
        print(variant)
        result, duration = run_timed(functools.partial(run_variant, VARIANTS[variant]))
        gains = score_network(result.adapted) - initial_scores
        print_gains(f"after {duration}, with {'a trusted' if result.is_start_trusted else 'an untrusted'} start", gains)
        is_selected = torch.tensor([result.estimate_error_reduction(photo / 255, "cpu") > 0 for photo in photos])
        print_gains(f"on the {int(is_selected.sum())} of {len(photos)} photos that show a gain", gains * is_selected)


if __name__ == "__main__":
    typer.run(main)
