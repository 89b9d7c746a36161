"""Readers that show nnU-Net's post-processing consecutive values in masks that are stored with source values.

Plans can give a reader no arguments, so the wrapped reader is part of the name: `SourceValues_SimpleITKIO`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter

from nnunetv2_msr.images.masks.numbering import (
    read_recorded_values,
    to_consecutive_values,
    to_stored_values,
)

NUMBERING_KEY = "source_values"  # in the properties of a mask whose values are consecutive


def renumber_read_mask(mask: np.ndarray, properties: dict[str, Any], file: str) -> tuple[np.ndarray, dict[str, Any]]:
    """Convert source values to consecutive values, unless a wrapped reader has done so."""
    if NUMBERING_KEY in properties or (numbering := read_recorded_values(Path(file).parent)) is None:
        return mask, properties
    return to_consecutive_values(mask, numbering), properties | {NUMBERING_KEY: numbering}


def restore_stored_values(mask: np.ndarray, properties: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    """Invert `renumber_read_mask`."""
    remaining = {key: value for key, value in properties.items() if key != NUMBERING_KEY}
    return to_stored_values(mask, properties.get(NUMBERING_KEY)), remaining


class SourceValueReader(BaseReaderWriter):
    """Writes a mask in the numbering in which it was read. An ensemble's mask was never read, and stays consecutive."""

    wrapped: BaseReaderWriter

    def read_images(self, image_fnames: Sequence[str]) -> tuple[np.ndarray, dict[str, Any]]:
        return self.wrapped.read_images(image_fnames)

    def read_seg(self, seg_fname: str) -> tuple[np.ndarray, dict[str, Any]]:
        mask, properties = self.wrapped.read_seg(seg_fname)
        return renumber_read_mask(mask, properties, seg_fname)

    def write_seg(self, seg: np.ndarray, output_fname: str, properties: dict[str, Any]) -> None:
        seg, properties = restore_stored_values(seg, properties)
        self.wrapped.write_seg(seg, output_fname, properties)
