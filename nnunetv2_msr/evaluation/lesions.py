"""Lesion-wise scores. A lesion is a connected component of a structure; voxels that share a corner are connected."""

import math
from typing import NamedTuple

import cc3d
import numpy as np

from nnunetv2_msr.evaluation.overlaps import compute_dice


class LesionScores(NamedTuple):
    """The fields are those of `Metrics`."""

    lesion_dice: float
    reference_lesions: int
    detected_lesions: int
    false_lesions: int


def _label_lesions(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each voxel's lesion number, counted from 1, and the lesion count."""
    if not mask.size:
        return mask, 0
    numbers, count = cc3d.connected_components(mask, connectivity=3**mask.ndim - 1, binary_image=True, return_N=True)
    return numbers, int(count)


def score_lesions(reference: np.ndarray, predicted: np.ndarray) -> LesionScores:
    """Score each lesion of the boolean mask `reference` against all lesions of `predicted` that overlap it."""
    (reference_numbers, reference_count), (predicted_numbers, predicted_count) = map(
        _label_lesions, (reference, predicted)
    )
    if not (overlap := reference & predicted).any():
        return LesionScores(0.0 if reference_count + predicted_count else math.nan, reference_count, 0, predicted_count)
    if reference_count == predicted_count == 1:  # as for most organs
        return LesionScores(float(compute_dice(*map(np.count_nonzero, (overlap, reference, predicted)))), 1, 1, 0)
    reference_sizes = np.bincount(reference_numbers[reference])
    predicted_sizes = np.bincount(predicted_numbers[predicted])
    pair_keys = reference_numbers[overlap].astype(np.int64) * (predicted_count + 1) + predicted_numbers[overlap]
    pair_keys, overlap_sizes = np.unique(pair_keys, return_counts=True)
    pair_references, pair_predictions = np.divmod(pair_keys, predicted_count + 1)
    detected = np.unique(pair_references)
    dice = compute_dice(
        np.bincount(pair_references, overlap_sizes)[detected],
        np.bincount(pair_references, predicted_sizes[pair_predictions])[detected],
        reference_sizes[detected],
    )
    false_count = predicted_count - len(np.unique(pair_predictions))
    return LesionScores(
        float(dice.sum() / (reference_count + false_count)), reference_count, len(detected), false_count
    )
