"""The trainer's own consumers of metrics: the progress bar and the TensorBoard log."""

import math
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from torch import Tensor

from fastdenoise.training.config import TrainingMetrics

_LOSS_SMOOTHING = 0.95


class ProgressBar:
    def __init__(self, get_progress: Callable[[], float]) -> None:
        self._get_progress, self._loss, self._validation = get_progress, math.nan, ""
        self._bar = Progress(
            TextColumn("training"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            refresh_per_second=1,
        )
        self._task = self._bar.add_task("", total=1.0)
        self._bar.start()

    def __call__(self, metrics: TrainingMetrics) -> None:
        previous = metrics.loss if math.isnan(self._loss) else self._loss
        self._loss = _LOSS_SMOOTHING * previous + (1 - _LOSS_SMOOTHING) * metrics.loss
        if metrics.validation_psnr is not None:
            self._validation = f" validation {metrics.validation_psnr:.2f} dB,"
        description = f"step {metrics.step}, loss {self._loss:.4g},{self._validation}"
        self._bar.update(self._task, completed=self._get_progress(), description=description)

    def close(self) -> None:
        self._bar.stop()


class TensorBoardLog:
    """`first_step` hides what an interrupted run logged after its last checkpoint."""

    def __init__(self, directory: str | Path, first_step: int) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ModuleNotFoundError("a log directory needs TensorBoard: install fastdenoise[tensorboard]") from error
        # An absolute path, since the writer would take a name with "://" for a URL.
        self._writer = SummaryWriter(Path(directory).absolute(), purge_step=first_step, flush_secs=10)

    def __call__(self, metrics: TrainingMetrics) -> None:
        self._writer.add_scalar("loss", metrics.loss, metrics.step)
        if metrics.validation_psnr is not None:
            self._writer.add_scalar("validation_psnr", metrics.validation_psnr, metrics.step)

    def add_samples(self, image: Tensor, step: int) -> None:
        self._writer.add_image("source, result, target", image, step)

    def close(self) -> None:
        self._writer.close()
