"""The orientations in which a model sees its scans, whatever their storage order.

Most models have one. A model of thick slices in several or oblique planes has three, one for each slice plane, with the
slice axis as z: a single one would resample many scans across their slices.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from nnunetv2.configuration import ANISO_THRESHOLD

from nnunetv2_msr.images.orientation import Geometry

OPPOSITE = dict(zip("RLAPSI", "LRPAIS", strict=True))
MAX_TILT_DEGREES = 30
MIN_MAIN_PLANE_FRACTION = 0.8
# Between the largest and the second largest spacing. No usual voxel size has this ratio, so rounding cannot decide.
MIN_SLICE_RATIO = 2**0.25


def _get_slice_direction(orientation: str, spacing: Sequence[float]) -> str | None:
    """Return the letter of `orientation` for the axis that is clearly the coarsest. `spacing` is z, y, x."""
    _, second, largest = sorted(spacing)
    return orientation[2 - int(np.argmax(spacing))] if largest > MIN_SLICE_RATIO * second else None


def select_orientation(targets: Sequence[str], stored: str | None, spacing: Sequence[float] | None) -> str | None:
    """Return the one of `targets` for the scan's slice plane, or else the first. `spacing` is z, y, x, as stored."""
    if not (stored and targets):
        return stored
    direction = None if spacing is None else _get_slice_direction(stored, spacing)
    return next((target for target in targets if direction in (target[2], OPPOSITE[target[2]])), targets[0])


def select_case_orientation(targets: Sequence[str], geometry: Geometry) -> str | None:
    return select_orientation(targets, geometry.orientation, geometry.spacing[::-1].tolist())


def _has_several_planes(geometries: Sequence[Geometry]) -> bool:
    """Return whether the slices are thick, and not mostly close to one anatomical plane."""
    spacings = np.array([geometry.spacing for geometry in geometries])
    if np.median(spacings.max(axis=1) / spacings.min(axis=1)) <= ANISO_THRESHOLD:
        return False
    normals = [geometry.steps[:, geometry.spacing.argmax()] / geometry.spacing.max() for geometry in geometries]
    return (np.abs(normals) > np.cos(np.radians(MAX_TILT_DEGREES))).mean(axis=0).max() < MIN_MAIN_PLANE_FRACTION


def _choose_targets(geometries: Mapping[str, Geometry]) -> tuple[str, ...]:
    """Return the targets for a training set, chosen so that few of its cases need reorienting."""
    counts = Counter(geometry.orientation for geometry in geometries.values())
    stacked = Counter(geometry.orientation for geometry in geometries.values() if geometry.spacing.argmax() == 2)
    is_standardized = len(counts) == 1 and stacked != counts  # another program has reoriented all planes
    if not counts or is_standardized or not _has_several_planes(list(geometries.values())):
        return tuple(code for code, _ in counts.most_common(1))
    candidates = [code for code, _ in stacked.most_common()] or ["RAS"]
    x, y, z = tuple(candidates[0])
    candidates += [x + z + OPPOSITE[y], z + y + OPPOSITE[x]]  # rotations by 90 degrees, for planes without a case
    by_plane: dict[str, str] = {}
    for code in candidates:
        by_plane.setdefault(min(code[2], OPPOSITE[code[2]]), code)
    return tuple(by_plane.values())


@dataclass(frozen=True)
class DatasetOrientation:
    """The orientation of a training set. All fields are empty for a set that is read as stored.

    Args:
        geometries: The stored geometry of each case.
        targets: The orientation that the model sees, or one for each slice plane.
        reoriented_cases: The cases that are not stored in their target orientation.
    """

    geometries: dict[str, Geometry]
    targets: tuple[str, ...]
    reoriented_cases: list[str]


def analyze_orientations(geometries: Mapping[str, Geometry | None]) -> DatasetOrientation:
    """Choose the orientation of a training set from each case's geometry. If any is None, the set is read as stored."""
    known = {case: geometry for case, geometry in geometries.items() if geometry is not None}
    if len(known) < len(geometries):
        return DatasetOrientation({}, (), [])
    targets = _choose_targets(known)
    cases = [case for case, stored in known.items() if select_case_orientation(targets, stored) != stored.orientation]
    return DatasetOrientation(known, targets, cases)
