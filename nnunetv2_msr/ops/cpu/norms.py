"""Instance norm as each sample's batch norm, which stays channels-last. Group norm is slow backwards and inexact."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nnunetv2_msr.ops.layout import activate_, channels_last, concatenate, to_tokens

ROW_VALUES, MAX_ROWS = 512, 2048
# On smaller maps, a call for each sample costs more than converting the layout twice.
MIN_POSITIONS_FOR_LOOP = 2**9


@cache
def _count_row_positions(positions: int, width: int) -> int:
    """Return the fewest positions per row that fill the vector registers and keep each sum short."""
    minimum = max(ROW_VALUES // width, positions // MAX_ROWS, 1)
    return next((count for count in range(minimum, positions) if positions % count == 0), positions)


def _compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of each sample's channels.

    The CPU's kernel adds a channel's values one by one in float32, which loses digits on a large map. So it gets
    rows of several positions, and takes each for channels of their own.
    """
    batch, width, *size = x.shape
    rows = to_tokens(x).reshape(batch, -1, width * _count_row_positions(math.prod(size), width))
    unused = x.new_zeros(rows.shape[-1], dtype=torch.promote_types(x.dtype, torch.float32))  # sets the type
    pairs = [torch.batch_norm_update_stats(sample, unused, unused, 0.0) for sample in rows]
    means, variances = (concatenate(part, dim=0).view(batch, -1, width) for part in zip(*pairs, strict=True))
    mean = means.mean(dim=1, keepdim=True)
    return mean[:, 0], variances.add_(means.sub_(mean).square_()).mean(dim=1)


class _InstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, inplace: bool) -> Tensor:
        means, variances = _compute_moments(x)
        result, unused = x if inplace else torch.empty_like(x), (means.new_empty(0), means.new_empty(0))
        for sample, out, mean, variance in zip(x.split(1), result.split(1), means, variances, strict=True):
            torch.native_batch_norm(sample, weight, bias, mean, variance, False, 0.0, eps, out=(out, *unused))
        if not inplace:
            ctx.eps = eps
            ctx.save_for_backward(x, weight, means, (variances + eps).rsqrt())
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, means, inverse_stds = ctx.saved_tensors
        gradient = gradients[0].contiguous(memory_format=channels_last(x.ndim - 2))
        output_mask = [True, weight is not None, weight is not None]
        parts = [
            torch.ops.aten.native_batch_norm_backward.default(
                *pair, weight, None, None, mean, inverse, True, ctx.eps, output_mask
            )
            for *pair, mean, inverse in zip(gradient.split(1), x.split(1), means, inverse_stds, strict=True)
        ]
        d_x, *d_affine = zip(*parts, strict=True)
        d_weight, d_bias = (None if weight is None else torch.stack(part).sum(dim=0) for part in d_affine)
        return concatenate(d_x, dim=0), d_weight, d_bias, None, None


def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    negative_slope: float = 1.0,
    residual: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    if math.prod(x.shape[2:]) < MIN_POSITIONS_FOR_LOOP and (len(x) > 1 or torch.is_grad_enabled()):
        return NotImplemented
    y = _InstanceNorm.apply(x, weight, bias, eps, inplace and not torch.is_grad_enabled())
    return activate_(y, negative_slope, residual)
