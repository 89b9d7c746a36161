"""Files in a format that only a custom nnU-Net reader defines."""

from pathlib import Path

import numpy as np
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter

from nnunetv2_msr.images.formats.signatures import read_prefix
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.scans import Scan


class ReaderScan(Scan):
    """A file that is read by a custom nnU-Net reader. That cannot read only the header, so the file is read twice."""

    def __init__(self, file: Path, name: str, extension: str, reader: BaseReaderWriter) -> None:
        self.file, self.mask_extension, self.reader = file, extension, reader
        read_prefix(file, name)
        voxels, self.properties = reader.read_images([str(file)])
        super().__init__(name, Grid(voxels.shape[1:], tuple(self.properties["spacing"])), len(voxels))

    def _read(self) -> np.ndarray:
        return self.reader.read_images([str(self.file)])[0]

    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        self.reader.write_seg(mask, str(file), self.properties)
