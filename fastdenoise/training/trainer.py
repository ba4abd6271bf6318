"""The training loop that every recipe shares."""

import contextlib
import copy
import math
import time
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fastdenoise.data.loading import Pair
from fastdenoise.data.seeding import set_seed, use_seed
from fastdenoise.devices import create_autocast_context, use_full_precision
from fastdenoise.models.serialization import describe_architecture
from fastdenoise.training import checkpoints, distributed
from fastdenoise.training.callbacks import ProgressBar, TensorBoardLog
from fastdenoise.training.config import Training, TrainingMetrics
from fastdenoise.training.evaluation import compute_psnr, evaluate_model, render_samples
from fastdenoise.training.interrupts import defer_interrupts
from fastdenoise.training.locking import lock_output
from fastdenoise.training.optimizers import OptimizerSet
from fastdenoise.training.recipe import Recipe

# Reading the losses synchronizes with an accelerator.
_ACCELERATOR_STEPS_PER_READ = 25
_MAX_EVALUATION_COUNT, _MIN_STEPS_PER_EVALUATION = 20, 25
_MAX_PSNR_DROP = 2.0
# A network that starts from random output needs some steps before it beats its input.
_MIN_STEPS_TO_BEAT_INPUT = 1000


class DivergedError(ValueError):
    """The loss or a weight is not finite, or the final model is clearly worse than the initial one."""


