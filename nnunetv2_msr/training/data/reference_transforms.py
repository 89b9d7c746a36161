"""Crops a batch on the host, and transforms it with torch operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.training.data.cascade import append_previous_stage
from nnunetv2_msr.training.data.cases import CaseReader
from nnunetv2_msr.training.data.intensity import augment_intensity_
from nnunetv2_msr.training.data.sampler import BatchParameters
from nnunetv2_msr.training.data.spatial import OUTSIDE, mirror_, warp
from nnunetv2_msr.training.data.spec import BatchSpec, expand_to_3d
from nnunetv2_msr.training.data.transfer import copy_to_device


class Crops(NamedTuple):
    """The unwarped samples at `patch_size`, then those to be warped at `crop_size`."""

    images: Tensor
    labels: Tensor
    padded_images: Tensor
    padded_labels: Tensor
    parameters: BatchParameters


def read_crops(reader: CaseReader, parameters: BatchParameters, spec: BatchSpec) -> Crops:
    def read_samples(samples: slice, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        cases, corners = parameters.cases[samples], parameters.corners[samples].tolist()
        images = np.zeros((len(cases), spec.channel_count, *expand_to_3d(size)), dtype=np.float32)
        labels = np.full((len(cases), spec.label_channel_count, *expand_to_3d(size)), OUTSIDE, dtype=np.int16)
        for arguments in zip(cases, corners, images, labels, strict=True):
            reader.copy_box(*arguments)
        if len(size) == 2:
            return torch.from_numpy(images[:, :, 0]), torch.from_numpy(labels[:, :, 0])
        return torch.from_numpy(images), torch.from_numpy(labels)

    count = parameters.unwarped_count
    return Crops(
        *read_samples(slice(count), spec.patch_size), *read_samples(slice(count, None), spec.crop_size), parameters
    )


def transform_crops(crops: Crops, spec: BatchSpec, device: torch.device) -> dict[str, Any]:
    parameters, augmentation = crops.parameters, spec.augmentation
    images, labels = copy_to_device(crops.images, device), copy_to_device(crops.labels, device)
    if len(parameters.affines):
        padded_images, padded_labels = (
            copy_to_device(crops.padded_images, device),
            copy_to_device(crops.padded_labels, device),
        )
        warped_images, warped_labels = warp(
            padded_images, padded_labels, copy_to_device(parameters.affines, device), images.shape[2:]
        )
        images, labels = torch.cat([images, warped_images]), torch.cat([labels, warped_labels])
    if augmentation is not None and parameters.intensity is not None:
        augment_intensity_(images, parameters.intensity, seed=parameters.seed, keep_slices=augmentation.in_plane)
        mirror_([images, labels], parameters.flips, augmentation.mirror_axes)
        for channel in augmentation.masked_channels:
            images[:, channel].masked_fill_(labels[:, 0] == OUTSIDE, 0)
    labels = labels.clamp(min=0)
    if spec.is_cascaded:
        images = append_previous_stage(images, labels[:, 1:], spec, parameters.seed)
    return {"data": images, "target": _create_targets(labels[:, :1], spec), "keys": parameters.cases}


def _create_targets(labels: Tensor, spec: BatchSpec) -> Tensor | list[Tensor]:
    if spec.target_sizes is None:
        return _convert_to_regions(labels, spec.regions)
    coarse = [F.interpolate(labels.float(), tuple(size), mode="nearest-exact") for size in spec.target_sizes[1:]]
    return [_convert_to_regions(level.to(labels.dtype), spec.regions) for level in (labels, *coarse)]


def _convert_to_regions(labels: Tensor, regions: list[list[int]]) -> Tensor:
    if not regions:
        return labels
    return torch.cat([torch.stack([labels == label for label in region]).any(dim=0) for region in regions], dim=1)
