"""The host's work in a training step: kernel launches, and synchronizations with the device."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastdenoise import PseudoISP, adapt, train_built_in, train_noise2noise, train_smsda
from fastdenoise.recipes.built_in import Scale
from fastdenoise.training import trainer
from fastdenoise.training.optimizers import OptimizerSet
from tests.recipes.support import held_out_photo, quiet, shorten_noise_fitting, tiny_unet
from tests.training.support import ResidualFilter

# On CUDA these wait for the device: they return its values, or have a shape that depends on them.
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OperationRecorder(TorchDispatchMode):
    """Counts the operations that write device memory, each about one launch on a GPU, and lists the blocking ones."""

    def __init__(self):
        super().__init__()
        self.launch_counts, self.synchronizations, self.phase = Counter(), [], "forward and backward"

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        result = op(*args, **kwargs)
        inputs, outputs = ([x for x in tree_leaves(tree) if torch.is_tensor(x)] for tree in ((args, kwargs), result))
        if all(tensor.is_cpu for tensor in inputs + outputs):
            return result
        is_transfer = any(tensor.is_cpu and tensor.dim() for tensor in inputs + outputs)
        is_asynchronous = name == "_to_copy" and kwargs.get("non_blocking") and inputs[0].is_cpu
        has_integer_indices = name == "index" and all(x.dtype is torch.int64 for x in inputs[1:])
        if (is_transfer and not is_asynchronous) or (SYNCHRONIZING_TAGS & set(op.tags) and not has_integer_indices):
            self.synchronizations.append(str(op))
        if not (op.is_view or "empty" in name or name == "_unsafe_view"):
            self.launch_counts[self.phase] += 1
        return result


def record_last_step(monkeypatch, run_training, training):
    recorder, run_step, update_weights = OperationRecorder(), trainer.Trainer.run_step, OptimizerSet.step

    def run_recorded_step(run):
        if run.training is not training or run.state.step < training.steps - 1:
            return run_step(run)
        with recorder:
            recorder.phase = "forward and backward"
            return run_step(run)

    def run_optimizers(*arguments):
        recorder.phase = "optimizers"
        update_weights(*arguments)

    monkeypatch.setattr(trainer.Trainer, "run_step", run_recorded_step)
    monkeypatch.setattr(OptimizerSet, "step", run_optimizers)
    run_training(training)
    assert len(recorder.launch_counts) == 2
    return recorder


def train_on_photo(training, **options):
    options = {"network": tiny_unet(), "batch": 2, "crop": 16, **options}
    return train_noise2noise([(held_out_photo() * 255).byte()], training, **options)


RUNS = {
    **{
        kind: lambda training, kind=kind: train_on_photo(training, noise=kind)
        for kind in ("gaussian", "poisson", "sensor", "impulse", "text")
    },
    "mined": lambda training: train_on_photo(training, noise="bernoulli", ohem=0.5, network="fast", norm="switch"),
    "neighbors": train_on_photo,
    "custom": lambda training: train_on_photo(training, noise=PseudoISP(), network=ResidualFilter()),
    "smsda": lambda training: train_smsda([held_out_photo()], training, greedy_share=1),
    "built-in": lambda training: train_built_in(training, Scale(batch=16, crop=16, pool=16)),
    "adaptation": lambda training: adapt(
        [held_out_photo()[:, :32, :32]], training, model=tiny_unet(), clean=[held_out_photo()]
    ),
}


@pytest.mark.filterwarnings("ignore:the model is undertrained")
@pytest.mark.parametrize("name", RUNS)
def test_a_step_does_not_synchronize(device, monkeypatch, name):
    shorten_noise_fitting(monkeypatch)
    assert record_last_step(monkeypatch, RUNS[name], quiet(2, device=device)).synchronizations == []


def test_the_recorder_sees_a_synchronization(device, monkeypatch):
    def compute_loss(result, target):
        return (result - target.cpu().to(device)).square().mean() * result.max().item()

    recorder = record_last_step(monkeypatch, lambda t: train_on_photo(t, loss=compute_loss), quiet(1, device=device))
    assert len(recorder.synchronizations) == 3


def test_the_launch_count_of_a_default_step(device, monkeypatch):
    """On the stand-in device the noise and the loss run as formulas, which take more launches than their kernels."""
    monkeypatch.setattr("fastdenoise.training.muon._WHITENING_INTERVALS", [(2, 32), (0, 1)])
    options = {"noise": "gaussian", "network": "fast"}
    recorder = record_last_step(monkeypatch, lambda t: train_on_photo(t, **options), quiet(2, device=device))
    assert recorder.launch_counts["optimizers"] <= 30
    assert recorder.launch_counts["forward and backward"] <= 250


def test_callbacks_get_every_step_although_the_losses_are_read_in_batches(device):
    history = []
    training = quiet(27, device=device, callbacks=[history.append], validation=[held_out_photo()])
    train_on_photo(training, network=ResidualFilter(), batch=64, noise="gaussian")
    assert [metrics.step for metrics in history] == list(range(1, 28))
    assert len({metrics.seconds for metrics in history}) == 2
    assert history[-1].validation_psnr > 15
