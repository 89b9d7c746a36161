"""Limits mirroring and rotation so that they do not swap left and right labels.

Lateralized labels are detected from their positions and from their names. Only the label voxels that nnU-Net's
preprocessing has sampled are read, never a mask. Axes are those of the preprocessed arrays.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from batchgenerators.utilities.file_and_folder_operations import load_pickle

from nnunetv2_msr.images.orientation import get_left_right_axis, get_reader_geometry
from nnunetv2_msr.images.readers.orienting import TARGET_KEY, get_reader_orientations
from nnunetv2_msr.model.plans import Plans

# A case's file holds 320 kB for each label, so sets with many labels get a smaller sample of cases.
MAX_LABEL_SAMPLES, MIN_SAMPLED_CASES, MAX_SAMPLED_CASES = 2000, 32, 200
MAX_POINTS = 2000  # of a label in a case. nnU-Net stores them in random order
MIN_CASE_COUNT = 4  # with fewer, a label's position is chance
# A unilateral label has all but a fraction of its voxels on one side of the center, in a fraction of its cases.
OUTLIER_FRACTION, MIN_UNILATERAL_FRACTION = 0.02, 0.9
# A pair's centroids are apart along one axis and aligned along the others, in standard deviations of its voxels. The
# two halves of a sphere are 3.1 apart.
MIN_PAIR_DISTANCE, MAX_PAIR_OFFSET, MAX_PAIR_SIZE_RATIO = 2.5, 1.0, 1.4
MIN_PAIR_FRACTION, MIN_AXIS_FRACTION = 0.5, 0.1  # of the cases with both labels: along any axis, and along a given one

LATERALITY_WORD = re.compile(
    r"[lr][th]?|gauche|droite?|(link|recht)(s|e[nrs]?)|(izquierd|derech|sinistr|destr|esquerd|direit)[oa]|sinister|dexter"
)
# The heart's chambers are named for a side, but are not each other's mirror image. The brain's ventricles are.
HEART_PATTERN = re.compile(r"(?<!peri)ventric|atri(um|al|a\b)|myocard|auric|^[lr][va]$")
BRAIN_PATTERN = re.compile(r"lat|brain|cerebr|horn")
# A mirror along another axis plus a rotation by 180 degrees also swaps left and right, so rotations are limited.
LATERALIZED_ROTATION_DEGREES = 30
FULL_ROTATION_DEGREES = 180


@dataclass(frozen=True)
class LabelPositions:
    """A row for each label of a case, and a column for each axis. The rows of absent labels are NaN."""

    centroids: np.ndarray
    deviations: np.ndarray
    sides: np.ndarray  # -1 or 1 if the label is on that side of the image's centre, else 0


def sample_case_files(data_directory: Path, label_count: int) -> list[Path]:
    """Return .pkl files that are evenly spaced by name, so that every fold and configuration gets the same cases."""
    files = sorted(data_directory.glob("*.pkl"))
    count = min(max(MAX_LABEL_SAMPLES // label_count, MIN_SAMPLED_CASES), MAX_SAMPLED_CASES, len(files))
    return [files[index * len(files) // count] for index in range(count)]


def _measure_positions(
    properties: dict[str, Any], labels: Sequence[Any], transpose: Sequence[int], target_spacing: Sequence[float]
) -> LabelPositions:
    spacing = np.take(properties["spacing"], transpose)
    resampled = np.array([spacing[0], *target_spacing][-3:])  # a 2D configuration keeps its slices
    shape = np.round(spacing / resampled * properties["shape_after_cropping_and_before_resampling"])
    centroids, deviations, sides = np.full((3, len(labels), 3), np.nan)
    for index, label in enumerate(labels):
        if len(locations := properties["class_locations"].get(label, ())):
            points = locations[:MAX_POINTS, 1:] - (shape - 1) / 2
            low, high = np.quantile(points, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], axis=0)
            centroids[index], sides[index] = points.mean(axis=0), 1.0 * (low > 0) - (high < 0)
            deviations[index] = np.sqrt(points.var(axis=0) + 1 / 12)  # with the variance within a voxel
    return LabelPositions(centroids, deviations, sides)


def _find_pairs(case: LabelPositions) -> np.ndarray:
    """Return a (label, label, axis) mask of the labels that have similar sizes and are offset only along the axis."""
    first, second = case.deviations[:, None], case.deviations[None]
    offsets: np.ndarray = case.centroids[:, None] - case.centroids[None]
    mean_deviations: np.ndarray = (first + second) / 2
    distances = np.abs(offsets) / mean_deviations
    is_similar = (np.maximum(first / second, second / first) < MAX_PAIR_SIZE_RATIO).all(axis=-1, keepdims=True)
    is_aligned = (distances < MAX_PAIR_OFFSET).sum(axis=-1, keepdims=True) == 2
    return is_similar & is_aligned & (distances > MIN_PAIR_DISTANCE)


def _get_lateral_directions(properties: dict[str, Any], plans: Plans) -> np.ndarray:
    """Return (axis, direction) unit vectors: to the patient's right or, without an orientation, along each axis."""
    if not (targets := get_reader_orientations(plans["image_reader_writer"])):
        return np.eye(3)
    orientation = targets[0]
    if len(targets) > 1 and (geometry := get_reader_geometry(properties)):
        orientation = properties.get(TARGET_KEY, geometry.orientation)
    is_lateral = np.equal(plans["transpose_forward"], get_left_right_axis(orientation))
    return is_lateral[:, None] * (1.0 if "R" in orientation else -1.0)


