"""SwitchNorm against the same formula in eager and compiled PyTorch, and against BatchNorm."""

import copy
import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdenoise._checks import get_accumulation_dtype
from fastdenoise.bench.calling import Call, Forward
from fastdenoise.bench.case import Case, Step, Workload, require_close
from fastdenoise.norm import SwitchNorm, SwitchNorm1d, SwitchNorm2d, SwitchNorm3d, switch_norm

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
PLANAR, INTERLEAVED = "contiguous", "channels-last"
Row = tuple[tuple[int, ...], torch.dtype, str]  # shape, dtype, layout

QUICK: list[Row] = [((8, 64, 56, 56), F32, PLANAR), ((8, 64, 56, 56), BF16, INTERLEAVED)]
CPU: list[Row] = [
    ((8, 64, 56, 56), F32, INTERLEAVED),
    ((8, 64, 56, 56), BF16, PLANAR),
    ((32, 64, 128, 128), F32, PLANAR),
    ((32, 512, 7, 7), F32, PLANAR),
    ((2, 32, 16, 16), F32, PLANAR),
    ((1, 48, 321, 481), F32, PLANAR),
    ((1, 3, 1201, 1601), F32, INTERLEAVED),
    ((5, 37, 61, 45), F32, INTERLEAVED),
    ((1, 1280, 14, 14), BF16, INTERLEAVED),
    ((3, 96, 99, 99), F16, PLANAR),
    ((64, 320, 4, 4), F32, PLANAR),
    ((256, 1024), F32, PLANAR),
    ((16, 128, 1000), F32, PLANAR),
    ((2, 32, 16, 56, 56), F32, PLANAR),
]
GPU: list[Row] = [
    # ResNet-50
    ((32, 64, 112, 112), BF16, INTERLEAVED),
    ((128, 256, 56, 56), BF16, INTERLEAVED),
    ((32, 1024, 14, 14), BF16, INTERLEAVED),
    ((64, 512, 7, 7), BF16, INTERLEAVED),
    ((64, 256, 56, 56), F32, PLANAR),
    ((64, 2048, 7, 7), BF16, PLANAR),
    # A detector's feature pyramid, a denoiser, a 3-D U-Net and an MLP
    ((2, 256, 200, 336), BF16, INTERLEAVED),
    ((16, 48, 321, 481), BF16, PLANAR),
    ((2, 32, 64, 128, 128), F32, PLANAR),
    ((4096, 1024), F32, PLANAR),
]
CPU_BLOCKS: list[Row] = [
    (shape, F32, layout) for shape in ((8, 256, 56, 56), (8, 512, 14, 14)) for layout in (PLANAR, INTERLEAVED)
]
GPU_BLOCKS: list[Row] = [((batch_size, 256, 56, 56), BF16, INTERLEAVED) for batch_size in (16, 32)]
_LAYERS = {4: (SwitchNorm2d, nn.BatchNorm2d), 5: (SwitchNorm3d, nn.BatchNorm3d)}


