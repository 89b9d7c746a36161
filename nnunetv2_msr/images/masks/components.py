"""Measures connected components, and keeps the largest as nnU-Net does, for many structures in one pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import cc3d
import numpy as np

from nnunetv2_msr.images.masks.labels import MAX_LABEL


def _iterate_step_tables(steps: Sequence[Any]) -> Iterator[np.ndarray]:
    """Yield a lookup table from label to step number for each run of consecutive steps that share no label."""
    table = np.zeros(MAX_LABEL + 1, np.min_scalar_type(len(steps)))
    for number, step in enumerate(steps, 1):
        values = np.hstack(step if isinstance(step, list) else [step])
        if table[values].any():
            yield table
            table = np.zeros_like(table)
        table[values] = number
    if steps:
        yield table


def _find_components(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return where `numbers` is positive, the component of each such voxel, and each component's size and number."""
    is_selected = numbers > 0
    components = cc3d.connected_components(numbers)[is_selected]
    sizes = np.bincount(components)
    component_numbers = np.zeros(len(sizes), int)
    component_numbers[components] = numbers[is_selected]
    return is_selected, components, sizes, component_numbers


def keep_largest_components(mask: np.ndarray, steps: Sequence[Any]) -> np.ndarray:
    """Return a copy of `mask` with only the largest component of each step, or all that tie.

    A step is a label, a region, or a list of those that count as one.
    """
    mask = mask.copy()
    for table in _iterate_step_tables(steps):
        is_selected, components, sizes, component_steps = _find_components(table[mask])
        max_sizes = np.zeros(len(steps) + 1, int)
        np.maximum.at(max_sizes, component_steps, sizes)
        mask[is_selected] *= (sizes == max_sizes[component_steps])[components]
    return mask


def measure_components(mask: np.ndarray, structures: Sequence[Any]) -> list[np.ndarray]:
    """Return the sizes of the components of each label or region."""
    sizes, numbers = [], []
    for table in _iterate_step_tables(structures):
        _, _, step_sizes, step_numbers = _find_components(table[mask])
        sizes.append(step_sizes)
        numbers.append(step_numbers)
    all_sizes, all_numbers = np.concatenate(sizes), np.concatenate(numbers)
    return [all_sizes[all_numbers == number] for number in range(1, len(structures) + 1)]
