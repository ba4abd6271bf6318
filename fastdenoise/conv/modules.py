"""`conv3x3` as a layer."""

from torch import Tensor, nn

from fastdenoise.conv.ops import conv3x3


class Conv3x3(nn.Conv2d):
    """`nn.Conv2d(inputs, outputs, 3, padding=1)`, with its state dict and `conv3x3`'s options."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)

    def forward(self, input: Tensor, *, relu: bool = False, residual: Tensor | None = None) -> Tensor:
        return conv3x3(input, self.weight, self.bias, relu=relu, residual=residual)
