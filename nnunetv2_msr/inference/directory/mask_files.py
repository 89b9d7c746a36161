"""Determines the state and the current volumes of the masks in an output directory."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.grid import Grid, describe_grid_difference
from nnunetv2_msr.images.masks.labels import count_labels, find_present_labels, read_mask
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.images.sources import Formats, create_file_source
from nnunetv2_msr.inference.directory.ownership import FileGuard, get_stat_key
from nnunetv2_msr.inference.directory.records import NO_MASK_FIELDS, CaseResult, Record


class MaskState(Enum):
    ABSENT = auto()
    UNCHANGED = auto()  # its content is what predict wrote
    EDITED = auto()  # it is this case's mask, with other content
    UNVERIFIED = auto()  # it is this case's mask, and was written without a checksum
    UNRECORDED = auto()  # no record mentions it


def get_mask_state(record: Record, mask_name: str, guard: FileGuard) -> MaskState:
    if not guard.is_present(mask_name):
        return MaskState.ABSENT
    if mask_name not in record.mask_files:
        return MaskState.UNRECORDED
    if mask_name not in record.checksums:
        return MaskState.UNVERIFIED
    return MaskState.UNCHANGED if all(map(guard.is_replaceable, record.mask_files)) else MaskState.EDITED


def measure_sizes(
    mask: np.ndarray, grid: Grid, structures: Mapping[str, Sequence[int]], counts: np.ndarray | None = None
) -> dict[str, Any]:
    """Return the fields of a `CaseResult` that hold the structures' sizes. `counts` has each value's voxels."""
    if not structures:
        return {}
    if counts is None:
        counts = count_labels(mask, max(map(max, structures.values())) + 1)
    totals = {name: int(counts[list(values)].sum()) for name, values in structures.items()}

    def scale_totals(voxel_size: float) -> dict[str, float]:
        return {name: round(total * voxel_size, 6) for name, total in totals.items()}

    if (voxel_ml := grid.voxel_ml) is not None:
        return {"volumes_ml": scale_totals(voxel_ml)}
    areas = scale_totals(math.prod(map(float, grid.spacing_mm[1:]))) if grid.spacing_mm else {}
    return {"pixel_counts": totals, "areas_mm2": areas}


def find_label_conflict(scan: Scan, mask: np.ndarray, structures: Mapping[str, Sequence[int]]) -> str | None:
    """Describe why the values in a user's mask may not be those of `structures`, or return None."""
    if scan.segment_names:
        return "it has its own named segments"
    unknown_values = sorted(set(find_present_labels(mask)).difference({0}, *structures.values()))
    return f"{unknown_values[0]} is not a label value of the model" if unknown_values else None


def has_predicted_volumes(record: Record, volumes: Mapping[str, float]) -> bool:
    """The tolerance covers a voxel size that was rounded to float32 in the mask's header."""
    expected = record.prediction.volumes_ml if record.prediction else None
    if expected is None or expected.keys() != volumes.keys():
        return False
    return np.allclose([volumes[name] for name in expected], list(expected.values()), rtol=1e-6, atol=1e-6)


@dataclass(frozen=True)
class MaskFiles:
    directory: Path
    formats: Formats
    structures: dict[str, list[int]]  # of this run's model, with the values that it writes

    def open_mask(self, mask_name: str) -> Scan:
        if (source := create_file_source(self.directory / mask_name, self.directory, self.formats)) is None:
            raise UserError(f"This model cannot read the format of {mask_name}.")
        return source.open()

    def find_grid_difference(self, mask_name: str, grid: Grid) -> str | None:
        try:
            return describe_grid_difference(self.open_mask(mask_name).grid, grid)
        except UserError:
            return "it is unreadable"

    def get_stat_keys(self, names: Sequence[str]) -> list[list[int]]:
        return [get_stat_key(self.directory / name) for name in names]

    def has_mask(self, record: Record) -> bool:
        return any(os.path.lexists(self.directory / name) for name in record.mask_files[:1])

    def get_state(self, record: Record, mask_name: str) -> MaskState:
        return get_mask_state(record, mask_name, FileGuard(self.directory, record.checksums))

    def describe_mask(self, record: Record, mask_name: str, state: MaskState) -> CaseResult:
        """Return the row of a mask that stays, with its present volumes. It is `record.prediction` if unchanged."""
        if state is MaskState.UNCHANGED:
            return record.prediction or record.result
        if state is MaskState.ABSENT:
            return replace(record.result, **NO_MASK_FIELDS, message=f"{mask_name} has been deleted or moved.")
        row = replace(record.prediction or record.result, status="kept", seconds=None, **NO_MASK_FIELDS)
        cause = "was edited after the prediction" if record.prediction else "was not written by this command"
        try:
            scan = self.open_mask(mask_name)
            mask = read_mask(scan)
        except UserError as error:
            message = f"{error} It {cause}, and is kept. Remove it to predict this case again."
            return replace(row, status="failed", message=message)
        structures = record.structures or self.structures
        sizes = measure_sizes(mask, scan.grid, structures)
        volumes = sizes.get("volumes_ml", {})
        if state is MaskState.UNVERIFIED and record.prediction and has_predicted_volumes(record, volumes):
            return record.prediction
        message = f"{mask_name} {cause}, and is kept. Remove it to predict this case again."
        if sizes and (conflict := find_label_conflict(scan, mask, structures)):
            sizes, message = {}, f"{message} Its volumes are omitted, because {conflict}."
        return replace(row, mask=mask_name, message=message, **sizes)
