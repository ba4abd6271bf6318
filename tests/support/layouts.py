"""Copies of a tensor in each memory layout, and combinations of layouts that cover every pair."""

import itertools

import torch

LAYOUTS = "contiguous", "channels_last", "cropped", "stepped", "transposed"
BROADCAST_LAYOUTS = *LAYOUTS, "broadcast"


def cover_all_pairs(*factors):
    """Few combinations, with one value of each factor, such that any two values of two factors occur together."""

    def get_pairs(combination):
        return set(itertools.combinations(enumerate(combination), 2))

    candidates = {combination: get_pairs(combination) for combination in itertools.product(*factors)}
    uncovered, chosen = set().union(*candidates.values()), []
    while uncovered:
        chosen.append(max(candidates, key=lambda combination: len(candidates[combination] & uncovered)))
        uncovered -= candidates[chosen[-1]]
    return chosen


def _get_strides(shape, layout, rng):
    order, padded_shape, steps = list(range(len(shape))), list(shape), [1] * len(shape)
    if layout == "transposed":
        order[-2:] = reversed(order[-2:])
    elif layout == "channels_last" or (layout in ("cropped", "stepped") and rng.random() < 0.3):
        order = [*order[:1], *order[2:], *order[1:2]]
    if layout == "cropped":
        padded_shape = [size + rng.choice([0, 1, 3, 16]) * (axis > 0) for axis, size in enumerate(shape)]
        padded_shape[-1] += padded_shape[-1] == shape[-1]
    if layout == "stepped":
        steps[rng.choice([-1, rng.randrange(len(shape))])] = rng.choice([2, 3])
    strides, extent = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = extent * steps[axis]
        extent = strides[axis] * padded_shape[axis]
    return strides


def copy_to_layout(values, layout, device, rng):
    """`values` at a random storage offset. The storage ends at the last element, and its gaps hold invalid values.

    The layout "broadcast" keeps only the first values along some axes, and expands them with stride 0.
    """
    if layout == "broadcast":
        return copy_to_layout(shrink_axes(values, rng), rng.choice(LAYOUTS), device, rng).expand(values.shape)
    strides, offset = _get_strides(values.shape, layout, rng), rng.choice([0, 0, 0, 0, 1, 2, 3, 16])
    size = offset + 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    gap_value = torch.nan if values.is_floating_point() else True if values.dtype == torch.bool else 255
    storage = torch.full((size,), gap_value, dtype=values.dtype, device=device)
    return storage.as_strided(values.shape, strides, offset).copy_(values)


def shrink_axes(values, rng):
    """Cuts a random, non-empty set of axes to size 1."""
    axes = rng.sample(range(values.dim()), rng.randint(1, values.dim()))
    return values[tuple(slice(1 if axis in axes else None) for axis in range(values.dim()))]
