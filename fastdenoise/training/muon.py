"""Muon (Jordan et al. 2024) for convolutions, at a cost that suits small networks.

torch's own takes only matrices and iterates in bfloat16, which most CPUs emulate. Here the iteration runs on the
small Gram matrix, its result serves for several steps, and weights of one shape are batched.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.2
_UPDATE_RMS = 0.2  # about that of Adam's updates, so one learning rate serves both
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ITERATION_COUNT = 5
_MIN_NORM = 1e-15  # below this, squares underflow and the norm is wrong
# (first step, steps between updates of the whitening). The gradients' statistics change ever more slowly.
_WHITENING_INTERVALS = (256, 32), (32, 8), (0, 1)
_STEPS_PER_WEIGHT_DECAY = 8


def is_muon_parameter(parameter: Tensor) -> bool:
    """True for inner convolutions. Those that touch the image's few channels do better with Adam."""
    is_inner = parameter.dim() == 4 and min(parameter.shape[:2]) >= 16
    return is_inner and parameter.is_contiguous(memory_format=torch.channels_last)


def compute_whitening(matrices: Tensor) -> Tensor:
    """For wide matrices (N, R, C), the factors (N, R, R) that make each one's singular values about equal."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.abs().amax((1, 2), keepdim=True) + 1e-30)  # or fourth powers underflow
    gram = F.normalize(matrices @ matrices.mT, dim=(1, 2))
    product = None
    for remaining_count in reversed(range(_ITERATION_COUNT)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else torch.bmm(factor, product)
        if remaining_count:
            gram = torch.bmm(torch.bmm(factor, gram), factor)
    assert product is not None
    return product


class _Bucket(NamedTuple):
    """Views of the optimizer's flat buffers, for N matrices of one shape."""

    weights: Tensor  # (N, rows, columns), with a row for each output channel
    direction: Tensor
    update: Tensor
    whitening: Tensor  # (N, R, R), where R is the shorter side
    scale: Tensor  # (N, 1, 1)

    @property
    def is_wide(self) -> bool:
        return self.weights.shape[1] <= self.weights.shape[2]


def _view_as_weight(flat: Tensor, shape: torch.Size) -> Tensor:
    return flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _get_matrix_shape(parameter: Tensor) -> tuple[int, int]:
    """A 3×3 layer that doubles the width holds a gated unit's values and gates, which count as two matrices."""
    output_count, input_count, side, _ = parameter.shape
    is_gated = side == 3 and output_count == 2 * input_count
    return input_count if is_gated else output_count, parameter[0].numel()


class Muon(torch.optim.Optimizer):
    """For channels-last weights, which are views of one buffer until `release_parameters`.

    `state` holds views too, so restore it in place.
    """

    @torch.no_grad()
    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__([{"params": (parameters := list(parameters))}], {"lr": lr})
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[_get_matrix_shape(parameter)].append(parameter)
        self._parameters = [parameter for bucket in by_shape.values() for parameter in bucket]
        self._weights = torch.cat([parameter.movedim(1, -1).flatten() for parameter in self._parameters])
        self._momentum, self._direction, update = (torch.zeros_like(self._weights) for _ in range(3))
        sizes = [
            rows * columns for (rows, columns), bucket in by_shape.items() for _ in range(sum(map(len, bucket)) // rows)
        ]
        self._scales, self._target_norms = update.new_zeros(len(sizes)), _UPDATE_RMS * update.new_tensor(sizes).sqrt()
        self._step, self._buckets = torch.tensor(0), []
        offset = index = 0
        for (rows, columns), bucket in by_shape.items():
            counts, rank = [len(parameter) // rows for parameter in bucket], min(rows, columns)
            count = sum(counts)
            weights, momenta, *temporaries = (
                buffer[offset : offset + count * rows * columns].view(count, rows, columns)
                for buffer in (self._weights, self._momentum, self._direction, update)
            )
            whitening, scale = update.new_zeros(count, rank, rank), self._scales[index : index + count, None, None]
            self._buckets.append(_Bucket(weights, temporaries[0], temporaries[1], whitening, scale))
            parts = (matrices.split(counts) for matrices in (weights, momenta, whitening))
            for parameter, weight, momentum, factors in zip(bucket, *parts, strict=True):
                parameter.data, momentum = (_view_as_weight(flat, parameter.shape) for flat in (weight, momentum))
                self.state[parameter] = {"momentum": momentum, "step": self._step, "whitening": factors.flatten(0, 1)}
            offset, index = offset + weights.numel(), index + count

    def release_parameters(self) -> None:
        for parameter in self._parameters:
            parameter.data = parameter.data.clone()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        learning_rate, step = self.param_groups[0]["lr"], int(self._step.add_(1))
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters)
        torch.cat([gradient.permute(0, 2, 3, 1).flatten() for gradient in gradients], out=self._direction)
        self._momentum.lerp_(self._direction, 1 - _MOMENTUM)
        self._direction.lerp_(self._momentum, _MOMENTUM)  # Nesterov
        updates_whitening = step % next(interval for first, interval in _WHITENING_INTERVALS if step >= first) == 0
        for bucket in self._buckets:
            _, direction, update, whitening, scale = bucket
            if updates_whitening:
                whitening.copy_(compute_whitening(direction if bucket.is_wide else direction.mT))
            torch.bmm(*((whitening, direction) if bucket.is_wide else (direction, whitening.mT)), out=update)
            torch.linalg.vector_norm(update, dim=(1, 2), keepdim=True, out=scale)
        torch.div(self._target_norms, self._scales.add_(_MIN_NORM), out=self._scales)
        if step % _STEPS_PER_WEIGHT_DECAY == 0:
            self._weights.mul_((1 - learning_rate * _WEIGHT_DECAY) ** _STEPS_PER_WEIGHT_DECAY)
        for bucket in self._buckets:
            bucket.weights.addcmul_(bucket.update, bucket.scale, value=-learning_rate)
