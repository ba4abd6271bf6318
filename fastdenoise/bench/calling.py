"""How a case calls its op: the input's form, the interface, and whether there is a backward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdenoise.bench.case import Step

LAYOUTS = ("contiguous", "channels-last", "cropped", "cropped channels-last", "every other column", "transposed")
INTERFACES = ("function", "module", "compiled")
Forward = Callable[..., Any]


@dataclass(frozen=True)
class Call:
    shape: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    interface: str = "module"
    training: bool = True
    """With a backward pass. Without one, layers are in eval mode."""

    def format_name(self, options: Mapping[str, Any]) -> str:
        words = ["×".join(map(str, self.shape)), str(self.dtype).removeprefix("torch.")]
        words += [word for word in (self.layout, self.interface) if word not in ("contiguous", "module")]
        settings = [f"{name}={value}" for name, value in options.items()]
        return ", ".join([" ".join(words), *settings, *([] if self.training else ["forward only"])])

    def create_empty(self) -> Tensor:
        """An input in the layout, with a storage of its own."""
        order = list(range(len(self.shape)))
        if "channels-last" in self.layout:
            order = [0, *order[2:], 1]
        elif self.layout == "transposed":
            order[-2:] = order[-1], order[-2]
        spare, step = 3 * ("cropped" in self.layout), 1 + (self.layout == "every other column")
        whole = (*self.shape[:-1], self.shape[-1] * step + spare)
        return torch.empty_permuted(whole, order, dtype=self.dtype, device=self.device)[..., spare::step].detach()

    def create_random(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return self.create_empty().uniform_(low, high)

    def select_interface(self, function: Forward, module: Forward) -> Forward:
        if self.interface != "compiled":
            return function if self.interface == "function" else module
        # Entered as the baseline is, through a function: the wrapper of a compiled module adds 30 µs to any model.
        return torch.compile(lambda *inputs: module(*inputs))

    def create_step(self, forward: Forward, inputs: Sequence[Any], leaves: Sequence[Tensor], grad: Tensor) -> Step:
        """A step returns the output, then the gradient of each leaf."""
        if not self.training:
            return lambda: (forward(*inputs),)

        def run_with_backward() -> tuple[Any, ...]:
            output = forward(*inputs)
            return output, *torch.autograd.grad(output[0] if isinstance(output, tuple) else output, leaves, grad)

        return run_with_backward

    def create_baselines(self, plain: Forward, *arguments: Any) -> dict[str, Step]:
        """`create_step` with the plain formula, eager and compiled."""
        return {
            "eager": self.create_step(plain, *arguments),
            "compiled": self.create_step(torch.compile(plain), *arguments),
        }
