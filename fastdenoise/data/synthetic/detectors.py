"""Turns scenes into (noisy, clean) pairs, as scientific detectors and simulations would."""

import torch
from torch import Tensor

import fastdenoise.functional as FD
from fastdenoise.data.loading import Pair
from fastdenoise.data.synthetic.cameras import simulate_optics
from fastdenoise.data.synthetic.parameters import (
    ParameterSampler,
    apply_gaussian_blur,
    apply_response,
    compute_gaussian_response,
    get_frequencies,
    normalize_power,
)
from fastdenoise.data.synthetic.storage import (
    compute_clipped_mean,
    compute_clipping_bias,
    convert_to_gray,
    quantize_to_8_bits,
    simulate_jpeg,
)


def _generate_point_sources(sampler: ParameterSampler, size: int) -> Tensor:
    """Returns (N, 1, size, size): stars, beads or hot pixels, with peaks of 2 to 300."""
    draws = torch.rand(sampler.batch_size, 2, size, size, device=sampler.device)
    peaks = sampler.log_uniform(2, 10) * sampler.log_uniform(2, 30) ** draws[:, 1:].square()
    points = peaks * (draws[:, :1] < sampler.log_uniform(2e-4, 6e-3))
    # A sampled profile, because that of `compute_gaussian_response` rings when it is narrow.
    offsets, width = torch.fft.fftfreq(size, 1 / size, device=sampler.device), 0.3 * 7 ** sampler.uniform() ** 1.3
    down, across = offsets[:, None] - sampler.uniform(-0.3, 0.3), offsets - sampler.uniform(-0.3, 0.3)
    profile = (-(down.square() + across.square()) / (2 * width.square())).exp()
    return apply_response(points, torch.fft.rfft2(profile)).clamp_min(0)


