"""Rotation, scaling and mirroring with torch operators."""

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.training.data.transfer import copy_to_device

OUTSIDE = -1  # nnU-Net's label for padding, and for voxels outside the non-zero mask


def warp(images: Tensor, labels: Tensor, affines: Tensor, patch_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Sample a patch from the center of each crop. 2D matrices on 3D crops apply to every slice."""
    ndim = affines.shape[-1]
    if ndim < len(patch_size):
        warped = warp(images.flatten(1, 2), labels.flatten(1, 2), affines, patch_size[1:])
        return warped[0].unflatten(1, images.shape[1:3]), warped[1].unflatten(1, labels.shape[1:3])
    crop_size = images.shape[2:]
    axes = [torch.arange(size, device=images.device) - (size - 1) / 2 for size in patch_size]
    grid = torch.meshgrid(*axes, indexing="ij")
    # One map of coordinates per axis, from the crop's center. Elementwise, so that TF32 cannot round them.
    columns = affines.view(*affines.shape, *[1] * ndim)
    centered = [reduce(torch.add, map(torch.mul, row.unbind(1), grid)) for row in columns.unbind(1)]
    normalized = torch.stack([x / (size / 2) for x, size in zip(centered, crop_size, strict=True)][::-1], dim=-1)
    positions = [(x + (size - 1) / 2).flatten(1) for x, size in zip(centered, crop_size, strict=True)]
    warped_images = F.grid_sample(images, normalized, align_corners=False)
    return warped_images, _interpolate_labels(labels, positions).unflatten(2, patch_size)


def _interpolate_labels(labels: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """Return the label with the most interpolation weight among each position's neighbors.

    This equals interpolating every label on its own, at a cost that does not grow with their number.
    """
    padded = F.pad(labels, [1, 1] * len(positions), value=OUTSIDE)
    strides = padded.stride()[2:]
    corner_offsets, fractions = torch.zeros_like(positions[0], dtype=torch.int64), []
    for position, size, stride in zip(positions, labels.shape[2:], strides, strict=True):
        position = position.clamp(-1, size) + 1
        lower = position.floor().clamp_(max=size)
        corner_offsets += lower.long() * stride
        fractions.append((position - lower)[:, None].expand(-1, labels.shape[1], -1))
    corner_offsets = corner_offsets[:, None].expand(-1, labels.shape[1], -1)
    corners = list(itertools.product((0, 1), repeat=len(positions)))
    neighbors = [padded.flatten(2)[..., int(np.dot(corner, strides)) :].gather(2, corner_offsets) for corner in corners]
    result = neighbors[0].clone()
    at_border: tuple[Tensor, ...] | tuple[slice] = (slice(None),)
    if labels.is_cpu:  # on a GPU, finding the few voxels at borders would synchronize with the host
        at_border = (torch.stack(neighbors[1:]) != result).any(dim=0).nonzero(as_tuple=True)
    candidates = torch.stack([neighbor[at_border] for neighbor in neighbors])
    axis_weights = [(1 - fraction[at_border], fraction[at_border]) for fraction in fractions]
    weights = torch.stack([reduce(torch.mul, factors) for factors in itertools.product(*axis_weights)])
    scores = torch.stack([(weights * (candidates == candidate)).sum(dim=0) for candidate in candidates], dim=-1)
    result[at_border] = candidates.gather(0, scores.argmax(dim=-1)[None])[0]
    return result


def mirror_(batches: Sequence[Tensor], flipped: np.ndarray, axes: Sequence[int]) -> None:
    """`flipped` is (B, axes), and says which samples to flip along which of `axes`."""
    for axis, chosen in zip(axes, flipped.T, strict=True):
        if chosen.any():
            samples = copy_to_device(np.flatnonzero(chosen), batches[0].device)
            for batch in batches:
                batch.index_copy_(0, samples, batch.index_select(0, samples).flip(axis + 2))
