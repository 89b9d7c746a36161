"""The regular orthogonal grid of a stack of slices.

The grid keeps the axes and pixel spacing of the slices. Each voxel takes the nearest stored pixel, so resampling
creates no new intensity or label, and moves an image and its mask identically.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.dicom.headers import Slice
from nnunetv2_msr.images.formats.dicom.spacing import POSITION_TOLERANCE, find_gap, find_runs, is_evenly_spaced
from nnunetv2_msr.images.grid import Grid, check_size
from nnunetv2_msr.images.orientation import LPS_TO_RAS
from nnunetv2_msr.images.shear import TIE_BIAS, round_index

PLANE_TOLERANCE = 2e-3  # relative to the pixel spacing: direction cosines rounded to three decimals
SAME_POSITION_MM = 0.01


def compute_normal(plane: np.ndarray) -> np.ndarray:
    normal = np.cross(*plane)
    return normal / np.linalg.norm(normal)


def compute_plane_difference(plane: np.ndarray, reference: np.ndarray) -> float:
    return float((np.abs(plane - reference) / np.linalg.norm(reference, axis=1, keepdims=True)).max())


def compute_slab_edges(depths: np.ndarray) -> np.ndarray:
    """Return the len(depths) + 1 depths that bound the slab of each slice."""
    padded = np.concatenate([[2 * depths[0] - depths[1]], depths, [2 * depths[-1] - depths[-2]]])
    return (padded[:-1] + padded[1:]) / 2


def compute_tie_bias(normal: np.ndarray, step: float) -> float:
    """Return the depth to add to a sample. Its direction in patient space is independent of the sign of `normal`."""
    return float(TIE_BIAS * step * np.sign(normal[np.abs(normal).round(3).argmax()]))


def _create_grid(shape: tuple[int, ...], steps: np.ndarray, origin: np.ndarray) -> Grid:
    """Create a grid from `origin` and `steps`, which has a row for each of x, y and z. Both are in LPS."""
    spacing = tuple(np.linalg.norm(steps, axis=1)[::-1].tolist())
    return Grid(shape, spacing, from_matvec(LPS_TO_RAS @ steps.T, LPS_TO_RAS @ origin))


@dataclass(frozen=True)
class StackGeometry:
    grid: Grid
    stored_grid: Grid | None  # sheared, at the mean spacing; None if the slices lie on `grid`
    slice_indices: np.ndarray  # the stored slice for each z of `grid`
    offsets: np.ndarray  # the row and column of `grid` at which each stored slice starts

    def resample(self, voxels: np.ndarray, padding_value: float) -> np.ndarray:
        """Resample channels, z, y, x from the stored slices to `grid`."""
        resampled = np.full((len(voxels), *self.grid.shape), padding_value, voxels.dtype)
        row_count, column_count = voxels.shape[2:]
        for z, index in enumerate(self.slice_indices):
            row, column = self.offsets[index]
            resampled[:, z, row : row + row_count, column : column + column_count] = voxels[:, index]
        return resampled

    def extract_slices(self, mask: np.ndarray, slices: Sequence[Slice]) -> list[np.ndarray]:
        """Return, for each of the stored `slices`, a view of the nearest plane of the z, y, x `mask` on `grid`."""
        lps_axes: np.ndarray = LPS_TO_RAS @ np.asarray(self.grid.affine)[:3, :3]
        to_index = np.linalg.inv(lps_axes)
        origin = LPS_TO_RAS @ np.asarray(self.grid.affine)[:3, 3]
        planes, (row_count, column_count) = [], slices[0].shape
        for image, (row, column) in zip(slices, self.offsets, strict=True):
            z = round_index(to_index[2] @ (image.position - origin)).clip(0, len(mask) - 1)
            planes.append(mask[z, row : row + row_count, column : column + column_count])
        return planes


def _compute_common_plane(slices: Sequence[Slice], name: str) -> np.ndarray:
    planes = np.array([image.plane for image in slices])
    plane = np.median(planes, axis=0)
    if compute_plane_difference(planes, plane) > PLANE_TOLERANCE:
        raise UserError(f"{name} has slices that differ in ImageOrientationPatient or PixelSpacing.")
    spacing = np.linalg.norm(plane, axis=1, keepdims=True)
    left, _, right = np.linalg.svd(plane / spacing, full_matrices=False)
    return left @ right * spacing  # ITK refuses axes that rounding has left not quite orthogonal


def is_collinear(slices: Sequence[Slice]) -> bool:
    """Return whether the positions of `slices`, which are sorted by depth, lie on one line."""
    plane = slices[0].plane
    positions = np.array([image.position for image in slices]) - slices[0].position
    depths = positions @ compute_normal(plane)
    deviations = np.linalg.norm(positions - np.outer(depths / max(depths[-1], SAME_POSITION_MM), positions[-1]), axis=1)
    return bool(deviations.max() <= max(np.linalg.norm(plane[0]), POSITION_TOLERANCE * np.diff(depths).mean()))


def _select_slices(depths: np.ndarray, normal: np.ndarray, name: str) -> tuple[float, float, np.ndarray]:
    """Extend the finest run over the stack. Return the first depth, the step, and the nearest slice for each z."""
    steps = np.diff(depths)
    run = min(find_runs(steps), key=lambda run: steps[run].mean().round(2))
    step, edges = steps[run].mean(), compute_slab_edges(depths)
    anchor = depths[run.start] + compute_tie_bias(normal, step)
    first, stop = np.ceil((edges[[0, -1]] - anchor) / step).astype(int)
    check_size((int(stop - first), 1, 1), 1, name)
    indices = np.searchsorted(edges[1:-1], anchor + step * np.arange(first, stop))
    return depths[run.start] + first * step, step, indices


def compute_geometry(slices: Sequence[Slice], name: str) -> StackGeometry:
    """Compute the regular grid of `slices`, which are sorted by depth. `name` is the subject of error messages."""
    plane = _compute_common_plane(slices, name)
    normal = compute_normal(plane)
    positions = np.array([image.position for image in slices]) - slices[0].position
    depths = positions @ normal
    steps = np.diff(depths)
    if steps.min() < SAME_POSITION_MM:
        raise UserError(
            f"{name} has several images at one position, such as phases or echoes. Save each as a series of its own."
        )
    if not is_collinear(slices):
        raise UserError(f"{name} has slices whose ImagePositionPatient values do not lie on one line.")
    if is_even := is_evenly_spaced(depths):
        first_depth, step, slice_indices = 0.0, steps.mean(), np.arange(len(slices))
    else:
        thicknesses, numbers = np.array([(image.thickness, image.number) for image in slices]).T
        if (index := find_gap(depths, thicknesses, numbers)) is not None:
            raise UserError(
                f"{name} has a missing slice or irregular spacing: a gap of {steps[index]:.4g} mm follows slice "
                f"{index + 1} of {len(slices)}, and the median step is {np.median(steps):.4g} mm."
            )
        first_depth, step, slice_indices = _select_slices(depths, normal, name)
    offsets = -round_index(-positions @ np.linalg.pinv(plane))  # x, y
    corner, extent = offsets.min(axis=0), np.ptp(offsets, axis=0)
    shape = (len(slice_indices), *(extent[::-1] + slices[0].shape).tolist())
    origin = slices[0].position + corner @ plane + first_depth * normal
    grid = _create_grid(shape, np.vstack([plane, step * normal]), origin)
    stored_steps = np.vstack([plane, positions[-1] / len(steps)])
    stored_grid = _create_grid((len(slices), *slices[0].shape), stored_steps, slices[0].position)
    is_regular = is_even and not extent.any()
    return StackGeometry(grid, None if is_regular else stored_grid, slice_indices, (offsets - corner)[:, ::-1])
