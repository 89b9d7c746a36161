"""Counts how often the folds and mirrors give a voxel the same label, a batch at a time and without waiting."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nnunetv2_msr.ops.logits import Flip, Head

# A tile with more voxels, or with more logits for each of its voxels, is sampled.
MAX_SAMPLED_VOXELS, MAX_LOGITS_PER_VOXEL = 2**17, 4


def select_lattice(patch_shape: Sequence[int], class_count: int) -> tuple[slice, ...]:
    """Return the voxels of a tile that vote. Mirroring maps them onto each other, which an odd stride always allows."""

    def select_indices(size: int, stride: int) -> slice:
        starts = (start for start in range(min(stride, size // 2 + 1)) if (size - 1 - 2 * start) % stride == 0)
        return slice(next(starts), size, stride) if size > 2 * stride else slice(0, size, 1)

    voxel_count = math.prod(patch_shape)
    max_count = min(MAX_SAMPLED_VOXELS, MAX_LOGITS_PER_VOXEL * voxel_count / class_count)
    lattices = [tuple(select_indices(size, stride) for size in patch_shape) for stride in range(1, 11, 2)]
    for lattice in lattices:
        if math.prod(len(range(axis.start, axis.stop, axis.step)) for axis in lattice) <= max_count:
            break
    return lattice


class BatchVotes:
    """The votes for each class in the tiles of one batch. A member is one fold's network under one mirror.

    Args:
        lattice: From `select_lattice`, for z, y and x.
        has_regions: Whether each logit is thresholded, rather than compared with the others.
    """

    def __init__(self, lattice: tuple[slice, ...], *, has_regions: bool) -> None:
        self.lattice, self.has_regions, self.member_count = lattice, has_regions, 0
        self.votes: Tensor | None = None  # tiles, classes, z, y, x

    def add_outputs(self, outputs: Tensor, flips: Sequence[Flip], head: Head | None) -> None:
        """Add `outputs` (mirrors times tiles, channels, and the patch's axes), which `head` maps to logits."""
        logits = outputs[:, :, *self.lattice[2 - outputs.ndim :]]
        if head:
            weight, bias = (tensor.to(logits.dtype) for tensor in head)
            logits = torch.nn.functional.linear(logits.movedim(1, -1), weight, bias).movedim(-1, 1)
        logits = logits.contiguous()  # a reduction over a short last axis is slow
        is_voted = logits > 0 if self.has_regions else logits == logits.amax(1, keepdim=True)
        for member, flip in zip(is_voted.chunk(len(flips)), flips, strict=True):
            member = member.flip([axis + 2 for axis in flip]) if flip else member
            self.votes = member.to(torch.int16) if self.votes is None else self.votes.add_(member)
        self.member_count += len(flips)

    def sum_votes(self, tile_weights: Sequence[Sequence[Tensor]]) -> Tensor:
        """Return (tiles, 2, classes): the voxels that two members share, and that one member has, on average.

        Their ratio is the Dice between members. `tile_weights` has the weights along z, y and x of the first tiles.
        """
        assert self.votes is not None
        planes, rows, columns = (
            torch.stack(weights)[:, indices].to(self.votes.device)
            for weights, indices in zip(zip(*tile_weights, strict=True), self.lattice, strict=True)
        )
        weights = planes[:, :, None, None] * rows[:, None, :, None] * columns[:, None, None]
        votes = self.votes[: len(weights)].flatten(2).float()
        weighted = votes * weights.flatten(1)[:, None]
        singles = weighted.sum(-1) / self.member_count
        pairs = weighted.mul_(votes.sub_(1)).sum(-1) / math.perm(self.member_count, 2)
        return torch.stack([pairs, singles], 1)


def add_tile_sums(totals: Sequence[Tensor | None], sums: Tensor) -> None:
    """Add each tile's `sums` to its entry of `totals`, with one addition for each run of tiles of one case."""
    start = 0
    for _, group in itertools.groupby(totals, key=id):
        run = list(group)
        if run[0] is not None:
            run[0].add_(sums[start : start + len(run)].sum(0))
        start += len(run)
