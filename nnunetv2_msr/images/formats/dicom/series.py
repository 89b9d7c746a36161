"""A DICOM series as a scan."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pydicom

from nnunetv2_msr.images.formats.dicom.datasets import parse_dicom
from nnunetv2_msr.images.formats.dicom.geometry import compute_geometry
from nnunetv2_msr.images.formats.dicom.grouping import group_by
from nnunetv2_msr.images.formats.dicom.headers import Slice
from nnunetv2_msr.images.formats.dicom.pixels import iterate_frames
from nnunetv2_msr.images.formats.nifti import write_nifti
from nnunetv2_msr.images.scans import Scan

PADDING_QUANTILE = 0.005  # the scanner's own padding or else air, and never an outlier
PADDING_SAMPLE_SIZE = 2**18


def _compute_padding_value(voxels: np.ndarray) -> float:
    sample = voxels.flat[np.random.default_rng(0).integers(voxels.size, size=PADDING_SAMPLE_SIZE)]
    return float(np.nanquantile(sample, PADDING_QUANTILE, method="lower"))


class DicomScan(Scan):
    mask_extension = ".nii.gz"

    def __init__(self, slices: Sequence[Slice], name: str) -> None:
        self.slices, self.series_uid = slices, slices[0].header.series_uid
        self._geometry = compute_geometry(slices, f"The DICOM series in {name}")
        self.stored_grid = self._geometry.stored_grid
        super().__init__(name, self._geometry.grid, channels=1)

    @cached_property
    def slice_centers(self) -> np.ndarray:
        """Of the stored slices, in LPS mm."""
        return np.array([image.position + np.array(image.shape[::-1]) / 2 @ image.plane for image in self.slices])

    def _read(self) -> np.ndarray:
        row_count, column_count = self.slices[0].shape
        voxels = np.empty((1, len(self.slices), row_count, column_count), np.float32)
        for indices in group_by(range(len(self.slices)), lambda z: self.slices[z].header):
            file = self.slices[indices[0]].header.file
            frames = defaultdict(list)
            for z in indices:
                frames[self.slices[z].frame_index].append(z)
            with parse_dicom(name := f"The DICOM file {file.name} in {self.name}"):
                for frame_index, pixels in enumerate(iterate_frames(pydicom.dcmread(file, force=True), name)):
                    for z in frames.get(frame_index, ()):
                        image = self.slices[z]
                        row, column = image.tile_origin
                        tile = pixels[row : row + row_count, column : column + column_count]
                        voxels[0, z] = tile * image.slope + image.intercept
        return self._geometry.resample(voxels, _compute_padding_value(voxels)) if self.stored_grid else voxels

    def resample_stored(self, voxels: np.ndarray) -> np.ndarray:
        return self._geometry.resample(voxels, 0)

    def extract_stored_slices(self, mask: np.ndarray) -> list[np.ndarray]:
        return self._geometry.extract_slices(mask, self.slices)

    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        write_nifti(mask, self.grid, file)
