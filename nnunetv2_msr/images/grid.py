"""The voxel grid of a scan, and how two grids differ."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.orientation import Geometry, reorder, reorient

MAX_VALUE_COUNT = 2**31
MAX_CORNER_OFFSET_VOXELS = 0.25


def format_shape(shape: Sequence[int]) -> str:
    """Format a z, y, x shape in the order x, y, z, as viewers show it."""
    return "x".join(map(str, shape[::-1]))


def format_spacing(spacing: Sequence[float], digit_count: int) -> str:
    """Format a z, y, x spacing in the order x, y, z, with `digit_count` significant digits."""
    return "x".join(f"{step:.{digit_count}g}" for step in spacing[::-1])


def check_size(shape: tuple[int, ...], channels: int, name: str) -> None:
    if math.prod(shape) * channels > MAX_VALUE_COUNT:
        raise UserError(
            f"{name} has {format_shape(shape)} voxels and {channels} channels. The limit is {MAX_VALUE_COUNT:,} values."
        )


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]  # z, y, x
    spacing: tuple[float, ...] | None  # z, y, x, in the header's unit; None if the file states no voxel size
    affine: np.ndarray | None = None  # from x, y, z to RAS, in the header's unit; None if the header states none
    mm_per_unit: float = 1.0
    is_2d: bool = False  # a 2D image, held as one slice

    @property
    def spacing_mm(self) -> tuple[float, ...] | None:
        return self.spacing and tuple(step * self.mm_per_unit for step in self.spacing)

    @property
    def geometry(self) -> Geometry | None:
        return None if self.affine is None or self.is_2d else Geometry(self.affine[:3, :3] * self.mm_per_unit)

    @property
    def voxel_ml(self) -> float | None:
        if self.is_2d or self.spacing_mm is None:
            return None
        # On a sheared grid, a voxel holds less than the product of its sides.
        shear_factor = abs(np.linalg.det(geometry.steps / geometry.spacing)) if (geometry := self.geometry) else 1.0
        return float(shear_factor * math.prod(self.spacing_mm) / 1000)

    @property
    def affine_mm(self) -> np.ndarray | None:
        return None if self.affine is None else np.diag([*[self.mm_per_unit] * 3, 1]) @ self.affine

    @property
    def orientation(self) -> str | None:
        return geometry.orientation if (geometry := self.geometry) else None


def _compute_corners_mm(grid: Grid, orientation: str) -> np.ndarray:
    """Return the positions of the eight corners in mm, ordered as in an array with `orientation`."""
    corners = np.array(list(itertools.product(*[(-0.5, size - 0.5) for size in grid.shape])))[:, ::-1]
    points = apply_affine(grid.affine, corners).T.reshape(3, 2, 2, 2) * grid.mm_per_unit
    return reorient(points, grid.orientation or orientation, orientation)


def describe_grid_difference(grid: Grid, target: Grid) -> str | None:
    """Describe how `grid` differs from `target`. Return None if at most their orientation differs."""
    shape, spacing = grid.shape, grid.spacing_mm
    if grid.orientation and target.orientation and spacing:
        shape, spacing = (tuple(reorder(part, grid.orientation, target.orientation)) for part in (shape, spacing))
    if shape != target.shape:
        return f"{format_shape(shape)} voxels against {format_shape(target.shape)}"
    if not (spacing and target.spacing_mm):
        return None
    if not np.allclose(spacing, target.spacing_mm, rtol=1e-3):
        return f"voxels of {format_spacing(spacing, 4)} mm against {format_spacing(target.spacing_mm, 4)} mm"
    if grid.orientation and target.orientation:
        offsets = _compute_corners_mm(grid, target.orientation) - _compute_corners_mm(target, target.orientation)
        if (distance := np.linalg.norm(offsets, axis=0).max()) > MAX_CORNER_OFFSET_VOXELS * min(spacing):
            return f"it is shifted or tilted by {distance:.3g} mm"
    return None
