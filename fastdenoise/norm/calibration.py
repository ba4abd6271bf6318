"""The paper's procedure for inference: batch averages in place of moving averages."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdenoise._checks import check_module
from fastdenoise.norm.modules import SwitchNorm


class _Average:
    """A forward hook that averages the statistics which its layer has just measured."""

    def __init__(self, layer: SwitchNorm) -> None:
        self.buffers = list(layer.buffers(recurse=False))
        self.before = [buffer.clone() for buffer in self.buffers]
        self.call_count = 0
        self.sums = torch.zeros(2, layer.num_features, dtype=torch.float64)

    def __call__(self, layer: SwitchNorm, _: object, output: Tensor) -> None:
        if output.numel() or layer.is_synchronized:
            # float64, because the variance is found by subtracting the squared mean.
            mean, var = (buffer.flatten().cpu().double() for buffer in self.buffers)
            self.sums += torch.stack([mean, var + mean.square()])
            self.call_count += 1

    def compute_statistics(self) -> list[Tensor]:
        if not self.call_count:
            return self.before
        mean, mean_square = self.sums / self.call_count
        return [mean, (mean_square - mean.square()).clamp(min=0)]

    def write_buffers(self, values: list[Tensor]) -> None:
        for buffer, value in zip(self.buffers, values, strict=True):
            buffer.copy_(value.view_as(buffer))


@contextlib.contextmanager
def _record_statistics(model: nn.Module, averages: dict[SwitchNorm, _Average]) -> Iterator[None]:
    """Makes each layer's buffers take its latest batch's statistics; the rest of the model is in eval."""
    with contextlib.ExitStack() as undo:

        def set_temporarily(module: nn.Module, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for module in model.modules():
            set_temporarily(module, "training", module in averages)
        for layer, average in averages.items():
            set_temporarily(layer, "momentum", 0.0)
            set_temporarily(layer, "using_moving_average", True)
            undo.enter_context(layer.register_forward_hook(average))
            layer.reset_running_stats()  # a NaN would survive a momentum of 0
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code would miss the hooks
        yield


def _run_batch(model: nn.Module, batch: Any, device: torch.device) -> None:
    def move_to_device(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        model(**{name: move_to_device(value) for name, value in batch.items()})
    else:
        model(move_to_device(batch[0] if isinstance(batch, Sequence) else batch))


@torch.no_grad()
def calibrate_batch_average(model: nn.Module, batches: Iterable[Any]) -> int:
    """Sets each SwitchNorm layer's running statistics to their average over `batches`.

    Nothing else changes, and after an error or Ctrl-C nothing at all has. A layer that the batches do not
    reach keeps its statistics, and so does a frozen one.

    Args:
        model: any module with SwitchNorm layers.
        batches: each an input tensor, a sequence that starts with one (as a DataLoader gives), or a
            mapping of keyword arguments. Every batch counts the same, so use the training batch size.

    Returns:
        The number of batches.

    Raises:
        TypeError: if `batches` is one tensor.
        ValueError: if `batches` is empty, no layer has running statistics to set, or a result is not finite.
    """
    check_module("model", model)
    if isinstance(batches, Tensor):
        raise TypeError(f"batches must be an iterable of batches, got one tensor of shape {tuple(batches.shape)}")
    names = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, SwitchNorm) and layer.running_mean is not None and not layer.is_frozen
    }
    if not names:
        raise ValueError(f"{type(model).__name__} has no SwitchNorm layer with running statistics that are not frozen")
    averages = {layer: _Average(layer) for layer in names}
    device, count = next(model.parameters()).device, 0
    try:
        with _record_statistics(model, averages):
            for batch in batches:
                _run_batch(model, batch, device)
                count += 1
        if not count:
            raise ValueError("batches is empty")
        for layer, average in averages.items():
            if not average.sums.isfinite().all():
                raise ValueError(f"the batches gave {names[layer] or 'the layer'} statistics that are not finite")
            average.write_buffers(average.compute_statistics())
    except BaseException:
        for average in averages.values():
            average.write_buffers(average.before)
        raise
    return count
