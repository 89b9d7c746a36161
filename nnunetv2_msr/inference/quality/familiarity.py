"""Compares a case's scan and structures with the range of the training set."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnunetv2_msr.inference.quality.calibration import MIN_CASE_COUNT, Calibration
from nnunetv2_msr.inference.quality.measurements import Measurements

MAX_COMPARED_CASES = 200
# The factors by which a value may lie outside the training set's range.
SPACING_FACTOR, EXTENT_FACTOR, ROUGHNESS_FACTOR, VOLUME_FACTOR, HISTOGRAM_FACTOR = 1.3, 1.5, 1.5, 1.5, 2
PLAIN_FACTOR = 2  # beyond it, a difference suggests another kind of scan
MIN_HISTOGRAM_DISTANCE = 0.1  # in units of the normalized intensities' spread


class Finding(NamedTuple):
    flag: str
    reason: str
    is_plain: bool = False  # a difference that neither a crop nor pathology explains


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def from_values(cls, values: Sequence[float] | np.ndarray) -> "Range | None":
        """Return the range without its outer percent, or None if the values are too few to show it."""
        if len(values) < MIN_CASE_COUNT:
            return None
        return cls(float(np.quantile(values, 0.01, method="lower")), float(np.quantile(values, 0.99, method="higher")))

    def compute_ratio(self, value: float) -> float:
        """Return the ratio of `value` to the nearest value in the range."""
        return value / (min(max(value, self.low), self.high) or value) if value else float(self.low == 0)


def _is_beyond(ratio: float, factor: float) -> bool:
    return not 1 / factor <= ratio <= factor


def _describe_ratio(ratio: float) -> str:
    if ratio > 1:
        return f"{ratio:.1f} times the training set's largest"
    return f"{ratio:.0%} of the training set's smallest" if ratio >= 0.01 else "under 1% of the training set's smallest"


def _find_ranges(rows: Sequence[Sequence[float]]) -> list[Range | None]:
    return [Range.from_values(column) for column in np.transpose(rows)] if rows else []


def _compute_ratios(values: Sequence[float], ranges: Sequence[Range | None]) -> list[float]:
    return [limits.compute_ratio(value) for value, limits in zip(values, ranges, strict=False) if limits] or [1]


def _select_outliers(ratios: Sequence[float], factor: float) -> list[float]:
    """Return the lowest and the highest ratio, if they are beyond `factor`."""
    return [ratio for ratio in sorted({min(ratios), max(ratios)}) if _is_beyond(ratio, factor)]


class TrainingRanges:
    """The ranges that `calibration` shows. `names` are those of the model's structures."""

    def __init__(self, calibration: Calibration, names: Sequence[str]) -> None:
        self.names, measured = names, [case.measurements for case in calibration.cases if case.measurements]
        self.spacings, self.extents = _find_ranges(calibration.spacings), _find_ranges(calibration.extents)
        self.roughness = _find_ranges([case.roughness for case in measured])
        self.volumes = [Range.from_values(volumes) for volumes in calibration.list_volumes(len(names))]
        self.component_counts = _find_ranges([[one.component_count for one in case.structures] for case in measured])
        self.quantiles = np.array([case.quantiles for case in measured[:MAX_COMPARED_CASES]])
        self.histogram_limits: np.ndarray | None = None
        if len(measured) >= MIN_CASE_COUNT:
            nearest = [np.sort(self._compute_distances(case), axis=0)[1] for case in self.quantiles]
            floor = MIN_HISTOGRAM_DISTANCE * np.ptp(self.quantiles, axis=-1).mean(0)
            self.histogram_limits = np.maximum(HISTOGRAM_FACTOR * np.max(nearest, axis=0), floor)

    def _compute_distances(self, quantiles: np.ndarray) -> np.ndarray:
        """Return the Wasserstein distance to each case's histogram, for each channel."""
        return np.abs(self.quantiles - quantiles).mean(-1)

    def compare_scan(self, case: Measurements) -> Iterator[Finding]:
        # Finer voxels are legitimate unless the whole scan is small, as is a scan that is longer along one axis.
        extents = _compute_ratios(case.extent, self.extents)
        is_small, is_large = extents[-1] < 1 / PLAIN_FACTOR, sum(ratio > PLAIN_FACTOR for ratio in extents) > 1
        for ratio in _select_outliers(_compute_ratios(case.spacing, self.spacings), SPACING_FACTOR):
            is_plain = _is_beyond(ratio, PLAIN_FACTOR) and (ratio > 1 or is_small)
            yield Finding("spacing", f"The voxel size along one axis is {_describe_ratio(ratio)}.", is_plain)
        for ratio in _select_outliers(extents, EXTENT_FACTOR):
            reason = f"The extent along one axis is {_describe_ratio(ratio)}."
            yield Finding("field_of_view", reason, ratio > 1 and is_large)
        for ratio in _select_outliers(_compute_ratios(case.roughness, self.roughness), ROUGHNESS_FACTOR):
            reason = f"The variation between neighboring voxels is {_describe_ratio(ratio)}."
            yield Finding("noisy" if ratio > 1 else "blurred", reason, ratio > PLAIN_FACTOR**2)
        if self.histogram_limits is not None:
            distances = self._compute_distances(np.array(case.quantiles)).min(0)
            for channel in np.flatnonzero(distances > self.histogram_limits):
                yield Finding("intensities", f"The histogram of channel {channel} is unlike the training set's.")

    def compare_structures(self, case: Measurements) -> Iterator[Finding]:
        for name, structure, volumes in zip(self.names, case.structures, self.volumes, strict=True):
            ratio = volumes.compute_ratio(structure.volume) if volumes and structure.volume else 1
            if _is_beyond(ratio, VOLUME_FACTOR):
                yield Finding("volume", f"{name} is {_describe_ratio(ratio)}.")
        for name, structure, counts in zip(self.names, case.structures, self.component_counts, strict=False):
            if counts and structure.component_count > max(counts.high, 1):
                reason = f"{name} has {structure.component_count} parts, and at most {counts.high:g} in the validation."
                yield Finding("components", reason)
