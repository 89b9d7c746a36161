"""Noise, blur, brightness, contrast, low resolution and gamma with torch operators.

Each function takes channels of any samples as (n, *S), with parameters for each.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.training.data.sampler import Intensity
from nnunetv2_msr.training.data.transfer import copy_to_device

EPS = 1e-7
BLUR_RADIUS = 3  # the longest kernel that the range of sigmas gives


def _broadcast_per_channel(values: np.ndarray, like: Tensor) -> Tensor:
    return copy_to_device(values, like.device).view(-1, *[1] * (like.ndim - 1))


def _get_spatial_axes(x: Tensor) -> list[int]:
    return list(range(1, x.ndim))


def add_noise(x: Tensor, sigmas: np.ndarray, generator: torch.Generator | None = None) -> Tensor:
    return x.addcmul_(torch.randn(x.shape, generator=generator, device=x.device), _broadcast_per_channel(sigmas, x))


def compute_blur_weights(sigmas: np.ndarray) -> np.ndarray:
    """Return (axes, n, taps) for `sigmas` of (n, axes)."""
    taps, sigma = np.arange(-BLUR_RADIUS, BLUR_RADIUS + 1), sigmas.T[..., None]
    weights = np.exp(-0.5 * (taps / sigma) ** 2) * (np.abs(taps) <= np.floor(3 * sigma + 0.25))
    return weights / weights.sum(axis=-1, keepdims=True)


def can_reflect(size: Sequence[int]) -> bool:
    """Reflection needs axes longer than the padding. Otherwise the blur replicates the border."""
    return min(size) > BLUR_RADIUS


def blur(x: Tensor, sigmas: np.ndarray) -> Tensor:
    """`sigmas` is (n, axes)."""
    x = F.pad(x, [BLUR_RADIUS] * 2 * (x.ndim - 1), mode="reflect" if can_reflect(x.shape[1:]) else "replicate")
    for axis, kernels in enumerate(compute_blur_weights(sigmas), start=1):
        weights = _broadcast_per_channel(kernels.T.ravel(), x).split(len(x))
        shifted = [x.narrow(axis, tap, x.shape[axis] - 2 * BLUR_RADIUS) for tap in range(len(weights))]
        x = shifted[0] * weights[0]
        for values, weight in zip(shifted[1:], weights[1:], strict=True):
            x.addcmul_(values, weight)
    return x


def scale_brightness(x: Tensor, factors: np.ndarray) -> Tensor:
    return x.mul_(_broadcast_per_channel(factors, x))


def change_contrast(x: Tensor, factors: np.ndarray) -> Tensor:
    mean, low, high = (reduce(x, _get_spatial_axes(x), keepdim=True) for reduce in (torch.mean, torch.amin, torch.amax))
    return x.sub_(mean).mul_(_broadcast_per_channel(factors, x)).add_(mean).clamp_(low, high)


def compute_coarse_sizes(size: Sequence[int], scales: np.ndarray, *, keep_slices: bool) -> np.ndarray:
    """Return (n, axes) for `scales` of (n,)."""
    sizes = np.outer(scales, size).round().clip(1).astype(np.int64)
    if keep_slices:
        sizes[:, 0] = size[0]
    return sizes


def lower_resolution(x: Tensor, scales: np.ndarray, *, keep_slices: bool) -> Tensor:
    # Every channel shrinks to a size of its own, so they cannot share a call.
    for channel, size in zip(x, compute_coarse_sizes(x.shape[1:], scales, keep_slices=keep_slices), strict=True):
        coarse = F.interpolate(channel[None, None], size.tolist(), mode="nearest-exact")
        channel.copy_(F.interpolate(coarse, channel.shape, mode="bilinear" if x.ndim == 3 else "trilinear")[0, 0])
    return x


def apply_gamma(x: Tensor, gammas: np.ndarray, *, inverted: bool) -> Tensor:
    """Apply a gamma curve in place, and restore each channel's mean and standard deviation."""
    if inverted:
        return apply_gamma(x.neg_(), gammas, inverted=False).neg_()
    std, mean = torch.std_mean(x, _get_spatial_axes(x), keepdim=True)
    low = x.amin(_get_spatial_axes(x), keepdim=True)
    value_range = x.amax(_get_spatial_axes(x), keepdim=True) - low
    x.sub_(low).div_(value_range.clamp(min=EPS)).pow_(_broadcast_per_channel(gammas, x)).mul_(value_range)
    new_std, new_mean = torch.std_mean(x, _get_spatial_axes(x), keepdim=True)
    return x.sub_(new_mean).mul_(std / new_std.clamp(min=EPS)).add_(mean)


def augment_intensity_(images: Tensor, intensity: Intensity, *, seed: int, keep_slices: bool) -> None:
    transforms: list[Callable[[Tensor, np.ndarray], Tensor]] = [
        partial(add_noise, generator=torch.Generator(images.device).manual_seed(seed)),
        blur,
        scale_brightness,
        change_contrast,
        partial(lower_resolution, keep_slices=keep_slices),
        partial(apply_gamma, inverted=True),
        partial(apply_gamma, inverted=False),
    ]
    rows = images.view(-1, *images.shape[2:])
    for transform, (chosen, parameters) in zip(transforms, intensity, strict=True):
        if chosen.any():
            index = copy_to_device(np.flatnonzero(chosen), images.device)
            rows.index_copy_(0, index, transform(rows.index_select(0, index), parameters[chosen]))
