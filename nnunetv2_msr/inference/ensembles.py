"""Computes masks from the mean of several models' probabilities, reading one class at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.orientation import reorient
from nnunetv2_msr.images.readers.orienting import get_reader_orientations
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.images.sources import find_masks_by_case
from nnunetv2_msr.images.target_orientations import select_orientation
from nnunetv2_msr.inference.probabilities import iterate_class_probabilities
from nnunetv2_msr.model.context import get_mask_dtype, is_stock_label_manager
from nnunetv2_msr.model.plans import Plans
from nnunetv2_msr.runtime.threads import get_max_threads, map_in_threads


def convert_probabilities_to_mask(
    classes: Iterable[np.ndarray], shape: Sequence[int], labels: LabelManager
) -> np.ndarray:
    """Apply nnU-Net's decision rule incrementally. Its own function needs all classes in memory."""
    dtype = get_mask_dtype(labels)
    if not is_stock_label_manager(labels):
        return np.asarray(labels.convert_probabilities_to_segmentation(np.stack(list(classes)))).astype(dtype)
    mask, maximum = np.zeros(shape, dtype), np.zeros(shape, np.float32)
    for index, probability in enumerate(classes):
        if labels.has_regions:
            mask[probability > 0.5] = labels.regions_class_order[index]
        else:
            mask[probability > maximum] = index
            np.maximum(maximum, probability, out=maximum)
    return mask


def merge_probabilities(
    members: Sequence[tuple[Path, Plans]], cases: Sequence[str], description: Mapping[str, Any], output: Path
) -> None:
    """Write the ensemble's mask of each case to `output`.

    Each member is a directory of masks and probabilities, and the plans whose reader gives the latter's orientation.
    """
    labels, masks = PlansManager(members[0][1]).get_label_manager(description), find_masks_by_case(members[0][0])

    def iterate_classes(case: str, grid: Grid, directory: Path, plans: Plans) -> Iterator[np.ndarray]:
        orientation = select_orientation(
            get_reader_orientations(plans["image_reader_writer"]), grid.orientation, grid.spacing
        )
        return (
            reorient(probability, orientation, grid.orientation)
            for probability in iterate_class_probabilities(directory, case)
        )

    def merge_case(item: tuple[str, Scan]) -> None:
        case, scan = item
        classes = zip(*(iterate_classes(case, scan.grid, *member) for member in members), strict=True)
        mask = convert_probabilities_to_mask(
            (sum(by_member[1:], by_member[0]) / len(members) for by_member in classes), scan.grid.shape, labels
        )
        scan.write_mask(mask, output / (case + scan.mask_extension))

    opened = ((case, masks[case].open()) for case in cases)
    list(map_in_threads(merge_case, opened, get_max_threads(), lambda item: math.prod(item[1].grid.shape)))
