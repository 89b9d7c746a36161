"""Distances between two surfaces, as DeepMind's surface-distance defines them.

A surface element sits at each corner between voxels that are not all inside or all outside. Its area is that of the
marching-cubes triangles there.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from surface_distance import lookup_tables

from nnunetv2_msr.evaluation.nearest import compute_nearest_distances

SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class DirectedDistances:
    """The area of each element of one surface, and its distance to the other surface."""

    distances_mm: np.ndarray
    areas: np.ndarray

    def compute_mean_mm(self) -> float:
        return float(np.average(self.distances_mm, weights=self.areas))

    def compute_percentile_mm(self, percent: float) -> float:
        """Only the distances above a lower bound, which a sample suggests, are sorted. The others count as one."""
        sample = self.distances_mm[:: len(self.distances_mm) // SAMPLE_SIZE + 1]
        bound = np.percentile(sample, max(percent - 10, 0), method="inverted_cdf")
        is_above = self.distances_mm > bound
        distances = np.append(self.distances_mm[is_above], bound)
        areas = np.append(self.areas[is_above], self.areas.sum(where=~is_above))
        if (percentile := np.percentile(distances, percent, weights=areas, method="inverted_cdf")) == bound > 0:
            percentile = np.percentile(self.distances_mm, percent, weights=self.areas, method="inverted_cdf")
        return float(percentile)

    def compute_area_within(self, tolerance_mm: float) -> float:
        return float(self.areas[self.distances_mm <= tolerance_mm].sum())


@lru_cache(maxsize=64)
def _get_area_table(spacing_mm: tuple[float, ...]) -> np.ndarray:
    if len(spacing_mm) == 2:
        return lookup_tables.create_table_neighbour_code_to_contour_length(spacing_mm)
    return lookup_tables.create_table_neighbour_code_to_surface_area(spacing_mm)


def _compute_corner_codes(mask: np.ndarray) -> np.ndarray:
    """Encode the voxels around each corner as bits, with the first voxel as the most significant."""
    codes = np.pad(mask, 1).view(np.uint8)
    for axis in reversed(range(mask.ndim)):
        leading_axes = (slice(None),) * axis
        codes = (
            codes[(*leading_axes, slice(-1))] * np.uint8(2 ** (2 ** (mask.ndim - 1 - axis)))
            | codes[(*leading_axes, slice(1, None))]
        )
    return codes


def compute_surface_distances(
    first: np.ndarray, second: np.ndarray, spacing_mm: tuple[float, ...]
) -> tuple[DirectedDistances, DirectedDistances]:
    """Compute the distances from each of two boolean masks to the other. Neither may be empty."""
    codes = [_compute_corner_codes(np.ascontiguousarray(mask)) for mask in (first, second)]
    surfaces = [(code != 0) & (code != 2 ** (2**first.ndim) - 1) for code in codes]
    areas, spacing = _get_area_table(spacing_mm), np.array(spacing_mm)
    forward, backward = (
        DirectedDistances(
            compute_nearest_distances(surfaces[index], surfaces[1 - index], spacing),
            areas[codes[index][surfaces[index]]],
        )
        for index in (0, 1)
    )
    return forward, backward
