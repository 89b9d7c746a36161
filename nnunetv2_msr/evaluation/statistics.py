"""Confidence intervals and significance tests over patients, because a patient's cases are not independent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special, stats

MIN_PATIENTS = 5
TIE_DECIMALS = 12  # differences that agree to these are tied, whatever their rounding errors
NO_INTERVAL = (np.nan, np.nan)


def compute_mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Return Student's 95% interval of the mean, or NaNs for fewer than MIN_PATIENTS values or for equal ones."""
    values = values[~np.isnan(values)]
    if len(values) < MIN_PATIENTS or np.ptp(values) == 0:
        return NO_INTERVAL
    margin = special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean() - margin), float(values.mean() + margin)


def compute_score_interval(scores: np.ndarray) -> tuple[float, float]:
    """Return Student's interval on the logit scale (delta method), which follows the skew of scores in [0, 1]."""
    low, high = compute_mean_interval(scores)
    if np.isnan(low):
        return NO_INTERVAL
    mean = (low + high) / 2
    margin = (high - mean) / (mean * (1 - mean))
    return float(special.expit(special.logit(mean) - margin)), float(special.expit(special.logit(mean) + margin))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


class PairedTest(NamedTuple):
    """A test of paired differences.

    Attributes:
        patients: The number of differences.
        difference: Their mean, with the bounds `low` and `high` of its 95% interval.
        effect_size: The matched-pairs rank-biserial correlation, from -1 (all are negative) to 1 (all are positive).
        p: Of the two-sided Wilcoxon signed-rank test, which leaves out differences of 0.
    """

    patients: int
    difference: float
    low: float
    high: float
    effect_size: float
    p: float


def compute_paired_test(differences: np.ndarray) -> PairedTest:
    """Test one difference for each patient. NaNs are left out."""
    if not (differences := differences[~np.isnan(differences)].round(TIE_DECIMALS)).size:
        return PairedTest(0, *[np.nan] * 5)
    nonzero, effect_size, p_value = differences[differences != 0], 0.0, 1.0
    if nonzero.size:
        ranks = stats.rankdata(np.abs(nonzero))
        effect_size, p_value = np.average(np.sign(nonzero), weights=ranks), stats.wilcoxon(nonzero).pvalue
    return PairedTest(len(differences), differences.mean(), *compute_mean_interval(differences), effect_size, p_value)


def correct_family(p_values: Sequence[float], is_member: Sequence[bool]) -> np.ndarray:
    """Apply Holm's correction to the members that have a p value. The others become NaN."""
    values, corrected = np.array(p_values, float), np.full(len(p_values), np.nan)
    is_tested = np.array(is_member, bool) & ~np.isnan(values)
    corrected[is_tested] = apply_holm_correction(values[is_tested])
    return corrected
