"""The sample positions of nnU-Net's resampling and of MONAI's, and linear interpolation at them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nnunetv2.configuration import ANISO_THRESHOLD
from torch import Tensor

from nnunetv2_msr.ops.logits import Sampling, interpolate_axis

STOCK_FUNCTION = "resample_data_or_seg_to_shape"
FROM_FIRST_VOXEL = {
    "resampling_fn_probabilities": "resample_from_first_voxel",
    "resampling_fn_probabilities_kwargs": {},
}


def create_stock_resampling_config(kind: str, order: int) -> dict[str, Any]:
    """Return the configuration entries that nnU-Net's planner writes for `kind`: "data", "seg" or "probabilities"."""
    options = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
    return {f"resampling_fn_{kind}": STOCK_FUNCTION, f"resampling_fn_{kind}_kwargs": options}


def is_stock_resampling(configuration: dict[str, Any], kind: str, order: int) -> bool:
    return create_stock_resampling_config(kind, order).items() <= configuration.items()


def find_nearest_neighbor_axis(spacing: Sequence[float], new_spacing: Sequence[float]) -> int | None:
    """Return the low-resolution axis, along which nnU-Net takes the nearest neighbor, or None."""
    for steps in (list(spacing), list(new_spacing)):
        if (largest := max(steps)) / min(steps) > ANISO_THRESHOLD:
            return steps.index(largest) if steps.count(largest) == 1 else None
    return None


def compute_voxel_centers(size: int, new_size: int) -> np.ndarray:
    """Return the centers of `new_size` voxels as fractional indices into `size` voxels of the same extent."""
    return size / new_size * (np.arange(new_size) + 0.5) - 0.5


def compute_source_positions(size: int, new_size: int, *, nearest: bool) -> np.ndarray:
    positions = compute_voxel_centers(size, new_size).clip(0, size - 1)
    return np.floor(positions + 0.5) if nearest else positions


def upload_array(values: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `values` as a tensor, without a synchronization on CUDA. On the CPU it may share their memory."""
    # Only CUDA is known to have read pageable memory when a non-blocking copy returns.
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def compute_first_voxel_positions(size: int, new_size: int, spacing: float, new_spacing: float) -> np.ndarray:
    """Return MONAI's sample positions: the first voxel keeps its center, and `new_spacing` is exact."""
    return (np.arange(new_size) * (new_spacing / spacing)).clip(0, size - 1)


def resample_from_first_voxel(
    data: np.ndarray | Tensor, new_shape: Sequence[int], spacing: Sequence[float], new_spacing: Sequence[float]
) -> np.ndarray:
    """Resample linearly as MONAI does, one channel at a time. Converted models' plans store this function's name."""
    result = np.empty((len(data), *new_shape), np.float32)
    axes = list(zip(data.shape[1:], new_shape, spacing, new_spacing, strict=True))
    for index, channel in enumerate(data):
        values = torch.as_tensor(channel).float()
        for axis in sorted(range(3), key=lambda axis: new_shape[axis] / data.shape[axis + 1]):
            positions = torch.as_tensor(compute_first_voxel_positions(*axes[axis]))
            values = interpolate_axis(values, axis, Sampling(positions, "linear"))
        result[index] = values.numpy()
    return result
