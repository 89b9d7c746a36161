"""Scores as the tables of the MSR-UNet, MISSFormer and TransUNet papers define them, to stand beside those.

They are no measure of their own: a missed structure has the best HD95, and an invented one the best Dice.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_erosion

from nnunetv2_msr.evaluation.nearest import compute_nearest_distances
from nnunetv2_msr.evaluation.overlaps import compute_dice


class PaperScores(NamedTuple):
    paper_dice: float
    paper_hd95_voxels: float


def compute_paper_scores(reference: np.ndarray, predicted: np.ndarray) -> PaperScores:
    """Score two boolean masks. HD95 is MedPy's: of border voxels, with both directions pooled and no spacing."""
    if not (reference.any() and predicted.any()):
        return PaperScores(float(predicted.any()), 0.0)
    borders = [mask & ~binary_erosion(mask) for mask in (reference, predicted)]
    distances = [
        compute_nearest_distances(borders[index], borders[1 - index], np.ones(reference.ndim)) for index in (0, 1)
    ]
    dice = compute_dice(*map(np.count_nonzero, (reference & predicted, reference, predicted)))
    return PaperScores(float(dice), float(np.percentile(np.concatenate(distances), 95)))
