"""Chooses post-processing by nnU-Net's rule, and saves it in nnU-Net's format.

nnU-Net's own search reads and scores every mask again for each label, in new processes. This reads them twice.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunetv2_msr.evaluation.overlaps import count_overlaps
from nnunetv2_msr.images.masks.components import keep_largest_components
from nnunetv2_msr.images.masks.labels import read_mask, read_mask_as_paired
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.images.sources import find_masks_by_case
from nnunetv2_msr.inference.postprocessing import POSTPROCESSING_FILE, load_postprocessing, save_postprocessing
from nnunetv2_msr.model.context import get_foreground_labels
from nnunetv2_msr.runtime.threads import get_max_threads, map_in_threads

MaskPairs = Sequence[tuple[Scan, Scan]]  # references and out-of-fold masks


def _compute_dice_changes(
    pairs: MaskPairs, chosen: Sequence[Any], steps: Sequence[Any], structures: Sequence[Any], ignore_label: int | None
) -> np.ndarray:
    """Return how `steps`, applied after the `chosen` steps, change the mean Dice of each of `structures`."""

    def score_pair(pair: tuple[Scan, Scan]) -> list[np.ndarray]:
        reference, before = read_mask(pair[0]), keep_largest_components(read_mask_as_paired(pair[1], pair[0]), chosen)
        return [
            count_overlaps(reference, mask, structures, ignore_label).dice
            for mask in (before, keep_largest_components(before, steps))
        ]

    scores = list(map_in_threads(score_pair, pairs, get_max_threads(), lambda pair: math.prod(pair[0].grid.shape)))
    before, after = np.ma.masked_invalid(scores).mean(axis=0)
    return (after - before).filled(0)


def choose_postprocessing(pairs: MaskPairs, labels: LabelManager, directory: Path) -> list[str]:
    """Save the chosen steps in `directory`, and return each step's label values, joined by +."""
    foreground, structures = [int(label) for label in labels.foreground_labels], get_foreground_labels(labels)
    changes = _compute_dice_changes(pairs, [], [foreground], structures, labels.ignore_label)
    chosen: list[Any] = [foreground] if changes.sum() > 0 <= changes.min() else []
    # Regions overlap, so each is tried after those before it. Labels are independent, and are tried in one pass.
    groups = [[structure] for structure in structures] if labels.has_regions else [structures]
    for group in groups if len(structures) > 1 else ():
        changes = _compute_dice_changes(pairs, chosen, group, group, labels.ignore_label)
        chosen += [structure for structure, change in zip(group, changes, strict=True) if change > 0]
    save_postprocessing(chosen, directory / POSTPROCESSING_FILE)
    return ["+".join(map(str, np.atleast_1d(step))) for step in chosen]


def apply_postprocessing(
    cv_directory: Path, mask_directory: Path, cases: Sequence[str], output_directory: Path
) -> None:
    postprocess, sources = load_postprocessing(cv_directory / POSTPROCESSING_FILE), find_masks_by_case(mask_directory)
    for case in cases:
        scan = sources[case].open()
        scan.write_mask(postprocess(read_mask(scan)), output_directory / (case + scan.mask_extension))
