"""nnU-Net's resampling of label maps, in a time that does not depend on the number of labels.

nnU-Net interpolates each label's indicator linearly, and takes the argmax. Only the corners of the cell around a
sample can win, so a cell with one label needs no arithmetic, and any other has at most eight candidates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.preprocessing.resampling import compute_source_positions, find_nearest_neighbor_axis, upload_array

MIXED_CELL = -2  # below every label, including the -1 outside the non-zero mask
CHUNK_SIZES = {"cpu": 2**14, "cuda": 2**20}  # in samples


@dataclass(frozen=True)
class _AxisSamples:
    """For each sample along one axis, the source indices that it reads and their weights."""

    corners: Tensor  # (1 or 2, samples)
    weights: Tensor  # the same shape
    nearest: Tensor


def _locate_samples(size: int, new_size: int, device: torch.device, *, is_linear: bool) -> _AxisSamples:
    nearest = compute_source_positions(size, new_size, nearest=True)
    corners, weights = nearest[None], np.ones((1, new_size))
    if is_linear and size != new_size:
        positions = compute_source_positions(size, new_size, nearest=False)
        corners = np.stack([np.floor(positions), np.ceil(positions)])
        # The rounding of SciPy's weights decides between nearly equal scores, so they are computed in its order.
        weights = np.stack([1 - positions % 1, 1 - (1 - positions % 1)])
    return _AxisSamples(
        *(upload_array(values, device) for values in (corners.astype(int), weights, nearest.astype(int)))
    )


def _sample_uniform_cells(labels: Tensor, axes: Sequence[_AxisSamples]) -> Tensor:
    """Return the label of each sample's cell, or MIXED_CELL if the cell's corners differ."""
    cells = labels.clone()
    for axis in sorted(range(3), key=lambda axis: len(axes[axis].nearest) / labels.shape[axis]):
        if len(axes[axis].corners) == 2:
            lower, upper = (cells.narrow(axis, start, cells.shape[axis] - 1) for start in (0, 1))
            lower.masked_fill_(lower != upper, MIXED_CELL)
        if (size := len(axes[axis].nearest)) != cells.shape[axis]:
            indices = axes[axis].corners[0].view(-1, *[1] * (2 - axis))
            cells = cells.gather(axis, indices.expand(*cells.shape[:axis], size, *cells.shape[axis + 1 :]))
    return cells


def _select_labels(labels: Tensor, axes: Sequence[_AxisSamples], samples: Tensor) -> Tensor:
    """Return the label with the highest score at each flat index. A tie goes to the nearest, or else the lowest."""
    shape = [len(axis.nearest) for axis in axes]
    corners, nearest, weights = samples.new_zeros(1, 1), samples.new_zeros(1), axes[0].weights.new_ones(1, 1)
    for index, (axis, stride) in enumerate(zip(axes, labels.stride(), strict=True)):
        coordinates = samples // math.prod(shape[index + 1 :]) % shape[index]
        corners = (corners[:, None] + axis.corners[:, coordinates] * stride).flatten(0, 1)
        weights = (weights[:, None] * axis.weights[:, coordinates]).flatten(0, 1)
        nearest = nearest + axis.nearest[coordinates] * stride
    candidates = labels.take(torch.cat([nearest[None], corners]))
    values = candidates.to(weights.dtype)
    scores, matches = torch.zeros_like(values), torch.empty_like(values)
    for corner_values, corner_weights in zip(values[1:], weights, strict=True):
        scores.addcmul_(torch.eq(values, corner_values, out=matches), corner_weights)
    is_best = scores == scores.amax(0)
    lowest = torch.where(is_best, candidates, torch.iinfo(labels.dtype).max).amin(0)
    return torch.where(is_best[0], candidates[0], lowest)


def resample_labels(
    labels: Tensor, new_shape: Sequence[int], spacing: Sequence[float], new_spacing: Sequence[float]
) -> Tensor:
    """Resample `labels` (z, y, x), signed integers from -1, as nnU-Net's default function does."""
    labels = labels.contiguous()
    if labels.shape == tuple(new_shape):
        return labels
    nearest_axis = find_nearest_neighbor_axis(spacing, new_spacing)
    axes = [
        _locate_samples(size, new_size, labels.device, is_linear=axis != nearest_axis)
        for axis, (size, new_size) in enumerate(zip(labels.shape, new_shape, strict=True))
    ]
    result = _sample_uniform_cells(labels, axes).view(-1)
    for samples in (result == MIXED_CELL).nonzero()[:, 0].split(CHUNK_SIZES[labels.device.type]):
        result[samples] = _select_labels(labels, axes, samples)
    return result.view(*new_shape)
