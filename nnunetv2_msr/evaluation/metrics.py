"""Overlap and surface metrics of one structure."""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.boxes import crop_structure, find_label_boxes
from nnunetv2_msr.evaluation.lesions import score_lesions
from nnunetv2_msr.evaluation.overlaps import compute_dice
from nnunetv2_msr.evaluation.surfaces import compute_surface_distances
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.utils.settings import NonNegative, Positive, parse_value

NSD_TOLERANCE_MM = 2.0


class Metrics(msgspec.Struct, frozen=True):
    """The metrics of one structure. All scores are NaN if it is absent from both masks.

    Attributes:
        dice: The Dice coefficient.
        hd95_mm: The larger of the two directed 95th percentiles of the surface distances.
        nsd: The normalized surface Dice: the fraction of both surfaces within the tolerance of the other.
        hd_mm: The Hausdorff distance.
        msd_mm: The mean of the two directed mean surface distances.
        reference_ml: The reference volume. NaN in 2D.
        predicted_ml: The predicted volume. NaN in 2D.
        outcome: Whether both masks, only the reference, only the prediction, or neither has the structure.
        precision: The fraction of the predicted voxels that are in the reference. 0 if the structure is missed.
        recall: The fraction of the reference's voxels that are predicted. 0 if the structure is invented.
        lesion_dice: The mean Dice of the reference's lesions and the false lesions, which count as 0.
        reference_lesions: The number of connected components of the reference.
        detected_lesions: The number of those that the prediction overlaps.
        false_lesions: The number of the prediction's components that do not overlap the reference.
    """

    dice: float
    hd95_mm: float
    nsd: float
    hd_mm: float
    msd_mm: float
    reference_ml: float
    predicted_ml: float
    outcome: Literal["found", "missed", "invented", "absent"]
    precision: float
    recall: float
    lesion_dice: float
    reference_lesions: int
    detected_lesions: int
    false_lesions: int


def get_distance_unit(grid: Grid) -> str:
    """Return the unit of distances and tolerances, which is pixels for an image without a spacing."""
    return "px" if grid.spacing is None else "mm"


def score_binary_masks(
    reference: np.ndarray,
    predicted: np.ndarray,
    image_shape: Sequence[int],
    spacing_mm: tuple[float, ...],
    tolerance_mm: float,
    voxel_ml: float,
) -> Metrics:
    """Score two boolean masks, which may be one crop of images of `image_shape`."""
    voxel_counts = int(np.count_nonzero(reference)), int(np.count_nonzero(predicted))
    volumes, lesions = (
        (voxel_counts[0] * voxel_ml, voxel_counts[1] * voxel_ml),
        score_lesions(reference, predicted)._asdict(),
    )
    if not any(voxel_counts):
        nan = math.nan
        return Metrics(nan, nan, nan, nan, nan, *volumes, "absent", nan, nan, **lesions)
    if not all(voxel_counts):
        diagonal_mm = float(np.linalg.norm(np.multiply(image_shape, spacing_mm)))
        outcome: Literal["missed", "invented"] = "missed" if voxel_counts[0] else "invented"
        return Metrics(0.0, diagonal_mm, 0.0, diagonal_mm, diagonal_mm, *volumes, outcome, 0.0, 0.0, **lesions)
    directions = compute_surface_distances(reference, predicted, spacing_mm)
    true_positives = int(np.count_nonzero(reference & predicted))
    return Metrics(
        float(compute_dice(true_positives, *voxel_counts)),
        max(direction.compute_percentile_mm(95) for direction in directions),
        sum(direction.compute_area_within(tolerance_mm) for direction in directions)
        / sum(float(direction.areas.sum()) for direction in directions),
        max(float(direction.distances_mm.max()) for direction in directions),
        sum(direction.compute_mean_mm() for direction in directions) / 2,
        *volumes,
        "found",
        true_positives / voxel_counts[1],
        true_positives / voxel_counts[0],
        **lesions,
    )


def compute_metrics(
    reference: np.ndarray, predicted: np.ndarray, *, spacing_mm: Sequence[float], tolerance_mm: float = NSD_TOLERANCE_MM
) -> Metrics:
    """Compute all metrics of one structure.

    Args:
        reference: A binary mask in 2D or 3D.
        predicted: A binary mask of the same shape.
        spacing_mm: The voxel size, in the order of the masks' axes.
        tolerance_mm: The surface distance up to which NSD counts an element as correct.

    Raises:
        UserError: If a mask is not binary, or the shapes and `spacing_mm` do not agree.
    """
    masks = np.asarray(reference), np.asarray(predicted)
    spacing = parse_value(spacing_mm, tuple[Positive, ...], "spacing_mm")
    if masks[0].shape != masks[1].shape or len(spacing) != masks[0].ndim or len(spacing) not in (2, 3):
        raise UserError(
            f"reference.shape={masks[0].shape}, predicted.shape={masks[1].shape} and spacing_mm={spacing} must agree, "
            "in 2D or 3D."
        )
    if any(mask.dtype != bool and not np.isin(mask, (0, 1)).all() for mask in masks):
        raise UserError("reference and predicted must be binary. Pass one structure at a time, as in `mask == 2`.")
    binary = masks[0].astype(np.uint8), masks[1].astype(np.uint8)
    tolerance_mm = parse_value(tolerance_mm, NonNegative, "tolerance_mm")
    voxel_ml = math.prod(spacing) / 1000 if len(spacing) == 3 else math.nan
    reference, predicted = crop_structure(binary, [find_label_boxes(mask) for mask in binary], [(1,), (1,)])
    return score_binary_masks(reference, predicted, masks[0].shape, spacing, tolerance_mm, voxel_ml)
