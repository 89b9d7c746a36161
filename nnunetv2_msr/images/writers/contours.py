"""Traces the outlines of a binary image along its pixel edges."""

import numpy as np
from scipy import ndimage

EAST, SOUTH, WEST, NORTH = range(4)  # clockwise, with rows running down


def _find_edges(padded: np.ndarray) -> np.ndarray:
    """Return, by row, column and direction, whether an edge with the foreground on its right leaves a pixel corner."""
    north_west, north_east, south_west, south_east = padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]
    pairs = (south_east, north_east), (south_west, south_east), (north_west, south_west), (north_east, north_west)
    return np.stack([right & ~left for right, left in pairs], axis=-1)


def _add_keyholes(edges: np.ndarray, padded: np.ndarray) -> None:
    """Join each hole to the next boundary above it with a channel of zero width."""
    components = ndimage.label(~padded, np.ones((3, 3)))[0]
    for number, (rows, columns) in enumerate(ndimage.find_objects(components)[1:], 2):  # the first is the exterior
        row, column = rows.start - 1, columns.start + int((components[rows.start, columns] == number).argmax()) - 1
        while padded[row, column] and padded[row, column + 1]:
            edges[row, column, NORTH] = edges[row - 1, column, SOUTH] = True
            row -= 1


def trace_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Return one polygon of (column, row) vertices for each 4-connected component of the boolean `mask`.

    Holes are keyholes (PS3.3 C.8.8.6.3), so the union of the polygons and their exclusive or both equal `mask`.
    """
    edges = _find_edges(padded := np.pad(mask, 1))
    _add_keyholes(edges, padded)
    corner_steps, corner_edges = np.array([1, edges.shape[1], -1, -edges.shape[1]]), edges.reshape(-1, 4)
    indices = np.flatnonzero(edges)
    corners, directions = np.divmod(indices, 4)
    ends = corners + corner_steps[directions]
    candidates = (directions[:, None] + [1, 0, -1]) % 4  # a right turn first, which separates diagonal neighbors
    next_directions = candidates[np.arange(len(ends)), corner_edges[ends[:, None], candidates].argmax(axis=1)]
    successors = np.searchsorted(indices, 4 * ends + next_directions).tolist()
    vertices, is_turn = np.stack(np.divmod(ends, edges.shape[1])[::-1], axis=1) - 0.5, next_directions != directions
    contours = []
    for index in range(len(successors)):
        cycle = []
        while (successor := successors[index]) >= 0:
            cycle.append(index)
            successors[index], index = -1, successor
        if cycle:
            contours.append(vertices[cycle][is_turn[cycle]])
    return contours
