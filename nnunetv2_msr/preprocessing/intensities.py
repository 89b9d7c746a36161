"""Handles values that would silently cause a wrong mask: non-finite ones, and a scale unlike the training set's."""

from collections.abc import Iterable, Mapping

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.preprocessing.hounsfield import (
    MIN_OFFSET_VALUE,
    find_ct_for_mr,
    find_hounsfield_mismatch,
    find_mr_for_ct,
    is_trained_on_hu,
)
from nnunetv2_msr.preprocessing.training_intensities import TrainingIntensities, compute_quantiles, get_checked_channels

RANGE_TOLERANCE = 1 / 4  # of a training image's range
HISTOGRAM_BINS = 16
STATISTICS = {"min", "median", "percentile_00_5", "percentile_99_5"}  # converted models may have none
MIN_SIMILARITY_GAIN = 0.25
# An index into the 100 quantiles is a percentile. Metal and other outliers lie above the range.
RANGE_INDICES = [0, 97]


def _compute_range_offsets(quantiles: np.ndarray, training: np.ndarray) -> np.ndarray:
    """Return the offsets of the lower and the upper bound, in units of the training image's range."""
    return (quantiles - training)[RANGE_INDICES] / (np.ptp(training[RANGE_INDICES]) or 1)


def _is_shifted(quantiles: np.ndarray, training: np.ndarray) -> bool:
    """Return whether both bounds are offset in one direction and, unlike in a crop, a shift aligns the histograms."""
    offsets = _compute_range_offsets(quantiles, training)
    if not (offsets.min() > RANGE_TOLERANCE or offsets.max() < -RANGE_TOLERANCE):
        return False
    expected, edges = np.histogram(training, HISTOGRAM_BINS)

    def compute_similarity(shift: float) -> float:
        """Return the Bhattacharyya coefficient, which is insensitive to the fraction of each tissue."""
        return float(np.sqrt(expected * np.histogram(quantiles - shift, edges)[0]).sum() / len(training))

    return max(map(compute_similarity, quantiles - training)) > compute_similarity(0) + MIN_SIMILARITY_GAIN


def _has_background(quantiles: np.ndarray) -> bool:
    """Return whether a wide, nearly empty interval divides the histogram, as it does between air and tissue."""
    bulk = quantiles[:75]
    return bool((bulk[5:] - bulk[:-5]).max() > np.ptp(bulk) / 2)


def _compare_with_foreground(
    minimum: float, maximum: float, quantiles: np.ndarray, foreground: Mapping[str, float]
) -> str | None:
    """Describe a gross mismatch, or return None. Most of a valid scan differs from the labelled voxels."""
    low, median, high = (foreground[key] for key in ("percentile_00_5", "median", "percentile_99_5"))
    width = high - low
    if maximum < low or minimum > high:
        return "lies wholly outside the training set's range"
    if (minimum, maximum) == (0, 255) and (foreground["min"] < 0 or median > 255):
        return "seems to be windowed to 8 bits"
    if 3 * (maximum - minimum) < min(median - low, high - median):
        return "has a far smaller scale than the training set"
    if quantiles[90] - high > 20 * max(width, low - quantiles[0]) or np.ptp(quantiles[:90]) > 300 * width:
        return "has a far larger scale than the training set"
    # Labelled voxels are not darker than all of a scan, background included.
    is_far_above = quantiles[0] > foreground["min"] and quantiles[75] > high + 3 * width
    is_above = quantiles[0] > low and quantiles[75] > median + width / 4 and _has_background(quantiles)
    are_both_hu = is_trained_on_hu(foreground) and quantiles[0] < MIN_OFFSET_VALUE
    if (is_far_above or is_above) and not are_both_hu:
        return "is offset above the training set's values"
    is_negative = quantiles[-1] < min(high, 0) and quantiles[10] < low - width / 2
    if is_negative or quantiles[-1] < low - 2 * width:
        return "is offset below the training set's values"
    return None


def find_scale_mismatch(
    channel: np.ndarray, foreground: Mapping[str, float], training_images: Iterable[np.ndarray] = ()
) -> str | None:
    """Describe how the intensity scale of `channel` differs from the training set's, or return None.

    `foreground` holds the plans' statistics of the labelled voxels, and `training_images` each image's quantiles.
    """
    quantiles, compared = compute_quantiles(channel), []
    for training in training_images:
        if np.abs(_compute_range_offsets(quantiles, training)).max() <= RANGE_TOLERANCE:
            return None
        compared.append(training)
    if 2 * sum(_is_shifted(quantiles, training) for training in compared) > len(compared):
        low, high = np.median(compared, axis=0)[RANGE_INDICES]
        return f"is offset from the training images, which mostly span {low:g} to {high:g}"
    minimum, maximum = float(channel.min()), float(channel.max())
    mismatch = _compare_with_foreground(minimum, maximum, quantiles, foreground)
    mismatch = mismatch or find_hounsfield_mismatch(channel, maximum - minimum, foreground)
    return mismatch or find_mr_for_ct(channel, foreground, compared)


def replace_nonfinite_values(voxels: np.ndarray, context: ModelContext) -> list[str]:
    """Replace NaN and infinite values in place, and return a note for each channel that had any."""
    notes = []
    for index, (channel, name) in enumerate(zip(voxels, context.channel_names, strict=True)):
        with np.errstate(over="ignore", invalid="ignore"):
            if np.isfinite(channel.sum()):  # one pass, and no mask of the scan's size
                continue
        is_finite = np.isfinite(channel)
        if count := channel.size - np.count_nonzero(is_finite):
            if count == channel.size:
                raise UserError(f"Channel {index} ({name}) has no finite value.")
            # The minimum is air in CT. Otherwise nnU-Net treats 0 as background.
            value = channel.min(where=is_finite, initial=np.inf) if index in get_checked_channels(context) else 0
            channel[~is_finite] = value
            notes.append(f"{count} NaN or infinite voxels of channel {index} were replaced by {value:g}.")
    return notes


def find_intensity_mismatch(
    voxels: np.ndarray, context: ModelContext, training: TrainingIntensities | None
) -> str | None:
    """Describe the first channel that has another scale or modality than the training set, or return None."""
    statistics = context.plans.foreground_intensity_properties_per_channel
    for index, (channel, name) in enumerate(zip(voxels, context.channel_names, strict=True)):
        if not (foreground := statistics.get(str(index), {})).keys() >= STATISTICS:
            continue
        if index in get_checked_channels(context):
            mismatch = find_scale_mismatch(channel, foreground, training.iterate_quantiles(index) if training else ())
        else:
            mismatch = find_ct_for_mr(channel, name, foreground)
        if mismatch:
            return (
                f"Channel {index} ({name}) {mismatch}: it spans {channel.min():g} to {channel.max():g}, and the "
                f"training set's structures {foreground['percentile_00_5']:g} to {foreground['percentile_99_5']:g}."
            )
    return None


def check_intensities(voxels: np.ndarray, context: ModelContext, training: TrainingIntensities) -> None:
    """Raise UserError if a channel has another scale or modality than the training set."""
    if mismatch := find_intensity_mismatch(voxels, context, training):
        raise UserError(
            f"{mismatch} Check that the scan is of the model's modality, and convert it to the training set's unit. "
            "If its values are correct, pass `check_intensities=False`."
        )
