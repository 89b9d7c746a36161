"""The exact distance from each True element of one array to the nearest of another.

Lengths come from integer offsets, so that a distance of exactly the NSD tolerance is not rounded past it.
"""

import itertools
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

# A KD-tree query for a distant point costs as much as this many voxels of a distance transform.
TREE_QUERY_COST = 100
MIN_LEAF_SIZE = 32
MAX_OFFSET, OFFSET_COUNT, OFFSETS_PER_STEP = 8, 128, 8  # of the neighborhood that is searched before a tree is built


def _compute_lengths(offsets: Iterable[np.ndarray], spacing: Iterable[float]) -> np.ndarray:
    """`offsets` has an array for each axis."""
    return np.asarray(np.sqrt(sum((offset * step) ** 2 for offset, step in zip(offsets, spacing, strict=True))))


@lru_cache(maxsize=64)
def _get_nearest_offsets(spacing: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the shortest non-zero offsets as rows, by ascending length, and those lengths."""
    offsets = np.indices([2 * MAX_OFFSET + 1] * len(spacing)).reshape(len(spacing), -1) - MAX_OFFSET
    lengths = _compute_lengths(offsets, spacing)
    order = np.argsort(lengths, kind="stable")[1 : OFFSET_COUNT + 1]
    order = order[lengths[order] <= MAX_OFFSET * min(spacing)]  # beyond that, the cube lacks some shorter offsets
    return offsets.T[order], lengths[order]


def _search_by_transform(source: np.ndarray, target: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    nearest = np.empty((target.ndim, *target.shape), np.int32)
    # SciPy's innermost loop runs along the first axis, so with the axes reversed it stays in the cache.
    distance_transform_edt(~target.T, spacing[::-1], False, True, indices=np.moveaxis(nearest.T, -1, 0))
    distances, start = np.empty(np.count_nonzero(source)), 0
    for index, plane in enumerate(source):  # plane by plane, because a noisy mask has an element at most voxels
        coordinates, flat_indices = (index, *np.nonzero(plane)), np.flatnonzero(plane)
        offsets = (
            own - axis[index].ravel()[flat_indices] for own, axis in zip(coordinates, nearest[::-1], strict=True)
        )
        distances[start : (start := start + len(flat_indices))] = _compute_lengths(offsets, spacing)
    return distances


def _search_by_tree(query_indices: np.ndarray, target: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    queries, points = (
        np.column_stack(np.unravel_index(flat_indices, target.shape))
        for flat_indices in (query_indices, np.flatnonzero(target))
    )
    leaf_size = max(len(points) // len(queries), MIN_LEAF_SIZE)  # few queries do not repay a deep tree
    tree = KDTree(points * spacing, leafsize=leaf_size, balanced_tree=False, compact_nodes=False)
    return _compute_lengths((queries - points[tree.query(queries * spacing)[1]]).T, spacing)


def _search_neighborhoods(source: np.ndarray, target: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Try the shortest offsets in turn, and leave the elements that none of them resolves to a tree."""
    offsets, lengths = _get_nearest_offsets(tuple(spacing))
    padding = [(margin, margin) for margin in np.abs(offsets).max(axis=0)]
    source, target = (np.pad(np.ascontiguousarray(array), padding) for array in (source, target))
    elements, flat_target, flat_offsets = np.flatnonzero(source), target.ravel(), offsets @ target.strides
    distances, pending = np.zeros(len(elements)), np.flatnonzero(~flat_target[elements])
    for step in map(list, itertools.batched(range(len(offsets)), OFFSETS_PER_STEP)):
        if not len(pending):
            break
        query_indices = elements[pending]
        is_hit = np.stack([flat_target.take(query_indices + offset) for offset in flat_offsets[step]])
        is_resolved = is_hit.any(axis=0)
        distances[pending[is_resolved]] = lengths[step][is_hit[:, is_resolved].argmax(axis=0)]
        pending = pending[~is_resolved]
    if len(pending):
        distances[pending] = _search_by_tree(elements[pending], target, spacing)
    return distances


def compute_nearest_distances(source: np.ndarray, target: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return the distance to the boolean array `target`, which is not empty, of each element of `source` in C order."""
    # An estimate: only scattered false positives give one surface many more elements than the other.
    distant_count = np.count_nonzero(source) - np.count_nonzero(target)
    search = _search_by_transform if distant_count * TREE_QUERY_COST > target.size else _search_neighborhoods
    return search(source, target, spacing)
