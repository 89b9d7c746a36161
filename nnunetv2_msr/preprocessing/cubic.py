"""nnU-Net's cubic spline resampling of images, as products with banded matrices on any device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.ops.precision import autocast
from nnunetv2_msr.preprocessing.resampling import (
    compute_source_positions,
    compute_voxel_centers,
    find_nearest_neighbor_axis,
    upload_array,
)

SPLINE_POLE = math.sqrt(3) - 2
KERNEL_RADIUS = 13  # farther voxels have weights under 1e-7
BLOCK_SIZE = 32  # the maximum of a block's output voxels, and of the input voxels that they cover


@dataclass(frozen=True)
class _Block:
    """The dense part of some rows of a banded matrix."""

    source: slice
    target: slice
    weights: Tensor


def _evaluate_kernel(distances: np.ndarray) -> np.ndarray:
    """Return the cardinal cubic spline: the B-spline convolved with the impulse response of its prefilter."""
    knots = np.floor(distances)[..., None] + np.arange(-1, 3)
    offsets = np.abs(distances[..., None] - knots)
    b_spline = ((2 - offsets) ** 3 - 4 * np.maximum(1 - offsets, 0) ** 3) / 6
    return math.sqrt(3) * (SPLINE_POLE ** np.abs(knots) * b_spline).sum(-1)


@lru_cache(maxsize=64)
def _compute_blocks(size: int, new_size: int) -> tuple[list[tuple[slice, slice]], np.ndarray]:
    """Return the source and target range of each block, and each target voxel's weights from its block's start."""
    centers = compute_voxel_centers(size, new_size)[:, None]
    taps = np.floor(centers).astype(int) + np.arange(1 - KERNEL_RADIUS, KERNEL_RADIUS + 1)
    kernel, taps = _evaluate_kernel(centers - taps), taps.clip(0, size - 1)  # the edge voxels repeat
    kernel /= kernel.sum(1, keepdims=True)
    step = min(BLOCK_SIZE, math.ceil(BLOCK_SIZE * new_size / size))
    targets = [slice(start, min(start + step, new_size)) for start in range(0, new_size, step)]
    ranges = [(slice(int(taps[target].min()), int(taps[target].max()) + 1), target) for target in targets]
    rows = np.arange(new_size)
    columns = taps - taps[rows - rows % step, :1]
    weights = np.zeros((new_size, columns.max() + 1))
    np.add.at(weights, (rows[:, None], columns), kernel)
    return ranges, weights


def _create_blocks(size: int, new_size: int, device: torch.device, dtype: torch.dtype) -> list[_Block]:
    """Return the blocks of one axis, and none if its size is unchanged."""
    if size == new_size:
        return []
    ranges, array = _compute_blocks(size, new_size)
    weights = upload_array(array, device, dtype)
    return [_Block(source, target, weights[target, : source.stop - source.start]) for source, target in ranges]


def _select_product_dtype(device: torch.device) -> torch.dtype:
    """Return float64 wherever a process-wide flag can reduce the precision of float32 products, as with TF32."""
    cpu_precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    is_exact = device.type != "cuda" and cpu_precision in ("none", "ieee")
    return torch.float32 if is_exact else torch.float64


def _resample_planes(planes: Tensor, row_blocks: Sequence[_Block], column_blocks: Sequence[_Block]) -> Tensor:
    if column_blocks:
        rows = planes.flatten(0, 1)
        result = rows.new_empty(len(rows), column_blocks[-1].target.stop)
        for block in column_blocks:
            torch.mm(rows[:, block.source], block.weights.T, out=result[:, block.target])
        planes = result.unflatten(0, planes.shape[:2])
    if row_blocks:
        result = planes.new_empty(len(planes), row_blocks[-1].target.stop, planes.shape[2])
        for block in row_blocks:
            torch.bmm(block.weights.expand(len(planes), -1, -1), planes[:, block.source], out=result[:, block.target])
        planes = result
    return planes


def _resample_channel(values: Tensor, result: Tensor, *, is_first_axis_nearest: bool) -> None:
    """Fill `result` one slab of planes at a time, and clip it to the range of each interpolation's input."""
    device, dtype = values.device, _select_product_dtype(values.device)
    plane_blocks, row_blocks, column_blocks = (
        _create_blocks(size, new_size, device, dtype) for size, new_size in zip(values.shape, result.shape, strict=True)
    )
    if is_first_axis_nearest:
        indices = upload_array(compute_source_positions(len(values), len(result), nearest=True).astype(int), device)
        for target, slab_indices in zip(result.split(BLOCK_SIZE), indices.split(BLOCK_SIZE), strict=True):
            planes = values.index_select(0, slab_indices)
            target.copy_(_resample_planes(planes.to(dtype), row_blocks, column_blocks))
            target.clamp_min_(planes.amin((1, 2), keepdim=True)).clamp_max_(planes.amax((1, 2), keepdim=True))
        return
    low, high = values.amin(), values.amax()
    slabs = (
        (torch.tensordot(block.weights, values[block.source].to(dtype), dims=1) for block in plane_blocks)
        if plane_blocks
        else (planes.to(dtype) for planes in values.split(BLOCK_SIZE))
    )
    start = 0
    for planes in slabs:
        target = result[start : (start := start + len(planes))]
        target.copy_(_resample_planes(planes, row_blocks, column_blocks)).clamp_min_(low).clamp_max_(high)


def resample_cubic(
    data: Tensor, new_shape: Sequence[int], spacing: Sequence[float], new_spacing: Sequence[float]
) -> Tensor:
    """Resample float32 `data` (channels, z, y, x) as nnU-Net's default function does. The result is contiguous."""
    if data.shape[1:] == tuple(new_shape):
        return data.contiguous()
    result, axis = data.new_empty(len(data), *new_shape), find_nearest_neighbor_axis(spacing, new_spacing)
    with autocast(data.device, torch.float32):
        for values, target in zip(data, result, strict=True):
            _resample_channel(
                values.movedim(axis or 0, 0), target.movedim(axis or 0, 0), is_first_axis_nearest=axis is not None
            )
    return result
