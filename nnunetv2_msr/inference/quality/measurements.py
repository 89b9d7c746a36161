"""What is measured on a case without its labels. The final validation stores the same values for calibration."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.images.masks.components import measure_components
from nnunetv2_msr.images.masks.labels import count_labels
from nnunetv2_msr.images.masks.surfaces import count_faces, sample_foreground
from nnunetv2_msr.images.slices import select_strides
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.preprocessing.formats import has_2d_images

SAMPLED_VOXELS = 2**15
QUANTILE_LEVELS = np.linspace(0.05, 0.95, 10)
MIN_COMPONENT_FRACTION = 0.05  # of its structure; smaller components are not counted
DIGIT_COUNT = 5


class StructureMeasurements(msgspec.Struct, frozen=True, array_like=True):
    volume: float  # in the unit of the plans
    soft_dice: float  # between the mask and the probabilities
    agreement: float | None  # the Dice between two folds or mirrors; None if there is only one
    peak_probability: float
    component_count: int
    largest_fraction: float  # of the volume, in the largest component
    surface_ratios: list[float]  # the surface that faces along each axis of the mask, divided by the volume


class Measurements(msgspec.Struct, frozen=True):
    structures: list[StructureMeasurements]  # in the order of the model's foreground labels
    voxel_volume: float
    spacing: list[float]  # sorted, because a fingerprint may be of another orientation; a 2D image has two
    extent: list[float]  # of the non-zero region, likewise
    quantiles: list[list[float]]  # of each channel of the network's input
    roughness: list[float]  # of each channel: the mean absolute second difference, in standard deviations


def _round(values: Any) -> Any:
    return np.vectorize(lambda value: float(f"{value:.{DIGIT_COUNT}g}"), otypes=[float])(values).tolist()


def sample_image(image: Tensor) -> Tensor:
    """Return a sample of each channel's voxels, with both neighbors along the last axis, as 3, channels, voxels."""
    planes, rows, columns = select_strides(image.shape[1:], SAMPLED_VOXELS)
    width = image.shape[-1]
    offsets = range(3) if width > 2 else [0] * 3
    views = [image[:, ::planes, ::rows, offset : width - offsets[-1] + offset : columns] for offset in offsets]
    return torch.stack(views).flatten(2)


def _compute_voxel_volume(context: ModelContext, spacing: Sequence[float]) -> float:
    return float(math.prod(spacing[has_2d_images(context) :]))


def _measure_structures(
    context: ModelContext, mask: np.ndarray, counts: np.ndarray | None, sums: np.ndarray, spacing: Sequence[float]
) -> list[StructureMeasurements]:
    structures = [np.atleast_1d(labels) for labels in context.foreground_labels]
    counts = count_labels(mask, max(context.labels.all_labels) + 1) if counts is None else counts
    sample, strides = sample_foreground(mask)
    components = measure_components(sample, context.foreground_labels)
    surfaces, results = count_faces(sample, structures) / np.multiply(spacing, strides), []
    for labels, column, sizes, surface in zip(
        structures, sums.T[-len(structures) :], components, surfaces, strict=True
    ):
        labeled, inside, total, peak, *votes = column.tolist()
        fractions = sizes / (sizes.sum() or 1)
        results.append(
            StructureMeasurements(
                volume=_round(counts[labels].sum() * _compute_voxel_volume(context, spacing)),
                soft_dice=_round(2 * inside / (labeled + total or 1)),
                agreement=_round(votes[0] / votes[1]) if votes and votes[1] else None,
                peak_probability=_round(peak),
                component_count=max(int(np.count_nonzero(fractions >= MIN_COMPONENT_FRACTION)), min(len(sizes), 1)),
                largest_fraction=_round(fractions.max() if len(sizes) else 1),
                surface_ratios=_round(surface / (sizes.sum() or 1)),
            )
        )
    return results


def measure_case(
    context: ModelContext,
    mask: np.ndarray,
    label_counts: np.ndarray | None,
    mask_spacing: Sequence[float],
    properties: dict[str, Any],
    sums: np.ndarray,
    sample: np.ndarray,
) -> Measurements:
    """Combine the values that the device has collected with those of the mask.

    Args:
        context: The model's plans and dataset.json.
        mask: With consecutive label values.
        label_counts: The voxels of each label value in `mask`, if they are known.
        mask_spacing: That of `mask`. With a template, `properties` has another.
        properties: nnU-Net's record of the preprocessing.
        sums: The rows of `SharpnessSums`, followed by the engine's two rows of votes if it has several members.
        sample: From `sample_image`.
    """
    axes = slice(int(has_2d_images(context)), None)
    spacing = context.transpose_axes(properties["spacing"])
    extent = np.ptp(properties["bbox_used_for_cropping"], axis=1) * spacing
    left, center, right = np.nan_to_num(sample.astype(np.float64))
    return Measurements(
        structures=_measure_structures(context, mask, label_counts, sums, mask_spacing),
        voxel_volume=_compute_voxel_volume(context, mask_spacing),
        spacing=_round(sorted(spacing[axes])),
        extent=_round(sorted(extent[axes])),
        quantiles=_round(np.quantile(center, QUANTILE_LEVELS, axis=1).T),
        roughness=_round(np.abs(left + right - 2 * center).mean(1) / np.maximum(center.std(1), 1e-8)),
    )
