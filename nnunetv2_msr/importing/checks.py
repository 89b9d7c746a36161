"""Reads every file of one case, and records what the data set's checks need."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case, open_case, read_case
from nnunetv2_msr.images.copies import hash_voxels
from nnunetv2_msr.images.formats.raster import PILLOW_PIXEL_LIMIT
from nnunetv2_msr.images.grid import Grid, describe_grid_difference
from nnunetv2_msr.images.masks.decoding import StoredValues, read_stored_values
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind
from nnunetv2_msr.images.masks.segments import PairCounts, list_parts, read_segment_map
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.importing.layouts import Layout
from nnunetv2_msr.importing.writing import narrow_dtype

TRUST_ARRAYS = "If the arrays match and only a header is wrong, add --trust_arrays."


@dataclass
class CaseCheck:
    grid: Grid | None = None
    fits_png: bool = True
    voxel_hash: str | None = None
    stored_values: StoredValues | None = None  # of a mask without names
    pair_counts: PairCounts = field(default_factory=PairCounts)  # of a mask with names
    problems: list[Problem] = field(default_factory=list)

    def add_error(self, error: UserError, kind: ProblemKind, scans: list[Scan]) -> None:
        """Record `error` as a grid mismatch if `scans` have one, and otherwise as a problem of `kind`."""
        if any(describe_grid_difference(scan.grid, scans[0].grid) for scan in scans[1:]):
            self.problems.append(Problem(ProblemKind.GRID_MISMATCH, str(error), TRUST_ARRAYS))
        else:
            self.problems.append(Problem(kind, str(error)))


def _check_image(check: CaseCheck, layout: Layout, case: Case) -> list[Scan]:
    scans = []
    try:
        scans = open_case(case, layout.channel_names)
        check.grid = grid = scans[0].grid
        voxels = read_case(scans, layout.channel_names, trust_headers=not layout.trust_arrays)
        if count := voxels.size - np.count_nonzero(np.isfinite(voxels)):
            raise UserError(f"{case.label} has {count} NaN or infinite voxels.")
        check.voxel_hash = hash_voxels(voxels)
        is_small = voxels[0].size <= (PILLOW_PIXEL_LIMIT or voxels.size)  # nnU-Net reads PNG with Pillow
        check.fits_png = grid.is_2d and grid.spacing is None and is_small and narrow_dtype(voxels).dtype.kind == "u"
    except UserError as error:
        check.add_error(error, ProblemKind.INVALID_IMAGE, [] if layout.trust_arrays else scans)
    return scans


def check_case(layout: Layout, segment_values: Mapping[str, int], case: Case) -> CaseCheck:
    check, trust_headers = CaseCheck(), not layout.trust_arrays
    scans = _check_image(check, layout, case)
    if case.name not in layout.labels:
        if case.name not in layout.test:
            text = f"{case.label} has no labels."
            check.problems.append(Problem(ProblemKind.MISSING_MASK, text, layout.pairing_advice))
        return check
    compared: list[Scan] = []
    try:
        mask, target = layout.labels[case.name].open(), next(iter(scans), None)
        parts = list_parts(mask)
        compared = [target, *(part for part in parts if not part.segment_names)] if target and trust_headers else []
        if not mask.segment_names:
            check.stored_values = read_stored_values(mask, target, trust_headers=trust_headers)
        elif target:
            segments = read_segment_map(mask, target, segment_values, trust_headers=trust_headers)
            check.pair_counts = segments.count_pairs()
        for scan in (*scans, *parts) if trust_headers else ():
            if scan.orientation_conflict:
                text = f"The orientation of {scan.name} is unclear: {scan.orientation_conflict}."
                check.problems.append(Problem(ProblemKind.UNCLEAR_ORIENTATION, text, TRUST_ARRAYS))
    except UserError as error:
        check.add_error(error, ProblemKind.INVALID_MASK, compared)
    return check
