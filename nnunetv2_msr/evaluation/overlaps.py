"""Dice, and the overlap counts of two masks for any number of structures in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

CHUNK_VOXEL_COUNT = 2**20


def compute_dice(true_positives: ArrayLike, predicted_counts: ArrayLike, reference_counts: ArrayLike) -> np.ndarray:
    """Compute Dice from voxel counts, elementwise. It is NaN for a structure that is absent from both masks."""
    total_counts: np.ndarray = np.add(predicted_counts, reference_counts)
    with np.errstate(invalid="ignore"):
        return 2 * np.asarray(true_positives) / total_counts


class Overlaps(NamedTuple):
    """Voxel counts. Each array has one element per structure."""

    true_positives: np.ndarray
    predicted_counts: np.ndarray
    reference_counts: np.ndarray
    voxel_count: int

    @property
    def dice(self) -> np.ndarray:
        return compute_dice(self.true_positives, self.predicted_counts, self.reference_counts)


def count_overlaps(
    reference: np.ndarray, predicted: np.ndarray, structures: Sequence[Any], ignore_label: int | None
) -> Overlaps:
    """Count each structure's voxels in two masks of equal shape, and in their intersection.

    Args:
        reference: The reference label map.
        predicted: The predicted label map.
        structures: Each is a label value, or a region's label values.
        ignore_label: Voxels with this value in `reference` are not counted.
    """
    structure_values = [np.atleast_1d(structure) for structure in structures]
    max_value = max(ignore_label or 0, *(int(values.max()) for values in structure_values))
    size = max_value + 2  # the last index collects all larger values
    pair_counts, flat_masks = np.zeros(size * size, np.int64), (reference.ravel(), predicted.ravel())
    for start in range(0, reference.size, CHUNK_VOXEL_COUNT):
        chunks = (mask[start : start + CHUNK_VOXEL_COUNT] for mask in flat_masks)
        rows, columns = (chunk.astype(np.intp).clip(0, size - 1) for chunk in chunks)
        pair_counts += np.bincount(rows * size + columns, minlength=size * size)
    confusion = pair_counts.reshape(size, size)
    if ignore_label is not None:
        confusion[ignore_label] = 0
    return Overlaps(
        np.array([confusion[np.ix_(values, values)].sum() for values in structure_values]),
        np.array([confusion[:, values].sum() for values in structure_values]),
        np.array([confusion[values].sum() for values in structure_values]),
        int(confusion.sum()),
    )
