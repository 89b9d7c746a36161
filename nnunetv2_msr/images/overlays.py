"""Figures of a mask on its scan."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nnunetv2_msr.images.cases import has_rgb_names
from nnunetv2_msr.images.formats.raster import RasterScan
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.images.slices import get_label_colors, reorient_for_viewing, select_views, select_window

MAX_LEGEND_ENTRIES = 18
MAX_DRAWN_SIZE = 2048  # pixels; a larger slice is subsampled


def read_overlay_image(scans: Sequence[Scan], channel_names: Sequence[str]) -> np.ndarray:
    """Return the RGB channels of a color image as 3, z, y, x, or else the first channel as z, y, x."""
    first, is_rgb = scans[0], has_rgb_names(channel_names)
    voxels = first.read()
    if is_rgb and len(scans) == 3:
        return np.stack(
            [voxels[0], *(scan.read_on(first, trust_headers=not first.grid.is_2d)[0] for scan in scans[1:])]
        )
    is_color = len(voxels) in (3, 4) and (is_rgb or isinstance(first, RasterScan)) and (voxels[:3] != voxels[0]).any()
    return voxels[:3] if is_color else voxels[0]


def draw_slice(axes: Axes, image: np.ndarray, mask: np.ndarray, spacing: Sequence[float], focus: np.ndarray) -> None:
    """Draw `mask` on `image`, which is y, x or 3, y, x.

    The gray window spans the labeled voxels of `focus` and the tissue around them.
    """
    step, is_8_bit = max(mask.shape) // MAX_DRAWN_SIZE + 1, image.dtype == np.uint8
    image, mask, focus = (array[..., ::step, ::step] for array in (image, mask, focus))
    image, aspect = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0), spacing[0] / spacing[1]
    low, high = select_window(image, focus)
    if image.ndim == 2:
        axes.imshow(image, cmap="gray", vmin=low, vmax=high, aspect=aspect)
    else:  # one scale for all channels keeps the hues
        axes.imshow(np.moveaxis(image / (255 if is_8_bit else high or 1), 0, -1).clip(0, 1), aspect=aspect)
    colors = get_label_colors(mask)
    colors[..., 3] = 0.45 * (mask > 0)
    axes.imshow(colors, interpolation="nearest", aspect=aspect)
    axes.set_axis_off()


def add_legend(figure: Figure, labels: Sequence[int], names: Mapping[int, str]) -> None:
    shown = [label for label in labels if label][:MAX_LEGEND_ENTRIES]
    handles = [Patch(color=color) for color in get_label_colors(np.array(shown))]
    texts = [names.get(label, str(label)) for label in shown]
    for text in figure.legend(handles, texts, loc="outside right center", frameon=False, fontsize=8).get_texts():
        text.set_parse_math(False)


def save_overlay(image: np.ndarray, mask: np.ndarray, grid: Grid, names: Mapping[int, str], file: Path) -> None:
    """Save the slice with the most labeled voxels along each axis. `image` is from `read_overlay_image`."""
    (image, mask), spacing = reorient_for_viewing((image, mask), grid)
    views = select_views(image, mask, spacing)
    figure = Figure(figsize=(4 * len(views) + 1.5, 4), layout="constrained")
    visible: set[int] = set()
    for axes, (pixels, labels, steps) in zip(figure.subplots(1, len(views), squeeze=False)[0], views, strict=True):
        draw_slice(axes, pixels, labels, steps, labels)
        visible.update(np.unique(labels).tolist())
    add_legend(figure, sorted(visible), names)
    figure.savefig(file, dpi=100)
