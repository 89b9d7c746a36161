"""Draws the reference and every model's mask side by side, on one slice of a case."""

import logging
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.boxes import find_label_boxes
from nnunetv2_msr.evaluation.mask_labels import Values
from nnunetv2_msr.images.overlays import add_legend, draw_slice, read_overlay_image
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.images.slices import reorient_for_viewing
from nnunetv2_msr.report.comparison import Comparison, Entry
from nnunetv2_msr.report.figures import CaptionedFigure

log = logging.getLogger(__name__)
MAX_PANELS_PER_ROW = 5
PANEL_INCHES, LEGEND_INCHES, TITLE_INCHES = 1.9, 1.4, 0.45
TITLE_CHARACTERS = 26
CROP_MARGIN = 0.4  # of the labels' extent, on each side


class LabelMap(NamedTuple):
    """A mask in the viewing orientation. A structure has the same number in all masks of a comparison."""

    codes: np.ndarray
    numbers: np.ndarray  # the structure number of each code, or 0

    def get_slice(self, axis: int, index: int) -> np.ndarray:
        return self.numbers[np.moveaxis(self.codes, axis, 0)[index]]

    def find_largest_slice(self, axis: int) -> int | None:
        areas = [np.count_nonzero(self.get_slice(axis, index)) for index in range(self.codes.shape[axis])]
        return int(np.argmax(areas)) if any(areas) else None


class CaseMasks(NamedTuple):
    reference: LabelMap
    predicted: LabelMap
    spacing: list[float]
    target: Scan


def _create_label_map(mask: np.ndarray, codes: Sequence[Values], numbers: Sequence[int]) -> LabelMap:
    """Give each structure's `codes` its number. Subregions win."""
    table = np.zeros(int(mask.max()) + 1, np.min_scalar_type(max(numbers)))
    for values, number in sorted(zip(codes, numbers, strict=True), key=lambda item: -len(item[0])):
        table[[value for value in values if value < len(table)]] = number
    return LabelMap(mask, table)


def _read_masks(comparison: Comparison, entry: Entry, case: str) -> CaseMasks:
    arrays = (pair := entry.open_pair(case)).read_arrays(entry.matching)
    numbers = [comparison.structures.index(one.name) + 1 for one in entry.matching.structures]
    masks, spacing = reorient_for_viewing(arrays.masks, pair.target.grid)
    sides = zip(masks, zip(*arrays.codes, strict=True), strict=True)
    reference, predicted = (_create_label_map(mask, codes, numbers) for mask, codes in sides)
    return CaseMasks(reference, predicted, spacing, pair.target)


def _read_image(comparison: Comparison, case: str, target: Scan) -> np.ndarray | None:
    """Return the case's image on the grid of `target`, in the viewing orientation."""
    try:
        if not (case_image := comparison.open_image(case)):
            return None
        first = case_image[0][0]
        is_reoriented = first.grid.orientation != target.grid.orientation
        if first.grid.is_2d and not is_reoriented and first.grid.shape == target.grid.shape:  # it may be in color
            voxels = read_overlay_image(*case_image)
        else:
            voxels = first.read_on(target, trust_headers=is_reoriented)[0]
    except UserError as error:
        log.warning("The masks of %s are drawn without its image: %s", case, error)
        return None
    return reorient_for_viewing([voxels], target.grid)[0][0]


def _find_crop(masks: Sequence[np.ndarray], spacing: Sequence[float]) -> tuple[slice, ...]:
    """Return the square around all labels of the 2D `masks`, as far as it lies in the image."""
    if not (box := find_label_boxes(np.any(masks, axis=0).view(np.uint8)).get(1)):
        return (slice(None),) * 2
    radius = (0.5 + CROP_MARGIN) * max((axis.stop - axis.start) * step for axis, step in zip(box, spacing, strict=True))
    centers = [(axis.start + axis.stop) / 2 for axis in box]
    return tuple(
        slice(max(math.floor(center - radius / step), 0), math.ceil(center + radius / step))
        for center, step in zip(centers, spacing, strict=True)
    )


def _draw_panels(
    image: np.ndarray, panels: Sequence[tuple[str, np.ndarray]], spacing: Sequence[float], structures: Sequence[str]
) -> Figure:
    rows, columns = _find_crop([mask for _, mask in panels], spacing)
    row_count = math.ceil(len(panels) / MAX_PANELS_PER_ROW)
    column_count = math.ceil(len(panels) / row_count)
    size = column_count * PANEL_INCHES + LEGEND_INCHES, row_count * (PANEL_INCHES + TITLE_INCHES)
    figure = Figure(figsize=size, layout="constrained")
    for index, (title, mask) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        draw_slice(axes, image[..., rows, columns], mask[rows, columns], spacing, panels[0][1][rows, columns])
        axes.set_title(title, fontsize=9)
    add_legend(figure, np.unique([mask for _, mask in panels]).tolist(), dict(enumerate(structures, 1)))
    return figure


def _draw_case(comparison: Comparison, case: str, dice: pd.Series) -> Figure:
    """`dice` has the case's score of each entry to draw. Only one entry's volumes are in memory beside the first's."""
    entries = [entry for entry in comparison.ranked_entries if entry.name in dice]
    widest = max(entries, key=lambda entry: len(entry.matching.structures))
    first = _read_masks(comparison, widest, case)
    shape, spacing = first.reference.codes.shape, first.spacing
    # Slice along the low-resolution axis, or else along the shortest one.
    axis = int(np.argmax(spacing) if max(spacing) > 1.5 * min(spacing) and min(shape) > 1 else np.argmin(shape))
    if (slice_index := first.reference.find_largest_slice(axis)) is None:
        slice_index = first.predicted.find_largest_slice(axis) or 0
    panels = [("Reference", first.reference.get_slice(axis, slice_index))]
    for entry in entries:
        predicted = (first if entry is widest else _read_masks(comparison, entry, case)).predicted
        if predicted.codes.shape == shape:  # masks that name their structures may each be cropped
            score = "" if math.isnan(dice[entry.name]) else f"\nDice {dice[entry.name]:.3f}"
            panels.append((textwrap.fill(entry.name, TITLE_CHARACTERS) + score, predicted.get_slice(axis, slice_index)))
    voxels = _read_image(comparison, case, first.target)
    image = np.zeros(panels[0][1].shape) if voxels is None else voxels.take(slice_index, axis - 3)
    return _draw_panels(image, panels, np.delete(spacing, axis).tolist(), comparison.structures)


def draw_overlays(comparison: Comparison) -> Iterator[CaptionedFigure]:
    """Draw the best, the median and the worst case by the mean over the entries, so that the choice favors none."""
    entries = [entry for entry in comparison.entries if not entry.is_ablation] or comparison.entries
    dice = pd.DataFrame(
        {one.name: comparison.shared_scores[one.name].groupby("case")["dice"].mean() for one in entries}
    )
    means = dice.mean(axis=1).dropna().sort_values(ascending=False, kind="stable")
    ranks = {len(means) // 2: "Median", len(means) - 1: "Worst", 0: "Best"} if len(means) else {}
    for index in sorted(ranks):
        case = means.index[index]
        caption = (
            f"{ranks[index]} case by the models' mean: {case}, Dice {means.iloc[index]:.3f}. Dice is of the whole case."
        )
        yield CaptionedFigure(_draw_case(comparison, case, dice.loc[case]), caption)