def _apply_color_filter_array(images: Tensor, probability: float) -> Tensor:
    """Gives each channel a gain for each pixel of a 2×2 cell, so that the mean of the channels is a raw mosaic."""
    sampler, size = ParameterSampler.for_batch(images), images.shape[-1]
    colors = torch.arange(3, device=images.device)[:, None, None]
    bayer = (colors == torch.tensor([[0, 1], [1, 2]], device=images.device)) * sampler.uniform(0.4, 1, 3)
    gains = torch.where(sampler.bernoulli(0.5), bayer, sampler.uniform(0.2, 1, 12).view(-1, 3, 2, 2))
    return torch.where(sampler.bernoulli(probability), images * gains.tile(size // 2, size // 2), images)


def _correlate_noise(noise: Tensor, probability: float) -> Tensor:
    """Interpolation, reconstruction and a scanner's bandwidth correlate neighbors. The power is kept."""
    sampler, size = ParameterSampler.for_batch(noise), noise.shape[-1]
    down, across = ((2 * torch.pi * frequency).cos() for frequency in get_frequencies(size, noise.device))
    smear = sampler.uniform(0.05, 1)
    response = (1 + smear * across) * (1 + smear * down * sampler.uniform(-1, 5).clamp(0, 1))
    blurred = compute_gaussian_response(sampler.log_uniform(0.4, 1.4), noise)
    response = torch.where(sampler.bernoulli(0.5), response, blurred) + 0.4 * sampler.uniform() ** 3
    return apply_response(noise, normalize_power(torch.where(sampler.bernoulli(probability), response, 1.0)))


def generate_additive_noise_pair(scenes: Tensor) -> Pair:
    """Mostly white noise, as in simulations, renders and shrunken photos, at any signal-to-noise ratio."""
    sampler, size = ParameterSampler.for_batch(scenes), scenes.shape[-1]
    is_gray, regime = sampler.bernoulli(0.4), sampler.uniform()
    is_faint, is_extreme = regime < 0.2, regime > 0.93
    clean = torch.where(sampler.bernoulli(0.4), scenes, simulate_optics(scenes, max_blur=1.0))
    is_smooth = sampler.uniform() < 0.1 + 0.4 * is_faint
    clean = apply_gaussian_blur(clean, sampler.log_uniform(1, 12) * is_smooth)
    clean = convert_to_gray(is_gray, _apply_color_filter_array(clean, 0.07))
    sigma = torch.where(is_faint, sampler.log_uniform(0.03, 2), sampler.log_uniform(2, 55))
    sigma = torch.where(is_extreme, sampler.log_uniform(55, 300), sigma) / 255
    clean = (clean + sigma * _generate_point_sources(sampler, size) * sampler.bernoulli(0.2)).clamp(0, 1)

    brightness = clean / (clean.mean((1, 2, 3), keepdim=True) + 0.05)
    level = torch.lerp(torch.ones_like(clean), brightness, sampler.uniform(-1, 1.3).clamp(0, 0.99))
    level = level ** (0.5 + 0.5 * sampler.bernoulli(0.2))  # shot noise, or speckle
    field = sampler.fractal_noise(1, size, 2.5, 3.5)
    field = torch.where(sampler.bernoulli(0.25), field.sign(), field) * sampler.uniform(0, 0.8) * sampler.bernoulli(0.2)
    sigma = sigma * level * (field + sampler.normal(0.3, 3) * (sampler.bernoulli(0.25) & ~is_gray)).exp()
    # Tukey's lambda: 0.14 is nearly Gaussian, 1 is uniform, and below 0 the tails are heavy.
    shape = torch.where(sampler.bernoulli(0.7), 0.14, 1.2 * sampler.uniform() ** 3 - 0.2)
    noise = FD.sensor_noise(torch.zeros_like(clean), 0.0, 1.0, shape, sampler.uniform(-6, 0.5).clamp_min(0))
    noise = torch.where(is_gray | sampler.bernoulli(0.06), noise[:, :1], noise)
    noisy = clean + sigma * _correlate_noise(normalize_power(noise), 0.2)
    is_stored = sampler.bernoulli(0.6) & ~is_faint & ~is_extreme
    stored = quantize_to_8_bits(simulate_jpeg(noisy.clamp(0, 1), sampler.log_uniform(0.05, 0.5), 0.15))
    return torch.where(is_stored, stored, noisy), torch.where(is_stored, compute_clipped_mean(clean, sigma), clean)


def generate_microscope_pair(scenes: Tensor) -> Pair:
    """Few photons, and a detector's own noise and offset. Color channels are independent stains, or empty."""
    sampler, size = ParameterSampler.for_batch(scenes), scenes.shape[-1]
    is_gray = sampler.bernoulli(0.72)
    stains = torch.cat([scenes[:, :1], scenes[:, 1:2].mT, scenes[:, 2:].flip(2)], dim=1)
    stains = torch.lerp(stains, scenes, sampler.uniform(-1, 0.6).clamp_min(0)) * sampler.log_uniform(0.3, 1, 3)
    exposure = sampler.log_uniform(0.15, 1.6) * torch.where(sampler.bernoulli(0.07), 0.03, 1.0)
    signal = torch.where(is_gray, scenes[:, :1], stains) * exposure + sampler.log_uniform(5e-4, 0.15)
    is_counted = sampler.bernoulli(0.15)
    shot = sampler.log_uniform(5e-4, 0.25) * sampler.normal(0.3, 3).exp() ** ~is_gray
    shot = torch.where(is_counted, signal.mean((1, 2, 3), keepdim=True) / sampler.log_uniform(0.04, 4), shot)
    read = (shot * sampler.log_uniform(0.02, 4)).clamp_max(0.06) * ~is_counted + 1e-8
    points = _generate_point_sources(sampler, size) * sampler.bernoulli(0.3)
    signal = signal + points * (shot * signal + read.square()).sqrt()

    detected = FD.poisson_gaussian_noise(signal, shot, 0.0)
    # A photomultiplier's gain varies from photon to photon, with a long upper tail.
    excess = sampler.uniform(-0.5, 1).clamp_min(0) * ~is_counted
    spread = torch.log1p(excess * shot / detected.maximum(shot))
    detected = detected * FD.gaussian_noise(-spread / 2, spread.sqrt()).exp()
    rows = read * sampler.uniform(-1, 0.3).clamp_min(0)
    noise = FD.sensor_noise(detected, 0.0, 0.6 * read, sampler.uniform(-0.2, 0.15), rows) - signal
    smear = sampler.uniform(-0.25, 0.25).clamp_min(0)
    noise = torch.where(is_counted, noise, _correlate_noise(noise + smear * noise.roll(1, 3), 0.3))
    offset = sampler.uniform(-0.06, 0.12).clamp_min(0)
    noisy, clean = signal + offset + noise, signal + offset
    # Only pixels without a photon are clipped at black.
    clipped = clean + (-signal / shot).exp() * compute_clipping_bias(offset, read)
    clipped = clipped - compute_clipping_bias(1 - clean, ((1 + excess) * shot * signal + read.square()).sqrt())
    is_stored = sampler.bernoulli(0.6) & ~is_counted
    is_present = is_gray | (sampler.uniform(channel_count=3) > 0.1)
    noisy, clean = torch.where(is_stored, quantize_to_8_bits(noisy), noisy), torch.where(is_stored, clipped, clean)
    return torch.where(is_gray, noisy[:, :1], noisy) * is_present, torch.where(
        is_gray, clean[:, :1], clean
    ) * is_present


def generate_clean_pair(scenes: Tensor) -> Pair:
    """Sharp or blurred images, some JPEG-compressed. Half have no noise, and half faint white noise."""
    sampler = ParameterSampler.for_batch(scenes)
    clean = torch.where(sampler.bernoulli(0.5), simulate_optics(scenes, max_blur=0.9), scenes)
    clean, is_gray = _apply_color_filter_array(clean, 0.04), sampler.bernoulli(0.3)
    clean = convert_to_gray(is_gray, simulate_jpeg(clean, sampler.log_uniform(0.05, 0.5), 0.35)).clamp(0, 1)
    noise = sampler.white_noise(3, scenes.shape[-1])
    sigma = sampler.log_uniform(0.5, 5) / 255 * sampler.bernoulli(0.5)
    noisy = quantize_to_8_bits(clean + sigma * torch.where(is_gray, noise[:, :1], noise))
    return noisy, torch.where(sigma > 0, compute_clipped_mean(clean, sigma + 1e-9), noisy)
