"""Keeps the flux of stars and beads, which a denoiser with the least squared error would shrink."""

import torch
from torch import Tensor

from fastdenoise.inference.cells import list_strips

_RADIUS = 3  # of the ring of background around the 5×5 aperture
_MIN_PEAK_SIGMAS = 1.5  # in the result, above the ring
_MAX_RING_RATIO = 0.5  # of the ring's range to the peak


def _find_candidates(all_windows: Tensor, rows: slice) -> Tensor:
    """Returns indices (N, 3). Four pixels of the ring and four neighbors rule out nearly all windows."""
    windows = all_windows[:, rows]
    bound = torch.maximum(windows[..., 0, _RADIUS], windows[..., -1, _RADIUS])
    for column in 0, -1:
        bound.clamp_min_(windows[..., _RADIUS, column])
    bound += _MIN_PEAK_SIGMAS
    for row, column in (-1, 0), (1, 0), (0, -1), (0, 1):
        bound.clamp_min_(windows[..., _RADIUS + row, _RADIUS + column])
    indices = (windows[..., _RADIUS, _RADIUS] > bound).nonzero()
    indices[:, 1] += rows.start
    return indices


def restore_point_flux(noisy: Tensor, denoised: Tensor) -> Tensor:
    """Gives each isolated peak of `denoised` (1, C, H, W) the sum that its aperture has in `noisy`, in place.

    The noise has a standard deviation of about 1. The change is spread evenly, so it adds the noise of one pixel.
    """
    side = 2 * _RADIUS + 1
    if min(denoised.shape[2:]) < side:
        return denoised
    windows, noisy_windows = (images[0].unfold(1, side, 1).unfold(2, side, 1) for images in (denoised, noisy))
    strips = list_strips(denoised[..., 2 * _RADIUS :, :], 1, denoised.device)
    indices = torch.cat([_find_candidates(windows, rows) for rows in strips])
    results = windows[*indices.T]
    residuals = noisy_windows[*indices.T] - results
    ring = torch.cat([results[:, 0], results[:, -1], results[:, :, 0], results[:, :, -1]], dim=1)
    ring_max, peak = ring.amax(1), results[:, _RADIUS, _RADIUS]
    sigma = residuals.square().mean((1, 2)).sqrt()
    is_source = (peak - ring_max > _MIN_PEAK_SIGMAS * sigma) & (peak >= results.amax((1, 2)))
    is_source &= ring_max - ring.amin(1) < _MAX_RING_RATIO * (peak - ring_max)
    channels, tops, lefts = indices[is_source].T[..., None, None]
    offsets = torch.arange(1, side - 1, device=denoised.device)
    deficits = residuals[is_source, 1:-1, 1:-1].mean((1, 2), keepdim=True)
    denoised[0].index_put_((channels, tops + offsets[:, None], lefts + offsets), deficits, accumulate=True)
    return denoised
