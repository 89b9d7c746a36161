"""Detects offset or rescaled Hounsfield units (HU), MR that is given to a CT model, and the reverse."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from nnunetv2_msr.preprocessing.training_intensities import sample_voxels

OFFSET = 1024
MIN_OFFSET_VALUE = -24  # -1024 HU plus 1000, the smaller of the two usual offsets
MIN_OFFSET_TISSUE, MAX_OFFSET_TISSUE = 700, 1600
MAX_MEDIAN_HU = 2000  # dense bone
MIN_RANGE_HU = 20  # a CT's noise alone spans more
MR_NAME = re.compile(r"(?<![a-z])(mri?|t[12](w|c|ce|n|f|gd)?|flair|dwi|adc|cine(mri?)?)(?![a-z])", re.IGNORECASE)


def _compute_fraction(values: np.ndarray, low: float, high: float) -> float:
    return float(np.mean((values >= low) & (values <= high)))


def _has_positive_offset(values: np.ndarray) -> bool:
    """Return whether air and fat are absent, and most values in the range of bone are soft tissue plus OFFSET."""
    tissue = _compute_fraction(values, OFFSET - 180, OFFSET + 180)
    return _compute_fraction(values, -1100, -60) < 0.005 and tissue > max(
        0.05, 0.6 * _compute_fraction(values, 400, np.inf)
    )


def _has_negative_offset(values: np.ndarray) -> bool:
    air, tissue = _compute_fraction(values, -2100, -1900), _compute_fraction(values, -1200, -850)
    return air > 0.05 and _compute_fraction(values, -200, 200) < 0.1 * tissue


def find_mr_for_ct(
    channel: np.ndarray, foreground: Mapping[str, float], training_images: Sequence[np.ndarray]
) -> str | None:
    """Describe a scan whose values reach down to 0 and end there. In HU, noise alone takes such values below 0.

    `training_images` has each image's quantiles. They show HU even if the labelled voxels are all positive.
    """
    has_air_or_fat = bool(training_images) and all(quantiles[0] < MIN_OFFSET_VALUE for quantiles in training_images)
    values = sample_voxels(channel)
    if (has_air_or_fat or is_trained_on_hu(foreground)) and 0 <= channel.min() < 0.03 * np.quantile(values, 0.99):
        return "has no negative value, so it seems to be MR, PET or windowed, and the training set is CT in HU"
    return None


def find_ct_for_mr(channel: np.ndarray, name: str, foreground: Mapping[str, float]) -> str | None:
    """Describe a scan with the peaks of air and of water in HU, if the channel is MR by its name and its values."""
    if not (MR_NAME.search(name) and foreground["min"] >= 0):
        return None
    values = sample_voxels(channel, keep_minimum=True)
    air, gap, tissue = (_compute_fraction(values, *ends) for ends in ((-np.inf, -850), (-550, -250), (-150, 150)))
    is_ct = air > 0.01 and tissue > 0.03 and gap < min(air, tissue / 3)
    return "seems to be CT, and the training set is MR" if is_ct else None


def is_trained_on_hu(foreground: Mapping[str, float]) -> bool:
    """Return whether the plans' statistics indicate HU. Without negative values, they may be PET or offset lungs."""
    minimum = foreground["min" if foreground["median"] < MIN_OFFSET_TISSUE else "percentile_00_5"]
    return minimum < MIN_OFFSET_VALUE and foreground["median"] < MAX_MEDIAN_HU


def find_hounsfield_mismatch(channel: np.ndarray, value_range: float, foreground: Mapping[str, float]) -> str | None:
    values, low, high = sample_voxels(channel), foreground["percentile_00_5"], foreground["percentile_99_5"]
    if foreground["median"] > -OFFSET and _has_negative_offset(values):
        return f"seems to be offset by -{OFFSET} from HU"
    if is_trained_on_hu(foreground):
        if value_range < MIN_RANGE_HU:
            return "seems to be rescaled or normalised, and the training set is in HU"
        if _has_positive_offset(values):
            return f"seems to be offset by {OFFSET}, and the training set is in HU"
    elif MIN_OFFSET_TISSUE < low < high < MAX_OFFSET_TISSUE and _has_positive_offset(values + OFFSET):
        return f"seems to be in HU, and the training set offset by {OFFSET}"
    return None
