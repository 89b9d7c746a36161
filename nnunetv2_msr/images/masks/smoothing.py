"""Tells binary masks with anti-aliased edges or JPEG artifacts from masks whose gray values are labels."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import scipy  # loads ndimage on first use

from nnunetv2_msr.images.masks.labels import count_labels, find_present_labels
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind

MIN_FOREGROUND_VALUE = 64  # below it, gray values are label indices
MIN_RAMP_VALUES = 12  # with this many values that occur only on edges, a mask is smoothed
MIN_BLEND_VALUES = 3  # downsampling by 2 gives only 64, 128 and 191
MAX_BLEND_VOXELS = 2**24  # a larger mask is not examined for those
RINGING_FRACTION = 0.125  # of the foreground value: JPEG's error next to an edge
PLATEAU_TOLERANCE = 5  # in gray values: JPEG's error within a region
WIDE_WINDOW = 9  # in pixels: more than a JPEG block, and than a smoothed edge
HISTOGRAM_BIN_COUNT = 7
MAX_SADDLE_FRACTION = 0.02  # of the edge's length: smoothing leaves small plateaus where two edges meet
MAX_SPECK_FRACTION = 0.005  # of the edge's length: an island of a few pixels fades
ADVICE = (
    "JPEG compression and interpolation mix the values of neighboring labels. Export these masks as PNG or TIFF with "
    "nearest-neighbor interpolation. If every value is a label, name them all; if the masks hold one thin structure, "
    "name only it, as in `import --label_names 255=vessel` or `evaluate --labels FILE`."
)


class GrayLevels(NamedTuple):
    """The evidence from one mask."""

    values: list[int]
    foreground_value: int
    has_second_class: bool  # a region has a value other than those of background and foreground
    is_lossy: bool = False
    is_smoothed: bool = False
    has_thin_regions: bool = False  # lines of intermediate values, which may be thin foreground or a class
    tolerance: float = PLATEAU_TOLERANCE  # of foreground_value


def create_exact_levels(values: list[int]) -> GrayLevels:
    return GrayLevels(values, values[-1], has_second_class=len({0, *values}) > 2)


def _filter_range(mask: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum around each pixel."""
    window = [min(size, length) for length in mask.shape]
    return scipy.ndimage.minimum_filter(mask, window), scipy.ndimage.maximum_filter(mask, window)


def _count_edge_pixels(is_foreground: np.ndarray) -> int:
    return sum(int(np.count_nonzero(np.diff(is_foreground, axis=axis))) for axis in range(is_foreground.ndim))


def _count_plateau_pixels(low: np.ndarray, high: np.ndarray, foreground_value: int, margin: float) -> int:
    return int(
        np.count_nonzero((high - low <= 2 * PLATEAU_TOLERANCE) & (low > margin) & (high < foreground_value - margin))
    )


def _has_wide_plateau(mask: np.ndarray, foreground_value: int) -> bool:
    """Find a class whose value is near that of the background or the foreground."""
    low, high = _filter_range(mask, WIDE_WINDOW)
    is_bright = np.unique(low[low == high]) > foreground_value / 2
    has_two_values = max(np.count_nonzero(is_bright), np.count_nonzero(~is_bright)) > 1
    return bool(has_two_values or _count_plateau_pixels(low, high, foreground_value, PLATEAU_TOLERANCE))


