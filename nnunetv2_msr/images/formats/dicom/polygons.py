"""Rasterizes the contours of one plane by the even-odd rule, which covers nested, XOR and keyhole contours."""

from collections.abc import Sequence

import numpy as np

PIXEL_CENTER_TOLERANCE = 0.03  # in pixels


def _expand_ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each `i` and each `k` in `range(counts[i])`, return `i` and `k`."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


def fill_polygons(polygons: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """Return the mask of the pixel centers inside `polygons`, whose vertices are (column, row) indices."""
    starts = np.concatenate(polygons)
    stops = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    # Tools that trace a mask put every vertex on the center of a boundary pixel, which belongs to the mask.
    if is_traced := np.abs(starts - starts.round()).max() < PIXEL_CENTER_TOLERANCE:
        starts, stops = starts.round(), stops.round()
    vectors = stops - starts
    first_rows, stop_rows = np.ceil(np.sort([starts[:, 1], stops[:, 1]], axis=0)).clip(0, shape[0]).astype(int)
    edges, offsets = _expand_ranges(stop_rows - first_rows)
    rows = first_rows[edges] + offsets
    columns = starts[edges, 0] + (rows - starts[edges, 1]) * vectors[edges, 0] / vectors[edges, 1]
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(columns.round(6)).clip(0, shape[1]).astype(int)), True)
    mask = np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
    if is_traced:
        counts = np.gcd(*vectors.astype(int).T).clip(min=1)
        edges, offsets = _expand_ranges(counts)
        pixels = (starts[edges] + vectors[edges] // counts[edges, None] * offsets[:, None]).astype(int)
        pixels = pixels[((pixels >= 0) & (pixels < shape[::-1])).all(axis=1)]
        mask[pixels[:, 1], pixels[:, 0]] = True
    return mask
