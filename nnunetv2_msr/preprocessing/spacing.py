"""Converts a scan's spacing to the unit of the plans, and checks its size after resampling."""

import math
from collections.abc import Sequence

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.nifti import MM_PER_UNIT
from nnunetv2_msr.images.grid import Grid, check_size
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.preprocessing.formats import FLAT_SPACING_RATIO, RASTER_READER

MAX_SPACING_RATIO = 100


def _select_unit_factor(grid: Grid, spacing: np.ndarray, context: ModelContext, name: str) -> float:
    """Return the factor from the header's unit to the plans'. Only SimpleITK converts to mm, and only for NIfTI."""
    reader, is_nifti = context.reader_name, ".nii" in context.dataset["file_ending"].lower()
    # Besides mm, NIfTI has only meters and microns.
    is_converted = is_nifti and (reader.startswith("SimpleITK") or grid.mm_per_unit not in MM_PER_UNIT.values())
    if grid.mm_per_unit == 1 or is_converted:
        return grid.mm_per_unit
    plans, axes = context.plans, slice(int(grid.is_2d), None)
    trained_spacing = np.array(plans.original_median_spacing_after_transp)
    trained_extent, extent = trained_spacing * plans.original_median_shape_after_transp, spacing * grid.shape
    ratios = (spacing.min() / trained_spacing.min(), extent[axes].max() / trained_extent[axes].max())
    factors = {min((grid.mm_per_unit, 1.0), key=lambda factor: abs(math.log(ratio * factor))) for ratio in ratios}
    if len(factors) > 1:
        raise UserError(
            f"{name} has a length unit of {grid.mm_per_unit:g} mm. This model does not record whether its spacing of "
            f"{trained_spacing[::-1].round(6).tolist()} is in that unit or in mm, and the scan's size fits neither. "
            "Save the scan with the voxel size in the training set's unit."
        )
    return factors.pop()


def convert_spacing(grid: Grid, context: ModelContext, name: str = "The image") -> list[float]:
    """Return the spacing of `grid` in its stored axis order, and in the unit of the plans."""
    trained_spacing = context.plans.original_median_spacing_after_transp
    if grid.spacing is None and not grid.is_2d and not np.allclose(trained_spacing, 1):  # nnU-Net's readers assume 1
        raise UserError(
            f"{name} states no voxel size, and the model was trained at {np.round(trained_spacing, 6).tolist()} "
            "(z, y, x). State it in the header or, for a TIFF, in a JSON file of the same name: "
            '{"spacing": [z, y, x]}.'
        )
    if grid.spacing is None or context.reader_name == RASTER_READER:
        return list(trained_spacing)
    spacing = np.array(grid.spacing)
    if grid.is_2d:
        spacing[0] = FLAT_SPACING_RATIO * spacing[1:].max()
    return (spacing * _select_unit_factor(grid, spacing, context, name)).tolist()


def count_network_voxels(shape: Sequence[int], spacing: Sequence[float], context: ModelContext, name: str) -> int:
    """Return the voxel count after resampling. Raise UserError if it exceeds the limit or `spacing` is implausible."""
    transposed_spacing = context.transpose_axes(spacing)
    ratios = np.divide(transposed_spacing, context.get_network_spacing(transposed_spacing))
    resampled_shape = tuple(int(size) for size in np.round(ratios * context.transpose_axes(shape)))
    if min(resampled_shape) < 1 or not 1 / MAX_SPACING_RATIO < ratios.min() <= ratios.max() < MAX_SPACING_RATIO:
        raise UserError(
            f"{name} has voxels of {np.round(spacing[::-1], 6).tolist()}, and the model works at "
            f"{np.round(context.configuration.spacing[::-1], 6).tolist()}. Check the voxel size and its unit."
        )
    check_size(resampled_shape, len(context.channel_names), f"At the model's spacing, {name}")
    return math.prod(resampled_shape)
