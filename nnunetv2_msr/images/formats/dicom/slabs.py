"""Samples masks that are stored as parallel planes, as in SEG and RTSTRUCT, on the grid of any scan."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunetv2_msr.images.formats.dicom.geometry import compute_normal, compute_tie_bias
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.orientation import LPS_TO_RAS
from nnunetv2_msr.images.shear import round_index

SAME_PLANE_MM = 0.06  # coordinates are often rounded to 0.1 mm
MAX_SLICE_STEP_MM = 10.5


@dataclass(frozen=True)
class Patch:
    """The bounding box of a segment in one plane."""

    position: np.ndarray  # of its first pixel, in LPS mm
    mask: np.ndarray

    def locate_row_ends(self, plane: np.ndarray) -> np.ndarray:
        """Return the positions of the first and last pixel of each row, whose convex hull is that of the mask."""
        rows = np.flatnonzero(self.mask.any(axis=1))
        columns = [self.mask[rows].argmax(axis=1), self.mask.shape[1] - 1 - self.mask[rows, ::-1].argmax(axis=1)]
        return self.position + np.column_stack([np.concatenate(columns), np.tile(rows, 2)]) @ plane


@dataclass(frozen=True)
class Slabs:
    """The sorted depths of the planes along their normal, and the interval of depths that each represents."""

    depths: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def create_uniform(cls, depths: np.ndarray, thickness: float) -> "Slabs":
        return cls(depths, depths - thickness / 2, depths + thickness / 2)

    @classmethod
    def infer_from_steps(cls, depths: np.ndarray, default_thickness: float) -> "Slabs":
        """Create slabs that abut, except where a step exceeds its neighbors because empty planes are omitted."""
        steps = np.diff(depths, prepend=np.nan, append=np.nan)
        steps[steps > max(MAX_SLICE_STEP_MM, 1.1 * default_thickness)] = np.nan
        padded = np.pad(steps, 1, constant_values=np.nan)
        max_steps: np.ndarray = 1.6 * np.fmax(padded[:-2], padded[2:])
        steps[steps > max_steps] = np.nan
        below, above = steps[:-1], steps[1:]
        below, above = np.where(np.isnan(below), above, below), np.where(np.isnan(above), below, above)
        below, above = (np.nan_to_num(side, nan=default_thickness) for side in (below, above))
        return cls(depths, depths - below / 2, depths + above / 2)


def get_lps_affine(grid: Grid) -> np.ndarray:
    """Return the 3x4 matrix from x, y, z indices to LPS mm."""
    assert grid.affine_mm is not None
    return LPS_TO_RAS @ grid.affine_mm[:3]


def is_within_grid(points: np.ndarray, grid: Grid) -> np.ndarray:
    """Return for each LPS point whether it is less than one voxel from the outermost voxel centers of `grid`."""
    affine = get_lps_affine(grid)
    offsets: np.ndarray = points - affine[:, 3]
    indices = np.linalg.solve(affine[:, :3], offsets.T).T
    return (np.abs(indices - (np.array(grid.shape[::-1]) - 1) / 2) < np.array(grid.shape[::-1]) / 2 + 0.4).all(axis=1)


def find_nearest(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    midpoints: np.ndarray = (sorted_values[:-1] + sorted_values[1:]) / 2
    return np.searchsorted(midpoints, values)


def merge_depths(depths: np.ndarray) -> np.ndarray:
    """Return the sorted `depths`, with one value for each plane."""
    depths = np.sort(depths)
    return depths[np.diff(depths, prepend=-np.inf) > 2 * SAME_PLANE_MM]


def crop_patch(mask: np.ndarray, position: np.ndarray, plane: np.ndarray) -> Patch | None:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not rows.size:
        return None
    cropped = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
    corner: np.ndarray = np.array([columns[0], rows[0]])
    return Patch(position + corner @ plane, cropped)


def sample_patches(patches: Sequence[Patch], plane: np.ndarray, slabs: Slabs, grid: Grid) -> np.ndarray:
    """Return the z, y, x mask of the voxels whose centers lie in a pixel of a patch, and within that patch's slab."""
    mask = np.zeros(grid.shape, bool)
    if not patches:
        return mask
    normal, affine = compute_normal(plane), get_lps_affine(grid)
    to_plane = np.linalg.inv(np.vstack([plane, normal]).T)  # from LPS to column, row and depth
    origins = np.array([patch.position for patch in patches]) @ to_plane.T
    sizes = np.array([patch.mask.shape[::-1] for patch in patches])
    slab_indices = find_nearest(slabs.depths, origins[:, 2])
    # A layer for each patch, inside an empty border. The last layer is for depths outside every slab.
    order = np.argsort(slab_indices)
    layers = np.zeros((len(patches) + 1, *(sizes.max(axis=0)[::-1] + 2)), bool)
    for layer, index in zip(layers, order, strict=False):
        layer[1 : sizes[index, 1] + 1, 1 : sizes[index, 0] + 1] = patches[index].mask
    layer_slabs: np.ndarray = slab_indices[order]
    starts, stops = slabs.starts[layer_slabs], slabs.stops[layer_slabs]
    layer_origins = np.vstack([origins[order, :2] - 1, [0, 0]])

    transform = to_plane @ affine
    transform[2, 3] += compute_tie_bias(normal, np.abs(transform[2, :3]).max())
    bounds = [(*origins[:, :2].min(axis=0) - 1, starts[0]), (*(origins[:, :2] + sizes).max(axis=0), stops[-1])]
    corners = np.array(list(itertools.product(*zip(*bounds, strict=True))))
    corners = np.linalg.solve(transform[:, :3], (corners - transform[:, 3]).T)
    first = np.floor(corners.min(axis=1)).astype(int).clip(0, grid.shape[::-1])
    stop = (np.ceil(corners.max(axis=1)).astype(int) + 1).clip(0, grid.shape[::-1])
    x, y = np.arange(first[0], stop[0])[None], np.arange(first[1], stop[1])[:, None]
    # Omitting the zero terms keeps the coordinates one-dimensional on a parallel grid.
    terms = [
        sum((factor * axis for factor, axis in zip(row, (x, y), strict=False) if abs(factor) > 1e-7), row[3])
        for row in transform
    ]
    for z in range(first[2], stop[2]):
        column, row, depth = (term + factor * z for term, factor in zip(terms, transform[:, 2], strict=True))
        index = np.searchsorted(starts, depth, side="right") - 1
        index = np.where(depth < stops[index], index, -1)
        column = round_index(column - layer_origins[index, 0]).clip(0, layers.shape[2] - 1)
        row = round_index(row - layer_origins[index, 1]).clip(0, layers.shape[1] - 1)
        mask[z, first[1] : stop[1], first[0] : stop[0]] = layers[index, row, column]
    return mask
