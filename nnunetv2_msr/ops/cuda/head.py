"""Launches the kernels of the segmentation head with its loss."""

import math
from typing import Any

import torch
from torch import Tensor

from nnunetv2_msr.ops.cuda import head_kernels as kernels
from nnunetv2_msr.ops.cuda.launch import launch, register_operator
from nnunetv2_msr.ops.cuda.tiling import divide_up, round_to_power_of_two, split_rows
from nnunetv2_msr.ops.layout import to_tokens
from nnunetv2_msr.ops.loss import TargetFormat

BLOCK_C = 32
# By BLOCK_K: positions per tile, and warps.
TILES = {16: (128, 4), 32: (128, 4), 64: (64, 4), 128: (64, 4), 256: (32, 8)}
PROGRAM_COUNT = 1056
MIN_CHUNK_SIZE = 256


def _plan(x: Tensor, class_count: int, ignore_label: int, regions: bool, squared: bool) -> tuple[int, Any, Any]:
    """Return the number of chunks in the batch, the kernels' scalar arguments, and their options."""
    position_count, channel_count = math.prod(x.shape[1:-1]), x.shape[-1]
    block_k = round_to_power_of_two(class_count, 16)
    block_p, warp_count = TILES[block_k]
    chunk_count, chunk_size = split_rows(position_count, MIN_CHUNK_SIZE, PROGRAM_COUNT // len(x))
    options = {"REGIONS": regions, "SQUARED": squared, "WIDE": channel_count > BLOCK_C, "num_warps": warp_count}
    options |= {"BLOCK_P": block_p, "BLOCK_C": BLOCK_C, "BLOCK_K": block_k, "num_stages": 2}
    scalars = (position_count, channel_count, class_count, chunk_count, chunk_size, ignore_label)
    return len(x) * chunk_count, scalars, options


@register_operator
def head_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    target: Tensor,
    ignore_label: int,
    regions: bool,
    squared: bool,
    confusion: bool,
) -> Tensor:
    chunk_count, scalars, options = _plan(x, len(weight), ignore_label, regions, squared)
    sums = x.new_empty(chunk_count, 3 * len(weight) if confusion else 2 * len(weight) + 2, dtype=torch.float32)
    launch(
        kernels.head_forward, (chunk_count,), x, weight, bias, target, sums, *scalars, CONFUSION=confusion, **options
    )
    return sums.unflatten(0, (len(x), -1)).sum(1)


@register_operator
def head_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    target: Tensor,
    d_sums: Tensor,
    ignore_label: int,
    regions: bool,
    squared: bool,
) -> tuple[Tensor, Tensor]:
    chunk_count, scalars, options = _plan(x, len(weight), ignore_label, regions, squared)
    dx, d_parameters = torch.empty_like(x), x.new_empty(chunk_count, weight.numel() + len(bias), dtype=torch.float32)
    grid = (chunk_count * divide_up(x.shape[-1], BLOCK_C),)
    launch(kernels.head_backward, grid, x, weight, bias, target, d_sums, dx, d_parameters, *scalars, **options)
    return dx, d_parameters.sum(0)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, target: Tensor, flags: tuple[int, bool, bool]
    ) -> Tensor:
        weight = weight.to(x.dtype).contiguous()
        ctx.save_for_backward(x, weight, bias, target)
        ctx.flags = flags
        return head_forward(x, weight, bias, target, *flags, False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, target = ctx.saved_tensors
        dx, d_parameters = head_backward(x, weight, bias, target, gradients[0].contiguous(), *ctx.flags)
        return dx, d_parameters[: weight.numel()].view(weight.shape), d_parameters[weight.numel() :], None, None


def _prepare_target(target: Tensor, target_format: TargetFormat) -> tuple[Tensor, int]:
    target = target.view(torch.uint8) if target.dtype == torch.bool else target
    return target.contiguous(), -1 if target_format.ignore_label is None else int(target_format.ignore_label)


def sum_head_loss(
    x: Tensor, weight: Tensor, bias: Tensor, target: Tensor, target_format: TargetFormat, squared: bool
) -> Tensor:
    if len(weight) > max(TILES):
        return NotImplemented
    target, ignore_label = _prepare_target(target, target_format)
    flags = (ignore_label, target_format.has_regions, squared)
    return _HeadLoss.apply(to_tokens(x).contiguous(), weight, bias, target, flags)


def count_confusion(x: Tensor, weight: Tensor, bias: Tensor, target: Tensor, target_format: TargetFormat) -> Tensor:
    if len(weight) > max(TILES):
        return NotImplemented
    tokens, weight = to_tokens(x).contiguous(), weight.to(x.dtype).contiguous()
    target, ignore_label = _prepare_target(target, target_format)
    counts = head_forward(tokens, weight, bias, target, ignore_label, target_format.has_regions, False, True)
    return counts.sum(0).view(3, -1)
