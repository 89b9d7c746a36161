"""Tells a change of slice spacing, as in a head CT of two thicknesses, from a missing slice."""

from itertools import groupby, pairwise

import numpy as np

POSITION_TOLERANCE = 0.2  # in steps: rounded positions stay below it, and one missing slice always exceeds it
STEP_TOLERANCE = 0.1  # relative
MIN_RUN_LENGTH = 3  # in steps: two equal long steps may be two missing slices


def is_evenly_spaced(depths: np.ndarray) -> bool:
    even_depths: np.ndarray = np.linspace(float(depths[0]), float(depths[-1]), len(depths))
    deviations = depths - even_depths
    return bool(np.abs(deviations).max() <= POSITION_TOLERANCE * np.diff(depths).mean())


def find_runs(steps: np.ndarray) -> list[range]:
    """Return the index ranges of at least MIN_RUN_LENGTH equal steps."""
    starts = [0]
    for index, step in enumerate(steps):
        if abs(step - steps[starts[-1]]) > STEP_TOLERANCE * min(step, steps[starts[-1]]):
            starts.append(index)
    return [range(start, stop) for start, stop in pairwise([*starts, len(steps)]) if stop - start >= MIN_RUN_LENGTH]


def _compute_step_limits(steps: np.ndarray, is_numbered: bool) -> np.ndarray:
    """Return the maximum of each step.

    One outside a run must be the only one at the boundary of a run, and too short to hide a slice.
    """
    limits = np.zeros(len(steps))
    runs = find_runs(steps)
    for run in runs:
        limits[run] = np.inf
    for index in np.flatnonzero(limits == 0).tolist():
        adjacent = [np.median(steps[run]) for run in runs if index in (run.start - 1, run.stop)]
        if len(adjacent) == (index > 0) + (index < len(steps) - 1) > 0:
            # Abutting slabs are the mean step apart, and a missing slice adds at least the smaller step.
            limit = max(*adjacent, np.mean(adjacent) + 0.4 * min(adjacent)) if is_numbered else np.mean(adjacent)
            limits[index] = limit + STEP_TOLERANCE * min(adjacent)
    return limits


def find_gap(depths: np.ndarray, thicknesses: np.ndarray, numbers: np.ndarray) -> int | None:
    """Return the index of a step that may hide a missing slice, in a stack that is not evenly spaced.

    The stack must consist of evenly spaced runs, even if `numbers` are consecutive: anonymizers renumber slices.
    If `numbers` do not follow the depths, `thicknesses` must cover every step. Unknown values are NaN.
    """
    steps, number_steps = np.diff(depths), np.diff(numbers)
    is_monotonic = bool((number_steps > 0).all() or (number_steps < 0).all())
    if is_monotonic and np.abs(number_steps).max() > 1:
        return int(np.argmax(steps * (np.abs(number_steps) > 1)))
    is_suspect = steps > _compute_step_limits(steps, is_monotonic)
    if not is_monotonic:
        coverage = (thicknesses[:-1] + thicknesses[1:]) / 2
        multiples = steps / steps.min()
        if np.abs(multiples - multiples.round()).max() < POSITION_TOLERANCE:  # as after losses from an even stack
            coverage = np.nan_to_num(coverage, nan=steps.min())
        is_suspect |= steps > (1 + STEP_TOLERANCE) * coverage
    if np.ptp(thicknesses) > 0 or not is_monotonic:
        # Slices of one thickness have one spacing.
        for _, section in groupby(range(len(depths)), lambda index: round(thicknesses[index], 2)):
            if indices := list(section)[:-1]:
                is_suspect[indices] |= steps[indices] > 1.5 * np.quantile(steps[indices], 0.5, method="lower")
    return int(np.argmax(steps * is_suspect)) if is_suspect.any() else None
