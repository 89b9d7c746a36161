"""From a network's outputs to labels. Volumes are (planes, rows, columns, channels)."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.ops.dispatch import dispatch

Flip = tuple[int, ...]  # the mirrored axes
SamplingMethod = Literal["nearest", "linear", "resize"]  # "resize" is linear between two grids of the same extent


class Head(NamedTuple):
    """The linear map from features to logits."""

    weight: Tensor  # K, C
    bias: Tensor


class Sampling(NamedTuple):
    """The fractional input index of each output index along one axis."""

    positions: Tensor
    method: SamplingMethod


@dispatch
def accumulate_tile(
    outputs: Tensor,
    flips: Sequence[Flip],
    corner: Sequence[int],
    head: Head | None,
    weights: Sequence[Tensor],
    scale: float,
    sums: Tensor,
) -> None:
    """Add a box of a tile's weighted logits to `sums`, in place.

    Args:
        outputs: One volume for each mirrored copy of the tile.
        flips: The axes along which each volume is mirrored.
        corner: The box's first position in the tile. It has the size of `sums`.
        head: Applied to the mean over the mirrors.
        weights: The factors along each axis of the box.
        scale: A further factor.
        sums: May be on the host while `outputs` is not.
    """
    boxes = []
    for output, flip in zip(outputs, flips, strict=True):
        for axis, (start, size) in enumerate(zip(corner, sums.shape, strict=False)):
            output = output.narrow(axis, output.shape[axis] - start - size if axis in flip else start, size)
        boxes.append(output.flip(flip) if flip else output)
    values = torch.stack(boxes).mean(0, dtype=sums.dtype) if len(boxes) > 1 else boxes[0].to(sums.dtype)
    logits = F.linear(values, *head) if head else values
    planes, rows, columns = weights
    sums.addcmul_(logits.to(sums.device), (planes[:, None, None] * torch.outer(rows, columns))[..., None], value=scale)


def interpolate_axis(values: Tensor, axis: int, sampling: Sampling) -> Tensor:
    lower = values.index_select(axis, sampling.positions.long())
    if sampling.method == "nearest":
        return lower
    fractions = sampling.positions.frac().to(values.dtype).view(-1, *[1] * (values.ndim - axis - 1))
    return lower.lerp_(values.index_select(axis, sampling.positions.ceil().long()), fractions)


def interpolate(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Sample a volume along each of its three axes."""
    for axis, sampling in enumerate(samplings):
        if axis == 0 or sampling.method != "resize":
            logits = interpolate_axis(logits, axis, sampling)
    plane_size = [len(sampling.positions) for sampling in samplings[1:]]
    if list(logits.shape[1:3]) == plane_size:
        return logits
    return F.interpolate(logits.movedim(-1, 1), plane_size, mode="bilinear").movedim(1, -1)


@dispatch
def argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@dispatch
def interpolate_argmax(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    return argmax(interpolate(logits, samplings))
