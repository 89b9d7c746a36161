"""Converts the stored content of a set of masks to label values."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnunetv2_msr.images.formats.raster import RasterScan
from nnunetv2_msr.images.masks.labels import find_present_labels, read_mask
from nnunetv2_msr.images.masks.problems import Problem
from nnunetv2_msr.images.masks.segments import SegmentMap, read_segment_map
from nnunetv2_msr.images.masks.smoothing import (
    GrayLevels,
    binarize_mask,
    choose_binary_value,
    create_exact_levels,
    measure_gray_levels,
)
from nnunetv2_msr.images.scans import Scan


class MaskDecoder(NamedTuple):
    """Reads the masks of one set. It is part of a cache key, so its fields must be JSON-serializable."""

    segment_values: Mapping[str, int] = {}  # by each spelling; other segments are background
    priority: Sequence[int] = ()  # where these values overlap, the first wins
    binary_value: int | None = None  # of masks with smoothed edges

    def read_segments(self, scan: Scan, target: Scan, *, trust_headers: bool = True) -> SegmentMap:
        segments = read_segment_map(scan, target, self.segment_values, trust_headers=trust_headers)
        return segments.resolve_overlaps(self.priority)

    def read_label_map(self, scan: Scan, target: Scan, *, trust_headers: bool = True) -> np.ndarray:
        """Return one value for each voxel of `target`."""
        if scan.segment_names:
            return self.read_segments(scan, target, trust_headers=trust_headers).to_label_map()
        mask = read_mask(scan, None if scan is target else target, trust_headers=trust_headers)
        return binarize_mask(mask, self.binary_value)


class StoredValues(NamedTuple):
    """The values in a mask that does not name its segments."""

    mask_name: str
    values: list[int]
    gray_levels: GrayLevels | None  # of a raster image


def read_stored_values(scan: Scan, target: Scan | None = None, *, trust_headers: bool = True) -> StoredValues:
    mask = read_mask(scan, None if scan is target else target, trust_headers=trust_headers)
    if isinstance(scan, RasterScan):
        levels = measure_gray_levels(mask, is_lossy=scan.is_lossy)
        return StoredValues(scan.name, levels.values, levels)
    return StoredValues(scan.name, find_present_labels(mask), None)


def decode_values(
    stored: Mapping[str, StoredValues], declared_values: Collection[int]
) -> tuple[dict[str, list[int]], int | None, list[Problem]]:
    """Return each case's label values, the `binary_value` of the set, and the problems."""
    levels = {one.mask_name: one.gray_levels or create_exact_levels(one.values) for one in stored.values()}
    binary_value, problems = choose_binary_value(levels, declared_values)
    values = {
        case: np.unique(binarize_mask(np.array(one.values), binary_value)).tolist() for case, one in stored.items()
    }
    return values, binary_value, problems
