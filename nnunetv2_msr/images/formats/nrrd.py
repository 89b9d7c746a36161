"""NRRD files."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunetv2_msr.images.formats.itk import (
    ItkScan,
    expand_file_pattern,
    read_header_lines,
    replace_header_fields,
)
from nnunetv2_msr.images.formats.signatures import check_data_files
from nnunetv2_msr.images.formats.units import parse_length_unit
from nnunetv2_msr.images.grid import Grid

BLANK_LINE = re.compile(rb"\r?\n")
FIELD = re.compile(r"([A-Za-z ]+): (.*)")  # a custom key is followed by ":=" instead
ITEM = re.compile(r'"[^"]*"|\([^)]*\)|\S+')
PATIENT_SPACE = re.compile(r"(r|l)(?:ight|eft)?[- ]?(a|p)(?:nterior|osterior)?[- ]?s(?:uperior)?([- ]?t(?:ime)?)?")
DOMAIN_KINDS = ("domain", "space", "time", "none", "???")
AXIS_FIELDS = ("spacings", "axis mins", "axis maxs", "centers", "centerings", "units")


class NrrdScan(ItkScan):
    image_io = "NrrdImageIO"

    def __init__(self, file: Path, name: str, extension: str) -> None:
        lines = read_header_lines(file, BLANK_LINE)
        matches = filter(None, map(FIELD.fullmatch, lines))
        self.fields = {match[1].lower().replace(" ", ""): match[2].strip() for match in matches}
        self.data_files = check_data_files((file.parent / entry for entry in self._list_data_files(lines)), name)
        super().__init__(file, name, extension)

    def _list_data_files(self, lines: list[str]) -> Iterable[str]:
        if (value := self.fields.get("datafile")) is None:
            return []
        if re.fullmatch(r"LIST(\s+\d+)?", value):
            start = next(index for index, line in enumerate(lines) if re.match("(?i)data ?file: ", line))
            return filter(None, lines[start + 1 :])
        return expand_file_pattern(value, 1)

    def _get_items(self, field: str) -> list[str]:
        return ITEM.findall(self.fields.get(field.replace(" ", ""), ""))

    def _get_axis_items(self, field: str) -> list[str]:
        """Return the items of a per-axis field for x, y and z, without those of channels."""
        items, kinds = self._get_items(field), self._get_items("kinds")
        if kinds:
            items = [item for item, kind in zip(items, kinds, strict=False) if kind.lower() in DOMAIN_KINDS]
        return items[: self.axis_count]

    def _get_axis_numbers(self, field: str) -> np.ndarray:
        return np.array(self._get_axis_items(field) or ["nan"] * self.axis_count, float)

    def _get_unit_factors(self, units: list[str]) -> np.ndarray:
        """Return the millimeters per unit for x, y and z, or NaN where the unit counts voxels."""
        factors = [parse_length_unit(unit.strip('"'), self.name) for unit in units] or [1.0]
        return np.array([*factors, *factors[-1:] * 2][:3], float)

    def _apply_header(self, grid: Grid) -> Grid:
        if self._get_items("space directions"):
            factors = self._get_unit_factors(self._get_items("space units")[: self.axis_count])
            affine = np.diag([*factors / factors[0], 1]) @ self.itk_affine
            spacing = np.linalg.norm(affine[:3, :3], axis=0)
        else:
            factors = self._get_unit_factors(self._get_axis_items("units"))
            affine, spacing = None, np.append(self._get_axis_spacing(grid), 1)[:3] * factors / factors[0]
        if np.isnan(spacing).any():
            return replace(grid, spacing=None)
        grid = replace(grid, spacing=tuple(spacing[::-1].tolist()), mm_per_unit=float(factors[0]))
        space = PATIENT_SPACE.fullmatch(self.fields.get("space", "").lower())
        if affine is None or space is None or grid.is_2d:
            return grid
        if space[3] and self.reader.GetMetaData("NRRD_space").endswith("-time"):  # ITK converts only 3D spaces to LPS
            affine = np.diag([-1 if space[1] == "r" else 1, -1 if space[2] == "a" else 1, 1, 1]) @ affine
        return replace(grid, affine=affine)

    def _get_axis_spacing(self, grid: Grid) -> np.ndarray:
        """Return "spacings", or else derive them from the axis bounds, which ITK ignores. NaN means not stated."""
        centers = self._get_axis_items("centers") or self._get_axis_items("centerings") or [""]
        interval_counts = np.array(grid.shape[::-1][: self.axis_count]) - (np.array(centers) == "node")
        extents = self._get_axis_numbers("axis maxs") - self._get_axis_numbers("axis mins")
        spacing = self._get_axis_numbers("spacings")
        return np.abs(np.where(np.isnan(spacing), extents / np.maximum(interval_counts, 1), spacing))

    def _edit_mask_header(self, file: Path) -> None:
        def truncate_vectors(items: list[str]) -> list[str]:
            return [f"({','.join(item.strip('()').split(',')[: self.axis_count])})" for item in items]

        fields = {field: self._get_axis_items(field) for field in AXIS_FIELDS}
        if directions := self._get_axis_items("space directions"):
            space = re.sub("(?i)[- ]?t(ime)?$", "", self.fields.get("space", ""))
            fields = {
                **({"space": [space]} if space else {"space dimension": [str(self.axis_count)]}),
                "space directions": truncate_vectors(directions),
                "space origin": truncate_vectors(self._get_items("space origin")),
                "space units": self._get_items("space units")[: self.axis_count],
            }
        lines = [f"{field}: {' '.join(items)}" for field, items in fields.items() if items]
        replace_header_fields(file, BLANK_LINE, "space", lines)
