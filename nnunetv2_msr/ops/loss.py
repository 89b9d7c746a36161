"""The sums from which the Dice and cross-entropy losses are computed.

A target is nnU-Net's: (B, 1, *S) labels, or (B, K, *S) regions with the ignore label as one more channel.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.ops.dispatch import dispatch
from nnunetv2_msr.ops.layers import linear
from nnunetv2_msr.ops.layout import to_map, to_tokens


class TargetFormat(NamedTuple):
    has_regions: bool
    ignore_label: int | None


def _sum_by_class(values: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Sum (B, 1, *S) values by their labels, into (B, K)."""
    # Summing each row first keeps the sums accurate, and spreads a GPU's atomic additions over many addresses.
    rows = values.new_zeros(*values.shape[:-1], class_count).scatter_add_(-1, labels, values)
    return rows.flatten(1, -2).sum(dim=1)


def _split_ignored(target: Tensor, target_format: TargetFormat, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the target without the ignore label, and a (B, 1, *S) weight that is 0 on ignored voxels."""
    if target_format.ignore_label is None:
        annotated = torch.ones_like(target[:, :1], dtype=dtype)
        return target.to(dtype) if target_format.has_regions else target.long(), annotated
    if target_format.has_regions:
        return target[:, :-1].to(dtype), 1 - target[:, -1:].to(dtype)
    annotated = target != target_format.ignore_label
    return (target * annotated).long(), annotated.to(dtype)


class _SoftmaxSums(torch.autograd.Function):
    """Each class's overlap and predicted volume, and the cross-entropy. Saves one tensor of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, annotated: Tensor, squared: bool) -> tuple[Tensor, ...]:
        log_probabilities = logits.log_softmax(dim=1)
        cross_entropy = -(log_probabilities.gather(1, labels) * annotated).flatten(2).sum(dim=2)
        probabilities = log_probabilities.exp_().mul_(annotated)
        true = probabilities.gather(1, labels)
        flat = probabilities.flatten(2)
        predicted = torch.linalg.vecdot(flat, flat) if squared else flat.sum(dim=2)
        ctx.squared = squared
        ctx.save_for_backward(probabilities, true, labels, annotated)
        return _sum_by_class(true, labels, logits.shape[1]), predicted, cross_entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        probabilities, true, labels, annotated = ctx.saved_tensors
        d_overlap = gradients[0]
        d_predicted, d_cross_entropy = (x.view(*x.shape, *[1] * (labels.ndim - 2)) for x in gradients[1:])
        result = probabilities * d_predicted
        if ctx.squared:
            result.mul_(probabilities).mul_(2)
        at_label = true * d_overlap.gather(1, labels.flatten(1)).view_as(true)
        result.addcmul_(probabilities, d_cross_entropy - at_label - result.sum(dim=1, keepdim=True))
        return result.scatter_add_(1, labels, at_label - d_cross_entropy * annotated), None, None, None


def sum_loss(logits: Tensor, target: Tensor, target_format: TargetFormat, squared: bool) -> Tensor:
    """Return (B, 2K + 2): K overlaps, K predicted plus reference volumes, the cross-entropy and the voxel count.

    With `squared`, the predicted volume sums squared probabilities. Ignored voxels count nowhere.
    """
    target, annotated = _split_ignored(target, target_format, logits.dtype)
    if target_format.has_regions:
        probabilities = logits.sigmoid() * annotated
        parts = (probabilities * target, probabilities.square() if squared else probabilities, target * annotated)
        overlap, predicted, reference = (part.flatten(2).sum(dim=2) for part in parts)
        cross_entropy = F.binary_cross_entropy_with_logits(logits, target, annotated, reduction="none")
        cross_entropy = cross_entropy.flatten(1).sum(dim=1, keepdim=True)
    else:
        overlap, predicted, cross_entropy = _SoftmaxSums.apply(logits, target, annotated, squared)
        reference = _sum_by_class(annotated, target, logits.shape[1])
    return torch.cat([overlap, predicted + reference, cross_entropy, annotated.flatten(2).sum(dim=2)], dim=1)


def count_logit_confusion(logits: Tensor, target: Tensor, target_format: TargetFormat) -> Tensor:
    """Return (3, K): the batch's true positives, predicted voxels and reference voxels."""
    target, annotated = _split_ignored(target, target_format, logits.dtype)
    if target_format.has_regions:
        predicted = (logits > 0) * annotated
        return torch.stack([x.flatten(2).sum(dim=(0, 2)) for x in (predicted * target, predicted, target * annotated)])
    predicted = logits.max(dim=1, keepdim=True).indices
    pairs = ((annotated * (predicted == target), target), (annotated, predicted), (annotated, target))
    return torch.stack([_sum_by_class(*pair, logits.shape[1]).sum(dim=0) for pair in pairs])


def _apply_head(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    logits = to_map(linear(to_tokens(x), weight.to(x.dtype), bias.to(x.dtype)))
    return logits.contiguous().to(weight.dtype)


@dispatch
def sum_head_loss(
    x: Tensor, weight: Tensor, bias: Tensor, target: Tensor, target_format: TargetFormat, squared: bool
) -> Tensor:
    """Apply a (K, C) segmentation head to the map `x`, and then `sum_loss`."""
    return sum_loss(_apply_head(x, weight, bias), target, target_format, squared)


@dispatch
def count_confusion(x: Tensor, weight: Tensor, bias: Tensor, target: Tensor, target_format: TargetFormat) -> Tensor:
    """Apply a (K, C) segmentation head to the map `x`, and then `count_logit_confusion`."""
    return count_logit_confusion(_apply_head(x, weight, bias), target, target_format)
