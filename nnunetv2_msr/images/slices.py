"""Selects, orients, windows and colors the slices that overlays and previews show. It does not import matplotlib."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.orientation import reorder, reorient

VIEWING_ORIENTATION = "LPI"  # rows run to the back or the feet, and the patient's right is on the left
# matplotlib's tab20, with the strong colors first and no gray.
PALETTE = (
    *("1f77b4", "ff7f0e", "2ca02c", "d62728", "9467bd", "8c564b", "e377c2", "bcbd22", "17becf"),
    *("aec7e8", "ffbb78", "98df8a", "ff9896", "c5b0d5", "c49c94", "f7b6d2", "dbdb8d", "9edae5"),
)
COLORS = np.array([[*bytes.fromhex(color), 255] for color in PALETTE]) / 255


def get_label_colors(labels: np.ndarray) -> np.ndarray:
    return COLORS[(labels.astype(int) - 1) % len(COLORS)]


def select_strides(shape: Sequence[int], max_voxel_count: int) -> list[int]:
    """Return a stride for each axis that leaves at most `max_voxel_count` voxels. Long axes are subsampled first."""
    strides = [1] * len(shape)
    while math.prod(sizes := [-(-size // step) for size, step in zip(shape, strides, strict=True)]) > max_voxel_count:
        strides[sizes.index(max(sizes))] += 1
    return strides


def reorient_for_viewing(arrays: Sequence[np.ndarray], grid: Grid) -> tuple[list[np.ndarray], list[float]]:
    """Return `arrays`, which are on `grid`, in the radiological orientation, and their spacing."""
    reorientation = (grid.orientation, VIEWING_ORIENTATION)
    spacing = (1.0, 1.0, 1.0) if grid.spacing is None else grid.spacing
    return [reorient(array, *reorientation) for array in arrays], reorder(spacing, *reorientation)


def find_max_area_slice(mask: np.ndarray, axis: int) -> int:
    areas = np.count_nonzero(mask, axis=tuple({0, 1, 2} - {axis}))
    return int(areas.argmax()) if areas.any() else len(areas) // 2


def select_views(
    image: np.ndarray, mask: np.ndarray, spacing: Sequence[float]
) -> list[tuple[np.ndarray, np.ndarray, list[float]]]:
    """Return the image, the mask and the spacing of the slice with the most labeled voxels along each axis."""
    axes = [axis for axis in range(3) if min(np.delete(mask.shape, axis)) > 1] or [0]
    indices: dict[int, Any] = {
        axis: (..., find_max_area_slice(mask, axis), *[slice(None)] * (2 - axis)) for axis in axes
    }
    return [(image[index], mask[index], np.delete(spacing, axis).tolist()) for axis, index in indices.items()]


def select_window(image: np.ndarray, focus: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(image, (1, 99.5))
    if image.ndim == 2 and focus.any():
        focus_values: np.ndarray = image[focus > 0]
        inner_low, inner_high = np.percentile(focus_values, (5, 95))
        margin = inner_high - inner_low + 0.1 * (high - low)
        low, high = max(low, inner_low - margin), min(high, inner_high + margin)
    return low, max(low, high)
