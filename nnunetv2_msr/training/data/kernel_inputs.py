"""Packs a batch's parameters, and its crops of cases that are not resident, into one upload for the kernels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.training.data import kernels
from nnunetv2_msr.training.data.arena import IMAGE_ITEM_BYTES, LABEL_ITEM_BYTES, count_volume_bytes, view_volume
from nnunetv2_msr.training.data.cases import CaseReader
from nnunetv2_msr.training.data.intensity import compute_blur_weights, compute_coarse_sizes
from nnunetv2_msr.training.data.sampler import BatchParameters
from nnunetv2_msr.training.data.spec import BatchSpec, expand_to_3d
from nnunetv2_msr.training.data.transfer import allocate_host_bytes


class Step(NamedTuple):
    """One intensity transform of the rows that were chosen for it."""

    name: str  # a field of Intensity
    job_offset: int
    job_count: int
    axis: int  # of the 3D patch, for blur


class KernelInputs(NamedTuple):
    table: Tensor  # int64, in the layout that `kernels` describes, followed by the crops
    steps: list[Step]
    parameters: BatchParameters


def _encode_floats(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).view(np.int32)


def _compute_job_values(name: str, values: np.ndarray, spec: BatchSpec) -> dict[int, np.ndarray]:
    """Return the (jobs, values) of each launch of the transform `name`, by axis."""
    if name == "blur":
        return dict(enumerate(compute_blur_weights(values), start=3 - len(spec.patch_size)))
    if name == "low_resolution":
        keep_slices = spec.augmentation is not None and spec.augmentation.in_plane
        size = expand_to_3d(spec.patch_size)
        coarse = compute_coarse_sizes(size, values, keep_slices=keep_slices)
        return {0: np.stack([coarse, coarse / size, size / coarse], axis=-1).reshape(len(values), -1)}
    return {0: values[:, None]}


def _create_row_and_job_records(parameters: BatchParameters, spec: BatchSpec) -> tuple[np.ndarray, list[Step]]:
    row_count = spec.batch_size * spec.channel_count
    rows = np.zeros((row_count, kernels.ROW_FIELDS.value), dtype=np.int64)
    slots = rows[:, kernels.FINAL_SLOT.value]
    slots[:] = np.arange(row_count)
    for channel in spec.augmentation.masked_channels if spec.augmentation else ():
        rows[channel :: spec.channel_count, kernels.IS_MASKED.value] = 1
    records, steps = [rows], []
    offset = spec.batch_size * kernels.SAMPLE_FIELDS.value + rows.size
    for name, (chosen, values) in (parameters.intensity._asdict() if parameters.intensity else {}).items():
        if not chosen.any():
            continue
        for axis, job_values in _compute_job_values(name, values[chosen], spec).items():
            jobs = np.zeros((len(job_values), kernels.JOB_FIELDS.value), dtype=np.int64)
            jobs[:, kernels.SOURCE_SLOT.value] = slots[chosen]
            if name in ("blur", "low_resolution"):
                slots[chosen] = (slots[chosen] + row_count) % (2 * row_count)
            jobs[:, kernels.DESTINATION_SLOT.value] = slots[chosen]
            jobs[:, kernels.VALUES.value :][:, : job_values.shape[1]] = _encode_floats(job_values)
            records.append(jobs)
            steps.append(Step(name, offset, len(jobs), axis))
            offset += jobs.size
    return np.concatenate(records, axis=None), steps


def _compute_geometry(
    parameters: BatchParameters, spec: BatchSpec, shapes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each sample's (3, 4) affine, and the bounds in its crop of the case's voxels that it reads."""
    warped, first_axis = slice(parameters.unwarped_count, None), 3 - parameters.affines.shape[-1]
    patch_size = np.array(expand_to_3d(spec.patch_size))
    crop_sizes = np.tile(patch_size, (spec.batch_size, 1))
    crop_sizes[warped] = expand_to_3d(spec.crop_size)
    affines = np.tile(np.eye(3, 4), (spec.batch_size, 1, 1))
    affines[warped, first_axis:, first_axis:3] = parameters.affines
    centres = affines[:, :, 3] = (crop_sizes - 1) / 2
    radii = np.abs(affines[:, :, :3]) @ ((patch_size - 1) / 2) + 1  # with a margin for rounding errors
    read_start: np.ndarray = np.floor(centres - radii).astype(np.int64)
    lower = read_start.clip((-parameters.corners).clip(0))
    read_end: np.ndarray = np.ceil(centres + radii).astype(np.int64) + 1
    case_end: np.ndarray = shapes - parameters.corners
    upper = np.min([read_end, case_end, crop_sizes], axis=0)
    return affines, lower, np.maximum(upper, lower)


