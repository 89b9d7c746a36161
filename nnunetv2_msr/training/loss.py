"""nnU-Net's Dice and cross-entropy loss, without one-hot tensors or synchronization, and exact across ranks."""

from collections.abc import Sequence

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn

from nnunetv2_msr import ops
from nnunetv2_msr.model.settings import Recipe
from nnunetv2_msr.training.distributed import all_reduce_sum

SMOOTH = 1e-5

Outputs = Tensor | list[Tensor]  # a list with deep supervision, finest first
Head = tuple[Tensor, Tensor]  # a (K, C) weight and its bias


def as_list(outputs: Outputs) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def get_target_format(label_manager: LabelManager) -> ops.TargetFormat:
    return ops.TargetFormat(label_manager.has_regions, label_manager.ignore_label)


class DiceCrossEntropy(nn.Module):
    """The weighted sum of soft Dice and cross-entropy over all supervised outputs.

    Args:
        recipe: Supplies both weights, the kind of Dice and the number of batches that it spans. "squared" is the
            MSR-UNet paper's: a squared denominator, with the background, over the whole batch.
        label_manager: Supplies the regions and the ignore label.
        batch_dice: Whether to compute one Dice over the global batch instead of one per sample.
        output_count: The number of outputs. Each has half the weight of the previous one. Unlike in nnU-Net, the
            coarsest has a weight too, so that every head has a gradient.
    """

    output_weights: Tensor
    earlier_sums: Tensor

    def __init__(self, recipe: Recipe, label_manager: LabelManager, batch_dice: bool, output_count: int = 1) -> None:
        super().__init__()
        self.recipe, self.target_format = recipe, get_target_format(label_manager)
        self.squared = recipe.dice == "squared"
        self.batch_dice = batch_dice or self.squared or recipe.dice_batches > 1
        weights = 0.5 ** torch.arange(output_count)
        self.register_buffer("output_weights", weights / weights.sum(), persistent=False)
        if recipe.dice_batches > 1:
            self.register_buffer("earlier_sums", torch.zeros(output_count, 1, 2 * label_manager.num_segmentation_heads))

    def forward(self, logits: Outputs, target: Outputs) -> Tensor:
        pairs = zip(as_list(logits), as_list(target), strict=True)
        return self._reduce([ops.sum_loss(*pair, self.target_format, self.squared) for pair in pairs])

    def compute_from_features(self, features: Sequence[Tensor], heads: Sequence[Head], target: Outputs) -> Tensor:
        """Return the loss of the logits that `heads` would compute from `features`."""
        outputs = zip(features, heads, as_list(target), strict=True)
        return self._reduce(
            [ops.sum_head_loss(x, *head, y, self.target_format, self.squared) for x, head, y in outputs]
        )

    def _pool_with_earlier_batches(self, sums: Tensor) -> Tensor:
        """Add the decaying sums of earlier training batches, keeping the gradient at the scale of a single batch.

        Dice has no gradient for a class that is absent from its samples, so on a small batch it would not penalize
        most false positives.
        """
        batch_count, values = self.recipe.dice_batches, sums.detach()
        total = self.earlier_sums + values
        self.earlier_sums.copy_(torch.where(total.isfinite(), total * (1 - 1 / batch_count), self.earlier_sums))
        return total + batch_count * (sums - values)

    def _reduce(self, output_sums: list[Tensor]) -> Tensor:
        has_regions, ignore_label = self.target_format
        sums = torch.stack(output_sums)
        if self.batch_dice:
            sums = all_reduce_sum(sums.sum(dim=1, keepdim=True))
        class_count = sums.shape[-1] // 2 - 1
        dice_sums, cross_entropy_sums = sums.split([2 * class_count, 2], dim=-1)
        if self.recipe.dice_batches > 1 and sums.requires_grad:
            dice_sums = self._pool_with_earlier_batches(dice_sums)
        intersection, volume = dice_sums.chunk(2, dim=-1)
        dice = (2 * intersection + SMOOTH) / (volume + SMOOTH)
        dice = dice[..., 0 if has_regions or self.squared else 1 :].mean(dim=-1, keepdim=True)
        totals = torch.cat([dice, torch.ones_like(dice), cross_entropy_sums], dim=-1).sum(dim=1)
        dice, sample_count, cross_entropy, voxel_count = (totals if self.batch_dice else all_reduce_sum(totals)).T
        # nnU-Net averages over the regions too, but only without an ignore label.
        term_count = voxel_count.detach().clamp(min=1) * (class_count if has_regions and ignore_label is None else 1)
        losses = self.recipe.cross_entropy_weight * cross_entropy / term_count
        losses = losses - self.recipe.dice_weight * dice / sample_count.detach()
        return (losses * self.output_weights).sum()