def find_lateralized_axes(
    files: Sequence[Path], labels: Sequence[Any], plans: Plans, target_spacing: Sequence[float]
) -> set[int]:
    """Return the axes along which the cases in the .pkl `files` have a pair of labels or a unilateral label.

    Mirroring would swap a pair. A unilateral label may have an unlabeled contralateral structure, which masks cannot
    rule out. `labels` are the keys of `class_locations`: label values, or regions.
    """
    pair_counts, joint_counts = np.zeros((len(labels), len(labels), 3)), np.zeros((len(labels), len(labels)))
    sides, directions = [], []
    for file in files:
        properties = load_pickle(file)
        case = _measure_positions(properties, labels, plans["transpose_forward"], target_spacing)
        is_present = np.isfinite(case.centroids[:, 0])
        pair_counts += _find_pairs(case)
        joint_counts += np.outer(is_present, is_present)
        directions.append(_get_lateral_directions(properties, plans))
        sides.append(np.nan_to_num(case.sides) @ directions[-1])
    min_count = min(MIN_CASE_COUNT, len(files))

    is_pair = pair_counts.sum(axis=-1) >= np.maximum(MIN_PAIR_FRACTION * joint_counts, min_count / 2)
    has_pair = (pair_counts[is_pair] >= MIN_AXIS_FRACTION * joint_counts[is_pair, None]).any(axis=0)
    side_counts = np.maximum(*(np.equal(sides, side).sum(axis=0) for side in (-1, 1)))
    is_unilateral = side_counts >= np.maximum(MIN_UNILATERAL_FRACTION * joint_counts.diagonal(), min_count)[:, None]
    has_unilateral = np.any(directions, axis=0) @ is_unilateral.any(axis=0)
    return set(np.flatnonzero(has_pair | has_unilateral).tolist())


def is_lateralized_name(label: str, labels: Collection[str] = ()) -> bool:
    """Return whether `label` names a side, or is an abbreviation such as lkid whose counterpart is in `labels`."""
    # Words end at punctuation, digits and changes of case. L1 to L5 are vertebrae.
    words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*", label)
    text = label.lower()
    counterparts = {re.sub("^l", "r", text), re.sub("li$", "re", text)} - {text}
    is_lateralized = (
        any(LATERALITY_WORD.fullmatch(word.lower()) for word in words)
        or re.search("left|right|左|右", re.sub("bright|cleft", "", text))
        or counterparts.intersection(map(str.lower, labels))
    )
    return bool(is_lateralized) and not (HEART_PATTERN.search(text) and not BRAIN_PATTERN.search(text))


def compute_augmentation_limits(
    labels: Collection[str], plans: Plans, ndim: int, lateralized_axes: Collection[int] = ()
) -> dict[str, Any]:
    """Return the recipe's `mirror_axes` and `max_rotation_degrees`. Label names can only add to `lateralized_axes`."""
    excluded_axes, targets = set(lateralized_axes), get_reader_orientations(plans["image_reader_writer"])
    has_lateralized_name = any(is_lateralized_name(label, labels) for label in labels)
    if has_lateralized_name and len(targets) == 1:
        excluded_axes.add(plans["transpose_forward"].index(get_left_right_axis(targets[0])))
    elif has_lateralized_name or (excluded_axes and len(targets) > 1):
        excluded_axes = {0, 1, 2}  # without an orientation, or with several slice planes, any axis may be left-right
    return {
        "mirror_axes": [axis for axis in range(ndim) if axis + 3 - ndim not in excluded_axes],
        "max_rotation_degrees": LATERALIZED_ROTATION_DEGREES if excluded_axes else FULL_ROTATION_DEGREES,
    }
