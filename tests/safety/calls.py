"""One forward and backward of each op, through its public name, on inputs that only a number decides."""

import pkgutil
from dataclasses import dataclass, field

import torch

# Large enough for every kernel to split it among threads, and for the upsampled image to get recycled memory.
SHAPE = 2, 12, 96, 96


@dataclass(frozen=True)
class Call:
    """Among the arguments, a tuple is the shape of a tensor, "images" is one of SHAPE, and "labels" goes with that."""

    path: str
    arguments: tuple
    options: dict = field(default_factory=dict)
    backward: bool = True

    def __call__(self, variant, shape=SHAPE):
        """The output, then each gradient. Variants that are two apart share a shape, and so the caches' entries."""
        generator = torch.Generator().manual_seed(variant)
        batch, channels, height, width = shape
        plane = height, width + 2 * (variant % 2)

        def made(argument):
            if argument == "labels":
                return torch.randint(channels, (batch, *plane), generator=generator)
            if argument == "indices":
                return torch.randint(4, (5000,), generator=generator)
            size = (batch, channels, *plane) if argument == "images" else argument
            if not isinstance(size, tuple):
                return argument
            return torch.rand(size, generator=generator, requires_grad=self.backward)

        arguments = list(map(made, self.arguments))
        seed = {"seed": variant} if self.path.endswith("_noise") else {}
        # Looked up only now, so that threads can race to import it.
        output = pkgutil.resolve_name(self.path)(*arguments, **self.options, **seed)
        output = output[0] if isinstance(output, tuple) else output
        leaves = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
        grad = torch.rand(output.shape, generator=generator)
        return [output.detach(), *(torch.autograd.grad(output, leaves, grad) if self.backward else ())]


CALLS = {
    call.path.partition(":")[2]: call
    for call in [
        Call("fastdenoise.functional:switch_norm", ("images", (12,), (12,), (3,), (3,)), {"activation": "silu"}),
        Call("fastdenoise.functional:patch_loss", ("images", "images", 8), {"stride": 4}),
        Call("fastdenoise.functional:patch_ohem_loss", ("images", "images", 8), {"stride": 4, "nms_iou": 0.3}),
        # For a gradient, torch's indexing would cut the crops in place of the kernel.
        Call("fastdenoise.functional:hardest_crops", ("images", "images", "images", 8), backward=False),
        Call("fastdenoise.functional:ohem_cross_entropy", ("images", "labels")),
        Call("fastdenoise.functional:ohem_loss", ("images",)),
        Call("fastdenoise.functional:select_hard_rois", ((5000,), (5000, 4), "indices"), backward=False),
        Call("fastdenoise.functional:gaussian_noise", ("images", "images")),
        Call("fastdenoise.functional:poisson_gaussian_noise", ("images", 0.05, 0.01)),
        Call("fastdenoise.functional:sensor_noise", ("images", 0.05, 0.01, 0.1, 0.01, 0.01)),
        Call("fastdenoise.functional:bernoulli_noise", ("images", 0.5)),
        Call("fastdenoise.functional:impulse_noise", ("images", 0.5)),
        Call("fastdenoise.conv:conv3x3", ("images", (10, 12, 3, 3), (10,))),
        Call("fastdenoise.conv:conv3x3_glu", ("images", (32, 12, 3, 3), (32,))),
        Call("fastdenoise.conv:downsample", ("images", (10, 12, 2, 2), (10,))),
        Call("fastdenoise.conv:upsample", ("images", (64, 12, 1, 1))),
    ]
}
