"""Sums the probabilities of each class on the device, as the slabs of logits arrive."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nnunetv2_msr.inference.sliding_window import Sink, count_slab_planes

MAX_LOGIT_COUNT = 2**25  # of a larger volume, every second voxel along each axis is read
TEMPORARY_COUNT = 16  # a chunk is this fraction of a slab, which bounds the memory


class SharpnessSums:
    """`create_sink` is a sink factory. After the last slab, `values` has these rows, with a column for each class:

    the voxels that have the class, its probabilities in those voxels, in all voxels, and its highest probability.
    """

    def __init__(self, logit_shape: Sequence[int], class_count: int, *, has_regions: bool) -> None:
        self.class_count, self.has_regions = class_count, has_regions
        self.stride = 1 if math.prod(logit_shape) * class_count <= MAX_LOGIT_COUNT else 2

    def create_sink(self, axis: int, device: torch.device) -> Sink:
        self.values, self.plane_count = torch.zeros(4, self.class_count, device=device), 0
        return self._add_slab

    def _add_slab(self, slab: Tensor) -> None:
        first, stride = -self.plane_count % self.stride, self.stride
        self.plane_count += len(slab)
        if first >= len(slab):
            return
        sampled = slab[first::stride, ::stride, ::stride]
        for chunk in sampled.split(count_slab_planes([*sampled.shape[1:], TEMPORARY_COUNT], slab.device)):
            logits = chunk.movedim(-1, 0).contiguous().flatten(1)
            probabilities = logits.sigmoid() if self.has_regions else logits.softmax(0)
            is_labeled = logits > 0 if self.has_regions else logits == logits.amax(0)
            sums = [is_labeled.sum(1, dtype=torch.float32), (probabilities * is_labeled).sum(1), probabilities.sum(1)]
            self.values[:3] += torch.stack(sums)
            self.values[3].clamp_(min=probabilities.amax(1))
