"""Writes cases in the formats that nnU-Net reads, and chooses its reader."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunetv2_msr.images.cases import Case, open_case, read_case
from nnunetv2_msr.images.formats.nifti import write_nifti
from nnunetv2_msr.images.formats.raster import write_raster
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.masks.decoding import MaskDecoder
from nnunetv2_msr.images.readers.orienting import format_reader_name
from nnunetv2_msr.images.target_orientations import analyze_orientations
from nnunetv2_msr.importing.layouts import Layout

log = logging.getLogger(__name__)
ITK_SHEAR_LIMIT = 1e-5


def narrow_dtype(voxels: np.ndarray) -> np.ndarray:
    """Return `voxels` in the smallest integer type that holds them exactly, if there is one."""
    low, high = voxels.min(), voxels.max()
    for dtype in (np.uint8, np.uint16, np.int16):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return narrow if np.array_equal(narrow := voxels.astype(dtype), voxels) else voxels
    return voxels


def _write_array(voxels: np.ndarray, grid: Grid, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    if grid.spacing is None:
        write_raster(voxels, file)
    else:
        write_nifti(voxels, grid, file)


@dataclass(frozen=True)
class CaseWriter:
    layout: Layout
    directory: Path
    extension: str
    decoder: MaskDecoder
    new_values: np.ndarray  # by stored value

    def write_case(self, case: Case) -> None:
        layout, trust_headers = self.layout, not self.layout.trust_arrays
        scans, part = open_case(case, layout.channel_names), "Ts" if case.name in layout.test else "Tr"
        for index, channel in enumerate(read_case(scans, layout.channel_names, trust_headers=trust_headers)):
            file = self.directory / f"images{part}" / f"{case.name}_{index:04}{self.extension}"
            _write_array(narrow_dtype(channel), scans[0].grid, file)
        if case.name in layout.labels:
            mask = self.decoder.read_label_map(layout.labels[case.name].open(), scans[0], trust_headers=trust_headers)
            file = self.directory / f"labels{part}" / (case.name + self.extension)
            _write_array(self.new_values[mask], scans[0].grid, file)


def choose_reader(grids: Mapping[str, Grid], test_cases: Collection[str]) -> str | None:
    """Return None for nnU-Net's default, which refuses a sheared grid and would train on mixed orientations."""
    if any(grid.spacing is None and not grid.is_2d for grid in grids.values()):
        return "Tiff3DIO"
    geometries = {case: grid.geometry for case, grid in grids.items()}
    axes = [geometry.steps / geometry.spacing for geometry in geometries.values() if geometry]
    is_sheared = any(np.abs(columns.T @ columns - np.eye(3)).max() > ITK_SHEAR_LIMIT for columns in axes)
    reader = "NibabelIO" if is_sheared else "SimpleITKIO"
    training = analyze_orientations({case: value for case, value in geometries.items() if case not in test_cases})
    if training.reoriented_cases:
        log.info(
            "The cases are stored in several orientations. They will be read as %s.", " or ".join(training.targets)
        )
        reader = format_reader_name(reader, *training.targets)
    return None if reader == "SimpleITKIO" else reader