def _create_source_fields(
    addresses: np.ndarray, shapes: np.ndarray, origins: np.ndarray, spec: BatchSpec
) -> np.ndarray:
    """The addresses and strides of sample records, for crops that start at `origins` in volumes of `shapes`."""
    strides = shapes[:, ::-1].cumprod(axis=1)[:, ::-1]
    (z, y, x), (channel_stride, z_stride, y_stride) = origins.T, strides.T
    offsets = z * z_stride + y * y_stride + x
    label_addresses = addresses + IMAGE_ITEM_BYTES * spec.channel_count * channel_stride
    return np.column_stack(
        [addresses + IMAGE_ITEM_BYTES * offsets, label_addresses + LABEL_ITEM_BYTES * offsets, strides]
    )


def upload_inputs(
    reader: CaseReader, parameters: BatchParameters, spec: BatchSpec, resident: Mapping[str, int], device: torch.device
) -> KernelInputs:
    """Queue one copy on the current stream. `resident` has the addresses of the cases in device memory."""
    shapes = np.array([reader.get_shape(case) for case in parameters.cases])
    addresses = np.array([resident.get(case, 0) for case in parameters.cases], dtype=np.int64)
    affines, lower, upper = _compute_geometry(parameters, spec, shapes)
    records, steps = _create_row_and_job_records(parameters, spec)
    table_bytes = 8 * spec.batch_size * kernels.SAMPLE_FIELDS.value + records.nbytes

    # A streamed sample's source volume is the box within its bounds.
    streamed = np.flatnonzero(addresses == 0)
    origins = parameters.corners.copy()
    shapes[streamed], origins[streamed] = (upper - lower)[streamed], -lower[streamed]
    box_shapes = shapes[streamed].tolist()
    *offsets, byte_count = np.cumsum([table_bytes, *(count_volume_bytes(x, spec) for x in box_shapes)]).tolist()
    staging = allocate_host_bytes(byte_count, device)
    for sample, shape, offset in zip(streamed, box_shapes, offsets, strict=True):
        image, labels = view_volume(staging, offset, shape, spec)
        corner = (parameters.corners[sample] + lower[sample]).tolist()
        reader.copy_box(parameters.cases[sample], corner, image.numpy(), labels.numpy())
    # Sizes are powers of two, so that the caching allocator can reuse its blocks.
    buffer = torch.empty(1 << (byte_count - 1).bit_length(), dtype=torch.uint8, device=device)
    addresses[streamed] = buffer.data_ptr() + np.array(offsets, dtype=np.int64)

    flips = np.zeros((spec.batch_size, 3), dtype=np.int64)
    if spec.augmentation is not None:
        flips[:, [3 - len(spec.patch_size) + axis for axis in spec.augmentation.mirror_axes]] = parameters.flips
    is_warped = np.arange(spec.batch_size) >= parameters.unwarped_count
    sources = _create_source_fields(addresses, shapes, origins, spec)
    samples = np.column_stack([sources, lower, upper, flips, is_warped, _encode_floats(affines).reshape(-1, 12)])
    staging.numpy()[:table_bytes].view(np.int64)[:] = np.concatenate([samples, records], axis=None)
    buffer[:byte_count].copy_(staging, non_blocking=True)
    return KernelInputs(buffer.view(torch.int64), steps, parameters)
