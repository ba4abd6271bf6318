"""SwitchNorm inside a denoiser that runs tile by tile."""

import copy
from typing import Literal

import torch
from torch import Tensor, nn

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise.norm import SwitchNorm2d

Norm = Literal["none", "switch"]


def check_norm(norm: str) -> None:
    if norm not in ("none", "switch"):
        raise ValueError(f"norm must be 'none' or 'switch', got {norm!r}")


class _FrozenNorm(nn.Module):
    """Repeats on every input the scale and shift that a norm layer applied to the first."""

    def __init__(self, norm: SwitchNorm2d) -> None:
        super().__init__()
        self.relu, norm.activation = norm.activation == "relu", None
        self.norm = norm
        self.affine: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(get_accumulation_dtype(x.dtype))
        if self.affine is None:
            # The layer is affine in each plane, so a line fitted to what it did is exact.
            y, (variance, mean) = self.norm(x), torch.var_mean(x, (2, 3), correction=0, keepdim=True)
            y_mean = y.mean((2, 3), keepdim=True)
            scale = ((x - mean) * (y - y_mean)).mean((2, 3), keepdim=True) / (variance + 1e-20)
            self.affine = y_mean - scale * mean, scale
        y = torch.addcmul(self.affine[0], x, self.affine[1])
        return y.relu_() if self.relu else y


def freeze_statistics(sample: Tensor, model: nn.Module) -> nn.Module:
    """The model with its norm layers fixed to one image's statistics. Statistics of each tile would leave seams."""
    names = [name for name, module in model.named_modules() if isinstance(module, SwitchNorm2d)]
    if not names:
        return model
    frozen = copy.deepcopy(model).eval()
    for name in names:
        frozen.set_submodule(name, _FrozenNorm(frozen.get_submodule(name)))  # type: ignore[arg-type]
    frozen(torch.cat(sample.unbind(), dim=1)[None])
    return frozen
