"""Wraps nnU-Net's readers to reorient each scan for a model, and its mask back.

Plans can name a reader but give it no arguments, so the orientations are part of the name: `SimpleITKIO_RAS`, or
`SimpleITKIO_RAS_RSP_SAL` with one for each slice plane. Like `source_values`, they convert a mask's source values.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.orientation import get_reader_geometry, reorder, reorient
from nnunetv2_msr.images.readers.source_values import renumber_read_mask, restore_stored_values
from nnunetv2_msr.images.target_orientations import select_orientation

ORIENTABLE_READERS = {"SimpleITKIO": SimpleITKIO, "NibabelIO": NibabelIO}
STOCK_RAS_READERS = ("SimpleITKIOWithReorient", "NibabelIOWithReorient")
TARGET_KEY = "target_orientation"  # in the properties of a scan that an OrientingReader has read


class OrientingReader(BaseReaderWriter):
    stock: BaseReaderWriter
    orientations: tuple[str, ...]

    def read_images(self, image_fnames: Sequence[str]) -> tuple[np.ndarray, dict[str, Any]]:
        image, properties = self.stock.read_images(image_fnames)
        stored = self._get_stored_orientation(properties, image_fnames[0])
        target = properties[TARGET_KEY] = select_orientation(self.orientations, stored, properties["spacing"])
        properties["spacing"] = reorder(properties["spacing"], stored, target)
        return np.ascontiguousarray(reorient(image, stored, target)), properties

    def read_seg(self, seg_fname: str) -> tuple[np.ndarray, dict[str, Any]]:
        return renumber_read_mask(*self.read_images([seg_fname]), seg_fname)

    def write_seg(self, seg: np.ndarray, output_fname: str, properties: dict[str, Any]) -> None:
        seg, properties = restore_stored_values(seg, properties)
        stored = self._get_stored_orientation(properties, output_fname)
        # Without the key, the stock reader has read the scan, and the spacing is as stored.
        target = properties.get(TARGET_KEY) or select_orientation(self.orientations, stored, properties["spacing"])
        self.stock.write_seg(reorient(seg, target, stored), output_fname, properties)

    @staticmethod
    def _get_stored_orientation(properties: dict[str, Any], file: str) -> str:
        geometry = get_reader_geometry(properties)
        if geometry is None:
            raise UserError(f"{file} is not a 3D scan, and this model was trained on 3D scans.")
        return geometry.orientation


def format_reader_name(reader: str, *orientations: str) -> str:
    return "_".join((reader, *orientations))


def converts_source_values(reader: str) -> bool:
    return reader not in STOCK_RAS_READERS and bool(get_reader_orientations(reader))


def get_reader_orientations(reader: str) -> tuple[str, ...]:
    """Return the orientations in which `reader` returns scans, or none if it returns them as stored."""
    if reader in STOCK_RAS_READERS:
        return ("RAS",)
    stock, *orientations = reader.split("_")
    is_ours = stock in ORIENTABLE_READERS and all(re.fullmatch("[RLAPSI]{3}", code) for code in orientations)
    return tuple(orientations) if is_ours else ()


def get_main_orientation(reader: str) -> str | None:
    """Return the orientation of the main slice plane of `reader`, or None if it does not reorient scans."""
    return next(iter(get_reader_orientations(reader)), None)
