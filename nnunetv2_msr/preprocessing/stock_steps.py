"""The steps of nnU-Net's DefaultPreprocessor, as torch operators on any device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.preprocessing.cropping import compute_nonzero_mask, find_bounding_box, find_exterior
from nnunetv2_msr.preprocessing.cubic import resample_cubic
from nnunetv2_msr.preprocessing.label_resampling import resample_labels
from nnunetv2_msr.preprocessing.normalization import MASKED_SCHEME, NORMALIZERS
from nnunetv2_msr.preprocessing.resampling import is_stock_resampling, upload_array

EXTERIOR_LABEL = -1


def has_stock_steps(configuration: dict[str, Any], *, has_labels: bool) -> bool:
    """Return whether `configuration` names only normalizers and resamplers that `run_stock_steps` implements."""
    return (
        set(configuration["normalization_schemes"]) <= NORMALIZERS.keys()
        and is_stock_resampling(configuration, "data", order=3)
        and (not has_labels or is_stock_resampling(configuration, "seg", order=1))
    )


def _crop_and_normalize(
    context: ModelContext, image: Tensor, labels: Tensor | None
) -> tuple[Tensor, Tensor | None, list[list[int]]]:
    """Return views of the non-zero region, modified in place, and its bounding box."""
    schemes, mask = context.configuration.normalization_schemes, compute_nonzero_mask(image)
    is_masked = [
        scheme == MASKED_SCHEME and uses_mask
        for scheme, uses_mask in zip(schemes, context.configuration.use_mask_for_norm, strict=False)
    ]
    bounding_box = find_bounding_box(mask)
    region = tuple(slice(*bounds) for bounds in bounding_box)
    image, exterior = image[:, *region], None
    if labels is not None or any(is_masked):
        exterior = find_exterior(mask[region])
        if labels is not None:
            labels = labels[region]
            labels.masked_fill_(exterior.logical_and_(labels == 0), EXTERIOR_LABEL)
    for index, channel in enumerate(image):
        foreground = context.plans.foreground_intensity_properties_per_channel[str(index)]
        NORMALIZERS[schemes[index]](channel, foreground, exterior if is_masked[index] else None)
    return image, labels, bounding_box


def run_stock_steps(
    context: ModelContext, voxels: np.ndarray, labels: np.ndarray | None, spacing: Sequence[float], device: torch.device
) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
    """Transpose, crop, normalize and resample a case, and return its image, labels and cropping properties.

    Args:
        context: A model for which `has_stock_steps` is true.
        voxels: The channels (channels, z, y, x) in the reader's axis order. On the CPU they may be overwritten.
        labels: A label map (z, y, x) of non-negative integers. Its result has -1 for background outside the scan.
        spacing: The spacing of `voxels`.
        device: Where the steps run, and the results are.
    """
    order, label_map = context.plans.transpose_forward, None
    image = upload_array(voxels, device, torch.float32).permute(0, *(axis + 1 for axis in order))
    if labels is not None:
        dtype = np.min_scalar_type(-1 - int(labels.max(initial=0)))  # the smallest signed one
        label_map = upload_array(labels.astype(dtype), device).permute(order)
    properties: dict[str, Any] = {"shape_before_cropping": tuple(image.shape[1:])}
    image, label_map, properties["bbox_used_for_cropping"] = _crop_and_normalize(context, image, label_map)
    shape = properties["shape_after_cropping_and_before_resampling"] = tuple(image.shape[1:])
    spacing = context.transpose_axes(spacing)
    new_spacing = context.get_network_spacing(spacing)
    new_shape = [round(old / new * size) for old, new, size in zip(spacing, new_spacing, shape, strict=True)]
    if label_map is not None:
        label_map = resample_labels(label_map, new_shape, spacing, new_spacing)
    return resample_cubic(image, new_shape, spacing, new_spacing), label_map, properties
