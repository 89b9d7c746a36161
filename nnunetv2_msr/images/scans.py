"""The interface of every format's reader: a grid from the header, voxels on request, and a mask writer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.images.grid import Grid, check_size, describe_grid_difference
from nnunetv2_msr.images.orientation import reorient
from nnunetv2_msr.images.shear import find_sheared_indices

MAX_EXTENT_IN_METERS = 5


class Scan(ABC):
    """An opened image file or series. The constructor reads only the header."""

    mask_extension: str
    orientation_conflict: str | None = None  # why the header's orientation cannot be trusted
    data_files: tuple[Path, ...] = ()  # the files, other than its source's, that voxels or geometry come from
    is_lossy: bool = False  # whether the compression in the file may have changed voxel values
    exif_orientation: int = 1  # other than 1 if `read` returns a raster image transposed or flipped for display
    itk_affine: np.ndarray | None = None  # as `Grid.affine`, but as ITK assumes it even without an orientation
    stored_grid: Grid | None = None  # of the stored slices, if `grid` is a resampling of them
    segment_names: tuple[str, ...] = ()  # of a segmentation whose file names its segments
    series_uid: str = ""  # of a DICOM series

    def __init__(self, name: str, grid: Grid, channels: int) -> None:
        self.name, self.grid, self.channels = name, grid, channels
        check_size(grid.shape, channels, name)
        if min(*grid.shape, channels) < 1:
            raise UserError(f"{name} has no voxels.")
        if grid.spacing and not all(0 < step < math.inf for step in grid.spacing):
            raise UserError(f"{name} has the impossible voxel size {grid.spacing[::-1]}.")
        if grid.affine is not None and not (np.isfinite(grid.affine).all() and np.linalg.det(grid.affine)):
            raise UserError(f"{name} has an affine that spans no volume.")
        if grid.spacing and grid.mm_per_unit == 1000:
            extent = max(np.multiply(grid.shape, grid.spacing)[int(grid.is_2d) :])
            if extent > MAX_EXTENT_IN_METERS:
                raise UserError(
                    f"{name} states its voxel size in meters, which makes it {extent:.4g} m long. Correct the unit in "
                    "its header."
                )

    def interpret_channels(self, channel_count: int) -> None:
        """If the file leaves open what its channels are, choose the interpretation that has `channel_count`."""
        return

    def read(self) -> np.ndarray:
        """Return the voxels as channels, z, y, x, in a dtype that holds their values."""
        with reading(self.name):
            voxels = self._read()
        if np.iscomplexobj(voxels):
            raise UserError(f"{self.name} holds complex numbers. Save their magnitude.")
        return voxels

    def read_on(self, target: "Scan", *, trust_headers: bool = True) -> np.ndarray:
        """Return the voxels in the orientation of `target`.

        The grids must match, or only the shapes if `trust_headers` is false.
        """
        grid = self.grid if trust_headers else Grid(self.grid.shape, None)
        if difference := describe_grid_difference(grid, target.grid):
            if (stored := target.stored_grid) and not describe_grid_difference(grid, stored):
                return target.resample_stored(reorient(self.read(), grid.orientation, stored.orientation))
            if indices := find_sheared_indices(grid, target.grid):
                return np.stack([channel[indices] for channel in self.read()])
            raise UserError(f"{self.name} is not on the grid of {target.name}: {difference}.")
        return reorient(self.read(), grid.orientation, target.grid.orientation)

    def resample_stored(self, voxels: np.ndarray) -> np.ndarray:
        """Resample channels, z, y, x from `stored_grid` to `grid`, padding with 0."""
        return voxels

    def read_segments(self, target: "Scan", *, trust_headers: bool = True) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each of `segment_names` with its boolean z, y, x mask on the grid of `target`. Masks may overlap."""
        raise UserError(f"{self.name} does not name its segments.")

    @abstractmethod
    def _read(self) -> np.ndarray: ...

    @abstractmethod
    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        """Write z, y, x labels with this scan's geometry, and none of its free text."""
