"""Resamples slabs of logits through an affine map, so that neither grid's whole logits exist."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.inference.sliding_window import count_slab_planes

CORNER_VALUES = 32  # about the memory of the indices and weights of one point, in float32 values


def _interpolate_points(volume: Tensor, positions: Tensor) -> Tensor:
    """Sample (planes, rows, columns, classes) linearly at (points, 3) indices, which are clamped to the volume."""
    indices, weights = positions.new_zeros(len(positions), 1, dtype=torch.long), positions.new_ones(len(positions), 1)
    for size, position in zip(volume.shape, positions.unbind(1), strict=False):
        position = position.clamp(0, size - 1)
        neighbors, fraction = torch.stack([position.floor(), position.ceil()], 1).long(), position.frac()
        indices = (indices[:, :, None] * size + neighbors[:, None]).flatten(1)
        weights = (weights[:, :, None] * torch.stack([1 - fraction, fraction], 1)[:, None]).flatten(1)
    return F.embedding_bag(indices, volume.flatten(0, 2), per_sample_weights=weights, mode="sum")


class AffineSink:
    """Labels each voxel of `mask` as soon as both of the logits' planes that it lies between have arrived.

    The mask is divided into lines along the axis that is closest to the slabs' normal. A slab covers one interval of
    each line, so the work is proportional to the mask's size. Voxels outside the logits' extent are not written.

    Args:
        mask: The output, on the device of the slabs.
        mask_to_logits: The 4x4 map from an index of `mask` to a fractional index of the logits.
        logit_shape: The spatial shape of all logits.
        axis: The axis of the logits along which the slabs advance.
        compute_labels: Maps (points, classes) logits to labels.
    """

    def __init__(
        self,
        mask: Tensor,
        mask_to_logits: np.ndarray,
        logit_shape: Sequence[int],
        axis: int,
        compute_labels: Callable[[Tensor], Tensor],
    ) -> None:
        slab_axes = [axis, *(index for index in range(3) if index != axis)]
        line_axis = int(np.abs(mask_to_logits[axis, :3]).argmax())
        mask_axes = [*(index for index in range(3) if index != line_axis), line_axis]
        self.mask, self.compute_labels = mask.permute(mask_axes), compute_labels
        matrix = torch.tensor(mask_to_logits[slab_axes][:, [*mask_axes, 3]], dtype=torch.float32, device=mask.device)
        self.lines = torch.cartesian_prod(*(torch.arange(size, device=mask.device) for size in self.mask.shape[:2]))
        self.line_origins, self.line_step = (self.lines[:, None] * matrix[:, :2]).sum(-1) + matrix[:, 3], matrix[:, 2]
        self.upper_bounds = matrix.new_tensor([logit_shape[index] - 0.5 for index in slab_axes[1:]])
        self.plane_count, self.input_count = logit_shape[axis], 0
        self.last_plane: Tensor | None = None
        self.last_crossings = self._find_crossings(-0.5)

    def _find_crossings(self, plane: float) -> Tensor:
        """Return each line's first index after it crosses the fractional index `plane`."""
        return ((plane - self.line_origins[:, 0]) / self.line_step[0]).ceil().clamp(0, self.mask.shape[2]).long()

    def __call__(self, slab: Tensor) -> None:
        self.input_count += len(slab)
        planes = slab.contiguous() if self.last_plane is None else torch.cat([self.last_plane, slab])
        crossings = self._find_crossings(self.input_count - (0.5 if self.input_count == self.plane_count else 1))
        starts, counts = torch.minimum(crossings, self.last_crossings), (crossings - self.last_crossings).abs()
        self.last_plane, self.last_crossings = slab[-1:], crossings
        line_indices = torch.repeat_interleave(counts)
        offsets = (
            torch.arange(len(line_indices), device=slab.device) + (starts + counts - counts.cumsum(0))[line_indices]
        )
        positions = self.line_origins[line_indices] + offsets[:, None] * self.line_step
        positions[:, 0] -= self.input_count - len(planes)
        (inside,) = ((positions[:, 1:] >= -0.5) & (positions[:, 1:] < self.upper_bounds)).all(1).nonzero(as_tuple=True)
        for points in inside.split(count_slab_planes([slab.shape[-1] + CORNER_VALUES], slab.device)):
            labels = self.compute_labels(_interpolate_points(planes, positions[points]))
            self.mask[*self.lines[line_indices[points]].unbind(1), offsets[points]] = labels.to(self.mask.dtype)
