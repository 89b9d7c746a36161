"""MetaImage files."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.itk import (
    ItkScan,
    expand_file_pattern,
    read_header_lines,
    replace_header_fields,
)
from nnunetv2_msr.images.formats.signatures import check_data_files
from nnunetv2_msr.images.formats.units import parse_length_unit
from nnunetv2_msr.images.grid import Grid

LAST_FIELD = re.compile(rb"\s*ElementDataFile\s*[=:]")
MATRIX_FIELDS = ("TransformMatrix", "Orientation", "Rotation")  # synonyms
SPACING_FIELDS = ("ElementSpacing", "ElementSize")
LPS_CODE = "RAI"  # MetaImage names the side on which each axis starts
ITK_GEOMETRY_FIELDS = "TransformMatrix|Offset|AnatomicalOrientation|ElementSpacing"


class MetaImageScan(ItkScan):
    image_io = "MetaImageIO"

    def __init__(self, file: Path, name: str, extension: str) -> None:
        lines = read_header_lines(file, LAST_FIELD)
        self.fields = {match[1]: match[2] for line in lines if (match := re.match(r"(\w+)\s*[=:]\s*(.*)", line))}
        super().__init__(file, name, extension)
        self.data_files = check_data_files(map(self._locate_data_file, self._list_data_files(len(lines))), name)

    def _list_data_files(self, header_line_count: int) -> list[str]:
        value, size = self.fields["ElementDataFile"], self.reader.GetSize()
        if value.upper() == "LOCAL":
            return []
        if re.fullmatch(r"LIST(\s+\dD?)?", value):
            return [line for line in read_header_lines(self.file, re.compile(b"(?!)"))[header_line_count:] if line]
        return list(islice(expand_file_pattern(value, size[-1]), size[-1]))

    def _locate_data_file(self, name: str) -> Path:
        """Return the path of the data file `name`. Like ITK, also try the extensions of compressed files."""
        candidates = [self.file.parent / (name + extension) for extension in ("", ".gz", ".Z")]
        return next(filter(Path.exists, candidates), candidates[0])

    def _has_orientation(self) -> bool:
        """Return whether the header states an orientation.

        VTK writes an identity matrix and the code "???" for an unknown one, and ITK ignores a code without a matrix.
        """
        code = self.fields.get("AnatomicalOrientation", "")
        if not self.fields.keys() & MATRIX_FIELDS:
            return code == LPS_CODE
        return "?" not in code or not np.array_equal(self.direction, np.eye(3))

    def _apply_header(self, grid: Grid) -> Grid:
        lengths = np.linalg.norm(self.direction, axis=0)
        if not np.allclose(lengths, 1, rtol=0.01):
            raise UserError(
                f"{self.name} states two voxel sizes: the axes of its TransformMatrix have the lengths "
                f"{lengths.round(4).tolist()}, not 1. Normalize them, and state the size in ElementSpacing."
            )
        mm_per_unit = parse_length_unit(self.fields.get("DistanceUnits", ""), self.name)
        if mm_per_unit is None or not self.fields.keys() & {*SPACING_FIELDS, *MATRIX_FIELDS}:
            return replace(grid, spacing=None)
        affine = self.itk_affine if self._has_orientation() and not grid.is_2d else None
        return replace(grid, affine=affine, mm_per_unit=mm_per_unit)

    def _edit_mask_header(self, file: Path) -> None:
        axes = slice(self.axis_count)
        vectors = {"Offset": self.reader.GetOrigin()[axes]}
        if self.fields.keys() & MATRIX_FIELDS:
            vectors["TransformMatrix"] = self.direction[axes, axes].T.ravel().tolist()
        if self.fields.keys() & SPACING_FIELDS:
            vectors["ElementSpacing"] = self.reader.GetSpacing()[axes]
        lines = [f"{key} = {' '.join(map(repr, values))}" for key, values in vectors.items()]
        lines += [
            f"{key} = {self.fields[key]}" for key in ("AnatomicalOrientation", "DistanceUnits") if key in self.fields
        ]
        replace_header_fields(file, LAST_FIELD, ITK_GEOMETRY_FIELDS, lines)