def _has_thin_regions(mask: np.ndarray, foreground_value: int, edge_count: int) -> bool:
    """A smoothed edge lies next to the foreground. Its values are spread evenly or, if upsampled, symmetrically."""
    ringing = RINGING_FRACTION * foreground_value
    counts = np.histogram(mask, HISTOGRAM_BIN_COUNT, (ringing, foreground_value - ringing))[0]
    is_peak = counts > max(0.5 * edge_count, 2.5 * np.median(counts))
    is_mirrored = (np.abs(counts - counts[::-1]) < 0.25 * counts) & (counts < 1.1 * edge_count)
    is_mirrored[HISTOGRAM_BIN_COUNT // 2] = False
    is_far = scipy.ndimage.maximum_filter(mask, WIDE_WINDOW + 2) < 0.6 * foreground_value
    faint_count = np.count_nonzero(is_far & (mask > 2 * ringing))
    # An edge is steepest in its middle, so more pixels there than in its flanks are a rim of another class.
    middle, flanks = counts[2:-2], np.delete(counts, np.s_[2:-2])
    has_rim = middle.sum() > 0.5 * edge_count and middle.mean() > 1.25 * flanks.mean() and middle[1] > flanks.mean()
    return bool(has_rim or (is_peak & ~is_mirrored).any() or faint_count > MAX_SPECK_FRACTION * edge_count)


def _count_blends(values: np.ndarray, solid_values: np.ndarray) -> int:
    """Count the `values` that are a quarter, a half or three quarters from 0 to one of `solid_values`."""
    blends = np.outer(solid_values[solid_values >= MIN_FOREGROUND_VALUE], (0.25, 0.5, 0.75)).ravel()
    return sum(bool((np.abs(blends - value) <= 1).any()) for value in values)


def measure_gray_levels(mask: np.ndarray, *, is_lossy: bool) -> GrayLevels:
    """Measure the evidence of smoothing and of further classes in the z, y, x `mask`."""
    values = find_present_labels(mask)
    length = values[-1] + 1
    if is_lossy and 0 < values[-1] < MIN_FOREGROUND_VALUE:  # label indices do not survive compression
        return GrayLevels(values, values[-1], has_second_class=True, is_lossy=True, is_smoothed=True)
    is_large = mask.size > MAX_BLEND_VOXELS and len(values) < MIN_RAMP_VALUES and not is_lossy
    if len(values) <= 2 or values[-1] < MIN_FOREGROUND_VALUE or is_large:
        return create_exact_levels(values)
    (low, high), counts = _filter_range(mask, 3), count_labels(mask, length)
    is_solid = count_labels(np.where(low == high, mask, 0), length) > 0
    is_ramp = ~is_solid & (2 * count_labels(np.where((low < mask) & (mask < high), mask, 0), length) > counts)
    start = int(0.75 * length)
    mode = start + int(counts[start:].argmax())
    foreground_value = mode if is_solid[mode] else values[-1]
    edge_count = _count_edge_pixels(mask > foreground_value / 2)
    is_smoothed = (
        is_lossy
        or np.count_nonzero(is_ramp) >= max(MIN_RAMP_VALUES, int(is_solid.sum()))
        or _count_blends(np.flatnonzero(is_ramp & (counts < edge_count / 2)), np.flatnonzero(is_solid))
        >= MIN_BLEND_VALUES
    )
    if not is_smoothed and np.count_nonzero(is_solid[1:]) > 1:
        return create_exact_levels(values)
    low, high = _filter_range(scipy.ndimage.median_filter(mask, (1, 3, 3)), 3)
    plateau_count = _count_plateau_pixels(low, high, foreground_value, RINGING_FRACTION * foreground_value)
    return GrayLevels(
        values,
        foreground_value,
        plateau_count > MAX_SADDLE_FRACTION * edge_count or _has_wide_plateau(mask, foreground_value),
        is_lossy,
        bool(is_smoothed),
        plateau_count > 0 or _has_thin_regions(mask, foreground_value, edge_count),
        PLATEAU_TOLERANCE if is_solid[mode] else 2 * RINGING_FRACTION * foreground_value,
    )


def choose_binary_value(
    levels_by_name: Mapping[str, GrayLevels], declared_values: Collection[int]
) -> tuple[int | None, list[Problem]]:
    """Return the foreground value if the masks are smoothed and all binary, and a problem for each that is not.

    `declared_values` are the foreground values that the user has named.
    """
    smoothed = {
        name: levels
        for name, levels in levels_by_name.items()
        if levels.is_smoothed and (levels.is_lossy or not {0, *declared_values} >= set(levels.values))
    }
    if not smoothed:
        return None, []
    filled = [levels for levels in levels_by_name.values() if levels.foreground_value]
    certain = [levels for levels in filled if levels.tolerance == PLATEAU_TOLERANCE]
    counts = Counter(levels.foreground_value for levels in certain or filled)
    binary_value, problems = max(counts, key=lambda value: (counts[value], value)), []
    for name, levels in (smoothed | dict(levels_by_name)).items():
        has_other_value = levels.foreground_value and abs(levels.foreground_value - binary_value) > levels.tolerance
        is_certain = (
            levels.has_second_class
            or (has_other_value and levels.tolerance == PLATEAU_TOLERANCE)
            or (name in smoothed and len(declared_values) > 1)
        )
        if is_certain or ((has_other_value or levels.has_thin_regions) and len(declared_values) != 1):
            text = f"{name} has {len(levels.values)} gray values up to {levels.values[-1]}"
            cause = "and may hold more than one class" if name in smoothed else "unlike the masks with smoothed edges"
            problems.append(Problem(ProblemKind.SMOOTHED_MASK, f"{text}, {cause}.", ADVICE))
    return binary_value, problems


def binarize_mask(mask: np.ndarray, binary_value: int | None) -> np.ndarray:
    """Threshold at half of `binary_value`, if there is one."""
    if binary_value is None:
        return mask
    return (mask > binary_value // 2) * np.min_scalar_type(binary_value).type(binary_value)
