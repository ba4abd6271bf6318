"""Turns scenes into (noisy, clean) pairs, as cameras would."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fastdenoise.functional as FD
from fastdenoise.data.loading import Pair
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
    convert_to_gray,
    quantize_to_8_bits,
    simulate_jpeg,
)
from fastdenoise.models.bases import get_opponent_basis, mix_channels

# Gauss-Hermite quadrature for a standard normal distribution, as (node, weight).
_QUADRATURE = (-2.334, 0.0459), (-0.742, 0.4541), (0.742, 0.4541), (2.334, 0.0459)


def _stack_opponent_channels(luma: Tensor, chroma: Tensor) -> Tensor:
    return torch.cat([luma, chroma.expand(-1, 2, -1, -1)], dim=1)


def _sample_sharpening_response(sampler: ParameterSampler, images: Tensor) -> Tensor:
    return 1 + sampler.uniform(-0.5, 1.5).clamp_min(0) * (
        1 - compute_gaussian_response(sampler.uniform(0.6, 1.6), images)
    )


def simulate_optics(scenes: Tensor, max_blur: float = 1.7) -> Tensor:
    """Softens, sharpens and exposes, and blurs the colors as demosaicing does."""
    sampler, basis = ParameterSampler.for_batch(scenes), get_opponent_basis(3, scenes.device)
    softness = max_blur * sampler.uniform(0.1, 1) ** 1.1
    luma = compute_gaussian_response(softness, scenes) * _sample_sharpening_response(sampler, scenes)
    chroma = compute_gaussian_response(softness + sampler.uniform(0.2, 1.4), scenes)
    images = mix_channels(basis.T, apply_response(mix_channels(basis, scenes), _stack_opponent_channels(luma, chroma)))
    return (images.clamp_min(0) ** sampler.log_uniform(0.8, 1.5) * sampler.log_uniform(0.55, 1.15)).clamp(0, 1)


def _demosaic(noise: Tensor, sampler: ParameterSampler) -> Tensor:
    """Keeps one color at each pixel, and interpolates the rest with some of the detail of the kept one."""
    parity = torch.arange(noise.shape[-1], device=noise.device) % 2
    kept = (parity + parity[:, None] == torch.arange(3, device=noise.device)[:, None, None]).float()
    down, across = ((frequency * (2 * torch.pi)).cos() for frequency in get_frequencies(noise.shape[-1], noise.device))
    sparse = (1 + down) * (1 + across)
    smooth = apply_response(noise * kept, torch.stack([sparse, 1 + (down + across) / 2, sparse]))
    mosaic = (noise * kept).sum(1, keepdim=True)
    detail = apply_response(mosaic, 2 - down.square() - across.square())
    return smooth + sampler.uniform(-0.1, 0.7).clamp_min(0) * detail * (1 - kept)


def _sample_white_balance(sampler: ParameterSampler) -> Tensor:
    gains = sampler.log_uniform(1, 2.5, 3)
    gains[:, 1] = 1
    return gains


def _sample_sensor_noise(clean: Tensor, sampler: ParameterSampler) -> Tensor:
    """Shot and read noise of the linear signal, through white balance, a color matrix and a tone curve."""
    gamma, toe = sampler.uniform(1.6, 2.6), sampler.log_uniform(0.02, 0.25)
    shoulder = (1.001 - clean ** sampler.uniform(2, 8)) ** sampler.uniform(0, 1)
    slope = (clean + toe) ** (1 - gamma) * shoulder
    gains, linear = _sample_white_balance(sampler), clean**gamma
    signal = torch.lerp(linear, linear.mean(1, keepdim=True), sampler.uniform(0.1, 0.5)) / gains
    noise = FD.poisson_gaussian_noise(signal, 1.0, sampler.log_uniform(2e-4, 0.1), exact=False) - signal
    noise = torch.where(sampler.bernoulli(0.8), _demosaic(noise, sampler), noise) * gains
    noise = torch.lerp(noise.mean(1, keepdim=True), noise, sampler.uniform(1, 1.9))
    return noise * torch.lerp(slope, slope.mean(1, keepdim=True), sampler.uniform() ** 2)


def _simulate_noise_reduction(noise: Tensor, clean: Tensor, sampler: ParameterSampler) -> Tensor:
    """Noise reduction leaves soft grain and blotches of color, with heavy tails, and more of both at edges."""
    basis = get_opponent_basis(3, noise.device)
    blur = sampler.uniform(0, 1.2)
    luma = compute_gaussian_response(blur, noise) + sampler.uniform() ** 2 * 2 * compute_gaussian_response(
        sampler.uniform(1.2, 4), noise
    )
    luma = (luma + 0.3 * sampler.uniform() ** 3) * _sample_sharpening_response(sampler, noise)
    chroma = compute_gaussian_response(blur + sampler.log_uniform(0.1, 2.5), noise) + 0.1 * sampler.uniform() ** 3
    chroma = chroma + sampler.uniform() ** 2 * 4 * compute_gaussian_response(sampler.log_uniform(2, 8), noise)
    luma, chroma = apply_response(mix_channels(basis, noise), _stack_opponent_channels(luma, chroma)).split(
        [1, 2], dim=1
    )
    luma = normalize_power(luma)
    luma = luma * (1 + sampler.uniform(-0.3, 0.3).clamp_min(0) * luma.abs().clamp_max(4))
    chroma = normalize_power(chroma) * (sampler.normal(0.55) - 0.65).exp() * sampler.log_uniform(0.8, 1.25, 2)

    brightness = clean.mean(1, keepdim=True)
    edges = F.max_pool2d(brightness, 3, 1, 1) + F.max_pool2d(-brightness, 3, 1, 1)
    level = 1 + sampler.uniform(-0.5, 1).clamp_min(0) * (edges * sampler.log_uniform(4, 20)).tanh()
    level = level * (sampler.normal(0.25) * (brightness * sampler.uniform(3, 9) + sampler.uniform(0, 7)).sin()).exp()
    return normalize_power(mix_channels(basis.T, torch.cat([luma, chroma], dim=1)) * level)


def _store_photo(noisy: Tensor, clean: Tensor, jpeg_probability: float) -> Pair:
    sampler = ParameterSampler.for_batch(noisy)
    is_fine = sampler.bernoulli(0.7)
    quantization_scale = torch.where(is_fine, sampler.log_uniform(0.02, 0.2), sampler.log_uniform(0.1, 0.6))
    noisy = simulate_jpeg(noisy.clamp(0, 1), quantization_scale, jpeg_probability)
    is_gray = sampler.bernoulli(0.07)
    return quantize_to_8_bits(convert_to_gray(is_gray, noisy)), convert_to_gray(is_gray, clean)


def generate_processed_photo_pair(scenes: Tensor) -> Pair:
    """What a camera stores after its own noise reduction and sharpening."""
    sampler, clean = ParameterSampler.for_batch(scenes), simulate_optics(scenes)
    noise = _simulate_noise_reduction(_sample_sensor_noise(clean, sampler), clean, sampler)
    noise *= torch.where(sampler.bernoulli(0.6), sampler.log_uniform(2.5, 14), sampler.log_uniform(1, 30)) / 255
    sigma = apply_gaussian_blur(noise.square(), 3.0).clamp_min(1e-10).sqrt()
    return _store_photo(clean + noise, compute_clipped_mean(clean, sigma), 0.7)


def generate_developed_raw_pair(scenes: Tensor) -> Pair:
    """Raw data developed with no noise reduction. Strong noise is skewed by the tone curve, and clipped at black."""
    sampler = ParameterSampler.for_batch(scenes)
    gamma, toe = sampler.uniform(1.8, 2.6), sampler.log_uniform(0.001, 0.03)
    black, white = toe ** (1 / gamma), (1 + toe) ** (1 / gamma)

    def apply_tone_curve(linear: Tensor) -> Tensor:
        return ((linear.clamp(0, 1).add_(toe).log_() / gamma).exp_() - black) / (white - black)

    exposed = simulate_optics(scenes, max_blur=2.6) * sampler.log_uniform(0.35, 1.4).clamp_max(1)
    linear = (torch.lerp(black, white, exposed) ** gamma - toe).clamp_min(0)
    gains, saturation = _sample_white_balance(sampler), sampler.uniform(1, 1.8)
    raw = torch.lerp(linear.mean(1, keepdim=True), linear, 1 / saturation) / gains
    shot = sampler.log_uniform(1e-4, 0.03)
    read_variance = (2.18 * shot.log() + 0.5 + sampler.normal(0.8)).exp()
    noise = FD.sensor_noise(raw, shot, 0.6 * read_variance.sqrt(), sampler.uniform(-0.15, 0.15), 0.0) - raw
    noise = _demosaic(noise, sampler) * gains
    noise = torch.lerp(noise.mean(1, keepdim=True), noise, saturation)
    # Some converters resample for lens distortion, or sharpen.
    softening = compute_gaussian_response(sampler.uniform(-0.8, 0.8).clamp_min(0), noise)
    noise = apply_response(noise, softening * _sample_sharpening_response(sampler, noise) ** sampler.bernoulli(0.3))
    variance = shot * raw + read_variance
    variance = torch.lerp(variance, variance.mean(1, keepdim=True), 0.2)
    sigma = (variance * (noise.square() / variance).mean((2, 3), keepdim=True)).sqrt()
    clean = sum((weight * apply_tone_curve(linear + node * sigma) for node, weight in _QUADRATURE), 0 * linear)
    return _store_photo(apply_tone_curve(linear + noise), clean, 0.3)
