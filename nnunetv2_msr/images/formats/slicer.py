"""3D Slicer's segmentations: NRRD files whose header names segments, with one channel for each layer."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.nrrd import NrrdScan
from nnunetv2_msr.images.grid import Grid, check_size, describe_grid_difference
from nnunetv2_msr.images.orientation import reorder, reorient
from nnunetv2_msr.images.scans import Scan

SEGMENT_KEY = re.compile(r"Segment(\d+)_(?:Name|ID)")
REFERENCE_GEOMETRY = re.compile(r"Reference image geometry\|((?:[-+.\deE]+;){22})")  # a 4x4 matrix and an extent
PLACEHOLDER_SHAPE = (1, 1, 1)  # Slicer stores one voxel, at any position, if all segments are empty


class Segment(NamedTuple):
    name: str
    layer: int
    label_value: int | None  # None before Slicer 4.11, where each segment is the nonzero voxels of its own layer


def _parse_segments(metadata: dict[str, str]) -> list[Segment]:
    segments = []
    for index in sorted({int(match[1]) for key in metadata if (match := SEGMENT_KEY.fullmatch(key))}):
        name, identifier, layer, value = (
            metadata.get(f"Segment{index}_{field}", "").strip() for field in ("Name", "ID", "Layer", "LabelValue")
        )
        segments.append(
            Segment(name or identifier, int(layer or (0 if value else index)), int(value) if value else None)
        )
    return segments


def _crop_grid(grid: Grid, start: np.ndarray, shape: tuple[int, ...]) -> Grid:
    """Return the grid of `shape` that begins at the x, y, z index `start`, which may lie outside `grid`."""
    translation = np.eye(4)
    translation[:3, 3] = start
    return replace(grid, shape=shape, affine=np.asarray(grid.affine) @ translation)


def _find_offset(grid: Grid, target: Grid) -> np.ndarray | None:
    """Return the z, y, x index in `target` at which `grid` starts, or None if their voxels do not coincide."""
    if grid.orientation is None or target.orientation is None:
        return None
    corners = apply_affine(grid.affine_mm, [(0, 0, 0), np.subtract(grid.shape[::-1], 1)])
    start = np.rint(apply_affine(np.linalg.inv(np.asarray(target.affine_mm)), corners)).min(axis=0).astype(int)
    shape = tuple(reorder(grid.shape, grid.orientation, target.orientation))
    return None if describe_grid_difference(grid, _crop_grid(target, start, shape)) else start[::-1]


def _parse_reference_grid(metadata: dict[str, str]) -> Grid | None:
    """Return the grid of the scan that was segmented, if `metadata` states it."""
    if not (match := REFERENCE_GEOMETRY.search(metadata.get("Segmentation_ConversionParameters", ""))):
        return None
    numbers = np.array(match[1].split(";")[:-1], float)
    affine, (first, last) = numbers[:16].reshape(4, 4), numbers[16:].astype(int).reshape(3, 2).T
    if not np.linalg.det(affine) or (last < first).any():
        return None
    grid = Grid((), tuple(np.linalg.norm(affine[:3, 2::-1], axis=0).tolist()), affine)
    return _crop_grid(grid, first, tuple((last - first + 1)[::-1].tolist()))


class SlicerScan(NrrdScan):
    """An NRRD file with or without segments. If Slicer cropped it to the segments, the full grid is restored."""

    def __init__(self, file: Path, name: str, extension: str) -> None:
        super().__init__(file, name, extension)
        metadata = {key: self.reader.GetMetaData(key) for key in self.reader.GetMetaDataKeys()}
        self.segments, self.cropped_grid = _parse_segments(metadata), self.grid
        self.segment_names = tuple(dict.fromkeys(segment.name for segment in self.segments))
        self.is_placeholder = bool(self.segments) and self.grid.shape == PLACEHOLDER_SHAPE
        reference = _parse_reference_grid(metadata) if self.segments else None
        if reference and reference.shape != self.grid.shape and self._is_cropped_from(reference):
            check_size(reference.shape, self.channels, name)
            self.grid = reference

    def _is_cropped_from(self, grid: Grid) -> bool:
        """Return whether the stored voxels lie within `grid`, plus the margin of one voxel that Slicer may add."""
        if self.is_placeholder or (offset := _find_offset(self.cropped_grid, grid)) is None:
            return self.is_placeholder
        shape = reorder(self.cropped_grid.shape, self.cropped_grid.orientation, grid.orientation)
        return bool((offset >= -1).all() and (offset + shape <= np.add(grid.shape, 1)).all())

    def _read(self) -> np.ndarray:
        layers = super()._read()
        if self.grid is self.cropped_grid:
            return layers
        return self._paste(layers, self.cropped_grid, self.grid, "its reference geometry")

    def _paste(self, layers: np.ndarray, grid: Grid, target: Grid, target_name: str) -> np.ndarray:
        pasted = np.zeros((len(layers), *target.shape), layers.dtype)
        if self.is_placeholder or (offset := _find_offset(grid, target)) is None:
            return pasted
        layers = reorient(layers, grid.orientation, target.orientation)
        start, stop = (np.clip(index, 0, target.shape) for index in (offset, offset + layers.shape[1:]))
        inside = layers[:, *map(slice, start - offset, stop - offset)]
        if outside_count := np.count_nonzero(layers) - np.count_nonzero(inside):
            raise UserError(f"{self.name} has {outside_count} labeled voxels outside {target_name}.")
        pasted[:, *map(slice, start, stop)] = inside
        return pasted

    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        if self.grid is not self.cropped_grid:
            raise UserError(f"{self.name} is a cropped segmentation, not a scan.")
        super().write_mask(mask, file)

    def read_on(self, target: Scan, *, trust_headers: bool = True) -> np.ndarray:
        is_aligned = bool(self.segments) and trust_headers and _find_offset(self.grid, target.grid) is not None
        if self.is_placeholder or (is_aligned and describe_grid_difference(self.grid, target.grid)):
            return self._paste(self.read(), self.grid, target.grid, target.name)
        return super().read_on(target, trust_headers=trust_headers)

    def read_segments(self, target: Scan, *, trust_headers: bool = True) -> Iterator[tuple[str, np.ndarray]]:
        if not self.segments:
            yield from super().read_segments(target)
        layers = self.read_on(target, trust_headers=trust_headers)
        unnamed_count = np.count_nonzero(layers)
        for name in self.segment_names:  # segments of one name form one mask
            mask = np.zeros(layers.shape[1:], bool)
            for _, layer, value in (segment for segment in self.segments if segment.name == name):
                if self.is_placeholder:
                    continue
                if not 0 <= layer < len(layers):
                    raise UserError(f"{self.name} puts the segment {name} in layer {layer}, but has {len(layers)}.")
                selected = layers[layer] != 0 if value is None else layers[layer] == value
                unnamed_count -= np.count_nonzero(selected)
                mask |= selected
            yield name, mask
        if unnamed_count > 0:
            raise UserError(f"{self.name} has {unnamed_count} labeled voxels whose value belongs to no segment.")
