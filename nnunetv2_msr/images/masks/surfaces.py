"""Measures how compact each structure of a mask is, for all structures in one pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnunetv2_msr.images.slices import select_strides

MAX_SAMPLED_VOXELS = 2**22


def sample_foreground(mask: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return the bounding box of the labeled voxels, subsampled if it is large, and its strides."""
    has_foreground = mask.any(0)
    if not has_foreground.any():
        return mask[:1, :1, :1], [1, 1, 1]
    indices = [np.flatnonzero(x) for x in (mask.any((1, 2)), has_foreground.any(1), has_foreground.any(0))]
    strides = select_strides([int(np.ptp(axis)) + 1 for axis in indices], MAX_SAMPLED_VOXELS)
    box = (slice(axis[0], axis[-1] + 1, stride) for axis, stride in zip(indices, strides, strict=True))
    return mask[*box], strides


def count_faces(mask: np.ndarray, structures: Sequence[Any]) -> np.ndarray:
    """Return the number of voxel faces on the surface of each label or region, as structures, axes."""
    size = max(int(mask.max()), *(int(np.max(labels)) for labels in structures)) + 1
    is_member = np.array([np.isin(np.arange(size), labels) for labels in structures], float)
    padded, counts = np.pad(mask, 1), []
    for axis in range(mask.ndim):
        before, after = (padded[*[slice(None)] * axis, part] for part in (slice(-1), slice(1, None)))
        is_face = before != after
        pairs = np.bincount(before[is_face].astype(int) * size + after[is_face], minlength=size**2).reshape(size, size)
        counts.append(((is_member @ (pairs + pairs.T)) * (1 - is_member)).sum(1))
    return np.transpose(counts)
