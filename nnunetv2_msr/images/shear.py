"""Maps between the sheared grid of a tilted gantry and the orthogonal grid that encloses its slices."""

import numpy as np

from nnunetv2_msr.images.grid import Grid

TIE_BIAS = 0.01  # in steps: a point midway between two samples gets the same one, however positions were rounded
MAX_INDEX_ERROR = 0.25


def round_index(index: np.ndarray) -> np.ndarray:
    return np.floor(index + 0.5 - TIE_BIAS).astype(int)


def find_sheared_indices(grid: Grid, sheared: Grid) -> tuple[np.ndarray, ...] | None:
    """Return the z, y, x indices that extract `sheared` from an array on `grid`.

    Return None unless `grid` has the slice planes and pixel spacing of `sheared`, and just encloses it.
    """
    if grid.affine_mm is None or sheared.affine_mm is None:
        return None
    transform = np.linalg.solve(grid.affine_mm, sheared.affine_mm)
    sizes, steps = np.array(sheared.shape[::-1]), transform[:3, :3]
    slice_axis = np.abs(steps[2]).argmax()
    rounded = steps.round()
    rounded[:2, slice_axis] = 0
    drifts = np.abs(steps - rounded) * (sizes - 1)
    is_tilted = drifts[:2, slice_axis].max() > 0.5
    drifts[:2, slice_axis] = 0
    is_permutation = np.array_equal(rounded @ rounded.T, np.eye(3))
    if (
        not (is_tilted and is_permutation)
        or max(drifts.max(), abs((transform[2, 3] + 0.5) % 1 - 0.5)) > MAX_INDEX_ERROR
    ):
        return None
    axes = np.indices(sheared.shape, sparse=True)[::-1]
    indices: list[np.ndarray] = []
    for row, origin, unit_steps in zip(steps, transform[:3, 3], rounded.astype(int), strict=True):
        index = -round_index(-origin - row[slice_axis] * axes[slice_axis])
        indices.insert(0, sum((unit_steps[i] * axes[i] for i in range(3) if i != slice_axis and unit_steps[i]), index))
    is_enclosed = all((index.min(), index.max() + 1) == (0, n) for index, n in zip(indices, grid.shape, strict=True))
    return tuple(indices) if is_enclosed else None