def _pool_groups(layer: SwitchNorm, x: Tensor, sources: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Returns the variance and the mean of each channel's group. `sources` starts with those of the planes, if any."""
    shape = len(x), layer.num_groups, -1
    if layer.using_in:
        plane_var, plane_mean = sources[0]
        between, mean = torch.var_mean(plane_mean.view(shape), 2, correction=0)
        var = plane_var.view(shape).mean(2) + between
    else:
        var, mean = torch.var_mean(x.reshape(shape), 2, layer.unbiased)
    group_size, index = x.shape[1] // layer.num_groups, (..., *[None] * (x.dim() - 2))
    return var.repeat_interleave(group_size, 1)[index], mean.repeat_interleave(group_size, 1)[index]


def plain_switch_norm(layer: SwitchNorm, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """The layer as one would write it in PyTorch for speed: per-plane work first, one pass to apply."""
    wide = x.to(layer.weight.dtype)
    spatial = list(range(2, x.dim()))
    per_channel = [1, -1] + [1] * len(spatial)
    pooled_dims = [1] * (layer.num_groups == 1) + [0] * (layer.using_bn and layer.training)
    if layer.using_in:
        var, mean = torch.var_mean(wide, spatial, layer.unbiased, keepdim=True)
        sources = [(var, mean)]
        for dim in pooled_dims:
            between, pooled_mean = torch.var_mean(mean, dim, correction=0, keepdim=True)
            sources.append((var.mean(dim, keepdim=True) + between, pooled_mean))
    else:
        sources = [torch.var_mean(wide, [dim, *spatial], layer.unbiased, keepdim=True) for dim in pooled_dims]
    if layer.num_groups > 1:
        sources.insert(int(layer.using_in), _pool_groups(layer, wide, sources))
    if layer.running_mean is not None and layer.running_var is not None:
        running_var, running_mean = layer.running_var.view(per_channel), layer.running_mean.view(per_channel)
        if not layer.training:
            sources.append((running_var, running_mean))
        elif layer.using_moving_average:
            running_var.lerp_(sources[-1][0].detach(), 1 - layer.momentum)
            running_mean.lerp_(sources[-1][1].detach(), 1 - layer.momentum)
        else:
            running_var.add_(sources[-1][0].detach() + sources[-1][1].detach().square())
            running_mean.add_(sources[-1][1].detach())
    var_weights, mean_weights = layer.var_weight.softmax(0), layer.mean_weight.softmax(0)
    mixed_var = functools.reduce(torch.add, [var_weights[i] * source[0] for i, source in enumerate(sources)])
    center = sum(mean_weights[i] * source[1] for i, source in enumerate(sources))
    scale = layer.weight.view(per_channel) * torch.rsqrt(mixed_var + layer.eps)
    z = (wide - center) * scale + layer.bias.view(per_channel)
    z = z if residual is None else z + residual
    return (getattr(F, layer.activation)(z) if layer.activation else z).to(x.dtype)


def _bind_function(layer: SwitchNorm) -> Forward:
    tensors: dict[str, Any] = layer.state_dict(keep_vars=True)
    function: Forward = functools.partial(
        switch_norm,
        **tensors,
        training=layer.training,
        momentum=layer.momentum if layer.using_moving_average else None,
        activation=layer.activation,
        num_groups=layer.num_groups,
        unbiased=layer.unbiased,
        using_in=layer.using_in,
    )
    return lambda x, residual=None: function(x, residual=residual)


def _count_traffic_bytes(x: Tensor, is_training: bool, has_residual: bool) -> int:
    """Statistics must be complete before anything is written, so each direction reads its inputs twice."""
    return (8 + 3 * has_residual if is_training else 3 + has_residual) * x.nbytes


def create_workload(call: Call, options: dict[str, Any]) -> Workload:
    """`options` are the layer's, and `residual`."""
    options = dict(options)
    inputs = [
        call.create_random(-2, 2).requires_grad_(call.training) for _ in range(1 + options.pop("residual", False))
    ]
    x = inputs[0]
    ours, theirs = _LAYERS.get(x.dim(), (SwitchNorm1d, nn.BatchNorm1d))
    placement: dict[str, Any] = {"device": call.device, "dtype": get_accumulation_dtype(call.dtype)}
    layer, batch_norm = ours(x.shape[1], **options, **placement), theirs(x.shape[1], **placement)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    for buffer in layer.buffers():
        buffer.uniform_(0.5, 1)
    for module in layer, batch_norm:
        module.train(call.training).requires_grad_(call.training)
    dense = dataclasses.replace(call, layout=INTERLEAVED if INTERLEAVED in call.layout else PLANAR)
    grad = dense.create_random(-1, 1) if call.training else x
    arguments = inputs, [x, *layer.parameters(), *inputs[1:]], grad
    our_step = call.create_step(call.select_interface(_bind_function(layer), layer), *arguments)

    def check() -> None:
        exact, wide = copy.deepcopy(layer).double(), [tensor.detach().double().requires_grad_() for tensor in inputs]
        oracle = functools.partial(plain_switch_norm, exact)
        expected = call.create_step(oracle, wide, [wide[0], *exact.parameters(), *wide[1:]], grad.double())()
        names = "output", *(f"{name} gradient" for name in ("input", *dict(layer.named_parameters()), "residual"))
        # Rounding can put a value on the other side of a kink, and so change its whole gradient.
        kinked = layer.activation in ("relu", "leaky_relu", "relu6", "hardswish")
        for name, value, truth in zip(names, our_step(), expected, strict=False):
            is_delicate = "_weight" in name or (kinked and "gradient" in name)
            require_close(name, value, truth, max(torch.finfo(value.dtype).eps, 1e-3 if is_delicate else 1e-5))

    peers: dict[str, Step] = {"BatchNorm": call.create_step(batch_norm, [x], [x, *batch_norm.parameters()], grad)}
    traffic = _count_traffic_bytes(x, call.training, has_residual=len(inputs) > 1)
    return Workload(
        our_step, call.create_baselines(functools.partial(plain_switch_norm, layer), *arguments), check, traffic, peers
    )


def create_case(call: Call, quick: bool = False, **options: Any) -> Case:
    return Case("switch_norm", call.format_name(options), functools.partial(create_workload, call, options), quick)


def _create_block_workload(call: Call, has_residual: bool) -> Workload:
    """Against torch's fixed layers: BatchNorm, add and ReLU, or GroupNorm and SiLU."""
    options: dict[str, Any] = (
        {"activation": "relu", "residual": True} if has_residual else {"activation": "silu", "num_groups": 32}
    )
    *inputs, grad = (call.create_random(-2, 2) for _ in range(2 + has_residual))
    fixed = (nn.BatchNorm2d(call.shape[1]) if has_residual else nn.GroupNorm(32, call.shape[1])).to(call.device)
    leaves = [*(tensor.requires_grad_() for tensor in inputs), *fixed.parameters()]

    def run_fixed(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return F.silu(fixed(x), inplace=True) if residual is None else fixed(x).add_(residual).relu_()

    baselines = call.create_baselines(run_fixed, inputs, leaves, grad)
    return dataclasses.replace(create_workload(call, options), baselines=baselines, peers={})


def _create_block_cases(rows: list[Row], device: torch.device) -> list[Case]:
    names = {True: "against BatchNorm, add and ReLU", False: "against GroupNorm and SiLU"}
    calls = [Call(shape, device, dtype, layout) for shape, dtype, layout in rows]
    return [
        Case(
            "switch_norm",
            f"{call.format_name({})}, {name}",
            functools.partial(_create_block_workload, call, has_residual),
        )
        for has_residual, name in names.items()
        for call in calls
    ]


def list_gpu_cases(device: torch.device) -> list[Case]:
    layers = [create_case(Call(row[0], device, *row[1:]), quick=row in (GPU[0], GPU[2])) for row in GPU]
    return layers + _create_block_cases(GPU_BLOCKS, device)


def list_cases(device: torch.device) -> list[Case]:
    if device.type != "cpu":
        return list_gpu_cases(device)
    layers = [create_case(Call(row[0], device, *row[1:]), quick=row in QUICK) for row in QUICK + CPU]
    return layers + _create_block_cases(CPU_BLOCKS, device)