class Trainer:
    def __init__(self, recipe: Recipe, training: Training, device: torch.device) -> None:
        self.recipe, self.training, self.device = recipe, training, device
        self.initial_weights = copy.deepcopy(recipe.model.state_dict())
        recipe.to(device).train()
        # A custom network may rely on the contiguous layout.
        for parameter in recipe.model.parameters() if describe_architecture(recipe.model) else ():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        stored_settings = checkpoints.read_run_settings(training)
        self.optimizers = OptimizerSet(recipe, training, stored_settings.get("optimizer"))
        self.settings = {
            "method": recipe.method_name,
            **recipe.settings,
            "steps": training.steps,
            "minutes": training.minutes,
            "seed": training.seed,
            "optimizer": self.optimizers.name,
            "learning_rate": training.learning_rate,
            "gradient_clip_norm": training.gradient_clip_norm and str(float(training.gradient_clip_norm)),
        }
        self.checkpoint = Path(training.checkpoint) if training.checkpoint else None
        self.state = checkpoints.TrainerState()
        if training.resume and self.checkpoint:
            checkpoints.check_run_settings(self.checkpoint, stored_settings, self.settings)
            self.state = checkpoints.load_checkpoint(self.checkpoint, recipe, self.optimizers)

        self.validation_pairs: list[Pair] = []
        self.best_psnr = -math.inf
        if training.validation is None:
            self.state.best_weights = None
        else:
            with use_seed(device, training.seed, "validation"), torch.no_grad():
                self.validation_pairs = recipe.sample_validation_pairs(training.validation)
            if self.state.best_weights:
                self.best_psnr = self._evaluate_weights(self.state.best_weights, self.validation_pairs)
        self._compute_loss: nn.Module = recipe
        if distributed.get_world_size() > 1:
            self._compute_loss = nn.parallel.DistributedDataParallel(
                recipe, find_unused_parameters=recipe.trains_in_stages
            )

    def get_progress(self) -> float:
        if self.training.minutes:
            return self.state.seconds / (60 * self.training.minutes)
        assert self.training.steps
        return self.state.step / self.training.steps

    def run_step(self) -> Tensor:
        """Returns the loss, without synchronizing with the device."""
        step, progress = self.state.step, self.get_progress()
        try:
            self.recipe.prepare(step, progress)
            # Each step has its own seed, so a checkpoint needs no generator state.
            set_seed(self.device, self.training.seed, step, distributed.get_rank())
            with create_autocast_context(self.device, self.recipe.allows_bfloat16):
                loss = self._compute_loss(progress)
        except BaseException as error:
            # The weights are still those of the previous step, so an unreadable item loses no work.
            if step or not isinstance(error, Exception):
                self.save_checkpoint()
            raise
        # Not right after the update, where freeing the gradients takes longer on a CPU.
        self.optimizers.clear_gradients()
        loss.backward()
        self.optimizers.step(step, progress)
        self.state.step += 1
        return loss.detach()

    def save_checkpoint(self) -> None:
        self._check_weights()
        if self.checkpoint and distributed.get_rank() == 0:
            checkpoints.save_checkpoint(self.checkpoint, self.recipe, self.optimizers, self.state, self.settings)

    def run_training_loop(self) -> None:
        training, state = self.training, self.state
        steps_per_read = 1 if self.device.type == "cpu" else _ACCELERATOR_STEPS_PER_READ
        with defer_interrupts() as interrupted, contextlib.ExitStack() as stack:
            callbacks, log = list(training.callbacks), None
            if training.log_directory is not None and distributed.get_rank() == 0:
                log = stack.enter_context(contextlib.closing(TensorBoardLog(training.log_directory, state.step + 1)))
                callbacks.append(log)
            if training.progress_bar and distributed.get_rank() == 0:
                callbacks.append(stack.enter_context(contextlib.closing(ProgressBar(self.get_progress))))
            start_time, saved_seconds = time.monotonic() - state.seconds, state.seconds
            while self.get_progress() < 1:
                evaluation_index = self._get_evaluation_index()
                losses = torch.stack(
                    [self.run_step() for _ in range(steps_per_read) if self.get_progress() < 1]
                ).tolist()
                status = [time.monotonic() - start_time, interrupted.is_set(), not math.isfinite(sum(losses))]
                state.seconds, stops, has_failed = distributed.all_reduce_max(list(map(float, status)), self.device)
                if has_failed:
                    raise self._create_error("the loss is not finite")
                psnr = self._run_evaluation(log) if self._get_evaluation_index() > evaluation_index else None
                for step, loss in enumerate(losses, state.step - len(losses) + 1):
                    for callback in callbacks:
                        callback(TrainingMetrics(step, state.seconds, loss, psnr if step == state.step else None))
                if stops or state.seconds - saved_seconds >= training.checkpoint_seconds:
                    self.save_checkpoint()
                    saved_seconds = state.seconds
                if stops:
                    raise KeyboardInterrupt
        self._check_weights()
        if state.best_weights:
            self.recipe.model.load_state_dict(state.best_weights)
        self._check_improvement()

    def _get_evaluation_index(self) -> int:
        """Increases whenever an evaluation is due, and at the end of the run."""
        max_count = (self.training.steps or math.inf) / _MIN_STEPS_PER_EVALUATION
        return int(self.get_progress() * max(int(min(max_count, _MAX_EVALUATION_COUNT)), 1))

    def _sample_evaluation_pairs(self) -> list[Pair]:
        with use_seed(self.device, self.training.seed, "evaluation"), torch.no_grad():
            return self.validation_pairs or self.recipe.sample_training_pairs()

    def _run_evaluation(self, log: TensorBoardLog | None) -> float | None:
        """Logs sample images, and keeps the best weights. Returns the validation PSNR."""
        if log and (pairs := self._sample_evaluation_pairs()):
            log.add_samples(render_samples(self.recipe, pairs[0]), self.state.step)
        if not self.validation_pairs:
            return None
        psnr = evaluate_model(self.recipe, self.validation_pairs)
        if psnr > self.best_psnr:
            self.best_psnr, self.state.best_weights = psnr, copy.deepcopy(self.recipe.model.state_dict())
        return psnr

    def _evaluate_weights(self, weights: dict[str, Tensor], pairs: list[Pair]) -> float:
        model = self.recipe.model
        current_weights = copy.deepcopy(model.state_dict())
        model.load_state_dict(weights)
        try:
            return evaluate_model(self.recipe, pairs)
        finally:
            model.load_state_dict(current_weights)

    def _check_weights(self) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in self.recipe.model.parameters()]).all():
            raise self._create_error("a weight is not finite")

    def _check_improvement(self) -> None:
        if not (pairs := self._sample_evaluation_pairs()):
            return
        psnr, initial_psnr = evaluate_model(self.recipe, pairs), self._evaluate_weights(self.initial_weights, pairs)
        input_psnr = compute_psnr(pairs, self.recipe.error_floor)
        if psnr < initial_psnr - _MAX_PSNR_DROP or psnr == -math.inf:
            raise self._create_error(f"the PSNR fell from {initial_psnr:.1f} to {psnr:.1f} dB")
        if psnr < input_psnr - _MAX_PSNR_DROP:
            comparison = f"the PSNR is {psnr:.1f} dB, and that of the model's input is {input_psnr:.1f} dB"
            if self.state.step >= _MIN_STEPS_TO_BEAT_INPUT:
                raise self._create_error(comparison)
            warnings.warn(f"the model is undertrained: after {self.state.step} steps {comparison}", stacklevel=5)

    def _create_error(self, cause: str) -> DivergedError:
        message = f"training diverged by step {self.state.step}: {cause}; try a lower learning rate or a longer run"
        has_checkpoint = self.checkpoint and self.checkpoint.exists()
        return DivergedError(f"{message}. The last checkpoint is {self.checkpoint}" if has_checkpoint else message)


def train(recipe: Recipe, training: Training) -> int:
    """Trains `recipe.model` in place, leaves it on the CPU in evaluation mode, and returns the number of steps.

    Args:
        recipe: the network and its loss.
        training: it must have `steps` or `minutes`.

    Raises:
        ValueError: if `training` has no duration, or the checkpoint is from another run.
        KeyboardInterrupt: on Ctrl-C or SIGTERM, after saving the checkpoint.
        DivergedError: after restoring the initial weights.
    """
    if not (training.steps or training.minutes):
        raise ValueError("training must have steps or minutes, got neither")
    device = distributed.resolve_local_device(training.device)
    with contextlib.ExitStack() as stack:
        if training.checkpoint and distributed.get_rank() == 0:
            stack.enter_context(lock_output(Path(training.checkpoint)))
        stack.enter_context(distributed.join_process_group(device))
        with use_seed(device, training.seed), torch.enable_grad(), use_full_precision(device):
            trainer = Trainer(recipe, training, device)
            try:
                trainer.run_training_loop()
            except DivergedError:
                recipe.model.load_state_dict(trainer.initial_weights)
                raise
            finally:
                trainer.optimizers.close()
    recipe.cpu().eval()
    return trainer.state.step
