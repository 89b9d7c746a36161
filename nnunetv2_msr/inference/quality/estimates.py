"""Estimates each structure's Dice: a fixed formula, and a correction that is fitted to the out-of-fold validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from nnunetv2_msr.inference.quality.calibration import MIN_CASE_COUNT, Calibration
from nnunetv2_msr.inference.quality.familiarity import Range
from nnunetv2_msr.inference.quality.measurements import Measurements

RIDGE_PENALTY = 2  # in cases
OFFSET = 0.1  # bounds the weight of a failed structure in the logarithm of a ratio
MIN_PRESENCE = 0.95  # a structure that this fraction of the training cases has is expected
UNCALIBRATED_USUAL_SCORE = 0.8


def _has_votes(case: Measurements) -> bool:
    return any(one.agreement is not None for one in case.structures)


@dataclass(frozen=True)
class Correction:
    """A ridge regression of the log ratio of the true to the estimated Dice. It never extrapolates."""

    bounds: np.ndarray
    means: np.ndarray
    weights: np.ndarray
    intercept: float

    @classmethod
    def fit(cls, features: np.ndarray, dice: np.ndarray) -> Self:
        targets, means = np.log((dice + OFFSET) / (features[:, 0] + OFFSET)), features.mean(0)
        deviations = np.maximum(features.std(0), 1e-3 * np.abs(means) + 1e-9)
        inputs = (features - means) / deviations
        weights = np.linalg.solve(inputs.T @ inputs + RIDGE_PENALTY * np.eye(len(means)), inputs.T @ targets)
        return cls(np.stack([features.min(0), features.max(0)]), means, weights / deviations, targets.mean())

    def apply(self, features: np.ndarray) -> float:
        factor = np.exp(self.intercept + (features.clip(*self.bounds) - self.means) @ self.weights)
        return float(np.clip((features[0] + OFFSET) * factor - OFFSET, 0, 1))


class DiceEstimator:
    """Estimates Dice for one model. `volumes` has the range of each structure's true volume, where it is known."""

    def __init__(self, calibration: Calibration, volumes: Sequence[Range | None]) -> None:
        self.volumes, self.is_expected = volumes, np.zeros(len(volumes), bool)
        if len(calibration.cases) >= MIN_CASE_COUNT:
            self.is_expected = np.mean([case.reference_counts > 0 for case in calibration.cases], 0) >= MIN_PRESENCE
        self._has_empty_cases = any(not case.reference_counts.any() for case in calibration.cases)
        cases = [case for case in calibration.cases if case.measurements and case.is_out_of_fold]
        self._cases = [case.measurements for case in cases if case.measurements and len(cases) >= MIN_CASE_COUNT]
        self._dice, self._has_votes = np.array([case.dice for case in cases]), any(map(_has_votes, self._cases))
        # A structure may consist of several parts, so without a validation its parts do not count against it.
        fractions = [[one.largest_fraction for one in case.structures] for case in self._cases]
        self._usual_fractions = np.median(fractions, axis=0) if fractions else np.zeros(len(volumes))
        self._get_corrections = cache(self._fit_corrections)
        self.is_calibrated = any(self._get_corrections(self._has_votes))
        self.usual_scores = np.full(len(volumes), UNCALIBRATED_USUAL_SCORE)
        if self.is_calibrated:
            self.usual_scores = np.ma.median(np.ma.masked_invalid(self._dice), axis=0).filled(np.nanmedian(self._dice))

    def _compute_features(self, case: Measurements, uses_votes: bool) -> np.ndarray:
        """Return a row for each structure. The first column is the formula's estimate, and the last one its mean."""
        rows = []
        for one, limits, usual_fraction in zip(case.structures, self.volumes, self._usual_fractions, strict=True):
            agreement = one.agreement if uses_votes and one.agreement is not None else one.soft_dice
            ratio = limits.compute_ratio(one.volume) if limits and one.volume else 1
            max_dice = 2 * min(ratio, 1) / (1 + ratio)  # if the true volume is in the training set's range
            cohesion = math.sqrt(one.largest_fraction / max(one.largest_fraction, usual_fraction))
            shape = (one.largest_fraction, math.log(one.volume or 1), *one.surface_ratios)
            rows.append([one.soft_dice * agreement * cohesion * max_dice, one.soft_dice, agreement, *shape])
        mean_estimate = np.mean([row[0] for row in rows if row[0]] or 0)
        return np.array([[*row, mean_estimate] for row in rows])

    def _fit_corrections(self, uses_votes: bool) -> list[Correction | None]:
        """Fit each structure that enough validation masks have. The others share one fit over all structures."""
        if not self._cases:
            return [None] * len(self.volumes)
        features = np.array([self._compute_features(case, uses_votes) for case in self._cases])
        is_used = (features[..., 0] > 0) & np.isfinite(self._dice)

        def fit(features: np.ndarray, dice: np.ndarray, is_used: np.ndarray) -> Correction | None:
            return Correction.fit(features[is_used], dice[is_used]) if is_used.sum() >= MIN_CASE_COUNT else None

        shared = fit(features, self._dice, is_used)
        return [fit(*arrays) or shared for arrays in zip(features.swapaxes(0, 1), self._dice.T, is_used.T, strict=True)]

    def estimate_structures(self, case: Measurements) -> tuple[np.ndarray, np.ndarray]:
        """Return each structure's Dice, and the probability that either the mask or the truth has it."""
        uses_votes = _has_votes(case) and (self._has_votes or not self.is_calibrated)
        features, corrections = self._compute_features(case, uses_votes), self._get_corrections(uses_votes)
        scores, weights = np.zeros(len(features)), np.ones(len(features))
        for index, (one, row, correction) in enumerate(zip(case.structures, features, corrections, strict=True)):
            if one.volume:
                scores[index] = correction.apply(row) if correction else row[0]
            elif not self.is_expected[index]:
                weights[index] = one.peak_probability
        return scores, weights

    def estimate_case(self, scores: np.ndarray, weights: np.ndarray, is_present: np.ndarray) -> float:
        """Return the mean Dice. An empty mask gets the probability that it is right, or 0 if no true one is empty."""
        if is_present.any():
            return float(np.average(scores, weights=weights))
        return float(np.prod(1 - weights)) if self._has_empty_cases else 0.0
