"""Bounding boxes of labels, so that each structure is scored on a crop."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

Box = tuple[slice, ...]
CHUNK_VOXEL_COUNT = 2**20


def _find_run_ends(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat index and the label of both ends of each foreground run along the last axis."""
    flat, width = chunk.ravel(), chunk.shape[-1]
    changes, row_starts = np.flatnonzero(flat[1:] != flat[:-1]), np.arange(0, flat.size, width)
    indices = np.concatenate([changes, changes + 1, row_starts, row_starts + width - 1])
    indices = indices[flat[indices] > 0]
    return indices, flat[indices]


def find_label_boxes(mask: np.ndarray) -> dict[int, Box]:
    """Return the bounding box of each label in `mask`. Only the ends of runs are visited, as they span the box."""
    if not mask.size:
        return {}
    starts, lasts = (np.full((mask.ndim, int(mask.max()) + 1), value) for value in (max(mask.shape), -1))
    step = max(CHUNK_VOXEL_COUNT // mask[0].size, 1)
    for offset in range(0, len(mask), step):
        indices, labels = _find_run_ends(mask[offset : offset + step])
        for axis, coordinates in enumerate(np.unravel_index(indices + offset * mask[0].size, mask.shape)):
            np.minimum.at(starts[axis], labels, coordinates)
            np.maximum.at(lasts[axis], labels, coordinates)
    return {
        label: tuple(map(slice, starts[:, label].tolist(), (lasts[:, label] + 1).tolist()))
        for label in np.flatnonzero(lasts[0] >= 0).tolist()
    }


def _merge_boxes(boxes: Sequence[Box]) -> Box:
    """Return the box around `boxes`. It is empty if there are none."""
    return tuple(
        slice(min(extent.start for extent in axis), max(extent.stop for extent in axis))
        for axis in zip(*boxes or [(slice(0, 0),)], strict=True)
    )


def select_values(mask: np.ndarray, values: Sequence[int]) -> np.ndarray:
    return mask == values[0] if len(values) == 1 else np.isin(mask, values)


def crop_structure(
    masks: Sequence[np.ndarray], boxes: Sequence[Mapping[int, Box]], values: Sequence[Sequence[int]]
) -> Iterator[np.ndarray]:
    """Yield each mask's `values` as a binary mask, cropped to one box. `boxes` has each mask's `find_label_boxes`."""
    box = _merge_boxes(
        [own[value] for own, selected in zip(boxes, values, strict=True) for value in selected if value in own]
    )
    return (select_values(mask[box], selected) for mask, selected in zip(masks, values, strict=True))
