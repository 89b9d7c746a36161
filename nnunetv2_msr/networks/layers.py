"""Layers that both networks use, for 2D and 3D."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnunetv2_msr import ops
from nnunetv2_msr.networks.norms import LEAKY_SLOPE, InstanceNorm
from nnunetv2_msr.ops.layout import crop, to_map, to_tokens

# Up to this many input channels, a convolution is cheap enough to fuse with its norm.
MAX_IMAGE_CHANNELS = 7


class Conv(nn.modules.conv._ConvNd):
    """A convolution with zero padding and no dilation. A bias that the following norm cancels is not applied."""

    padding: tuple[int, ...]
    is_bias_cancelled = False
    can_fuse_norm = True

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.is_bias_cancelled else self.bias
        return ops.conv(x, self.weight, bias, self.stride, self.padding, self.groups)


class Conv2d(Conv, nn.Conv2d):
    pass


class Conv3d(Conv, nn.Conv3d):
    pass


def create_conv(in_width: int, out_width: int, kernel: Sequence[int], **options: Any) -> Conv2d | Conv3d:
    """Return a convolution with as many axes as `kernel`, padded to keep the size unless `padding` is given."""
    options = {"kernel_size": tuple(kernel), "padding": tuple(size // 2 for size in kernel), **options}
    return (Conv2d if len(kernel) == 2 else Conv3d)(in_width, out_width, **options)


def apply_conv_norm(convolution: Conv, norm: InstanceNorm, x: Tensor) -> Tensor:
    if convolution.in_channels > MAX_IMAGE_CHANNELS or not convolution.can_fuse_norm:
        return norm(convolution(x))
    geometry = (convolution.stride, convolution.padding)
    return ops.conv_norm(x, convolution.weight, *geometry, norm.weight, norm.bias, norm.eps, norm.negative_slope)


class Linear(nn.Linear):
    def forward(self, tokens: Tensor) -> Tensor:
        return ops.linear(tokens, self.weight, self.bias)


class Expand(nn.Linear):
    """Turns each position into `stride` positions: a transposed convolution without overlap, as a matrix product."""

    def __init__(self, in_width: int, out_width: int, stride: Sequence[int]) -> None:
        super().__init__(in_width, out_width * math.prod(stride), bias=False)
        self.stride = tuple(stride)

    def forward(self, x: Tensor, skip: Tensor | None = None, add: bool = False) -> Tensor:
        return ops.upsample(x, self.weight, None, self.stride, skip, add)


class ResidualBlock(nn.Module):
    def __init__(self, in_width: int, width: int, kernel: Sequence[int]) -> None:
        super().__init__()
        self.conv1 = create_conv(in_width, width, kernel, bias=False)
        self.conv2 = create_conv(width, width, kernel, bias=False)
        self.shortcut = OnTokens(Linear(in_width, width, bias=False)) if in_width != width else None
        self.norm = InstanceNorm(width, negative_slope=LEAKY_SLOPE, inplace=True)
        self.shortcut_norm = InstanceNorm(width, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(apply_conv_norm(self.conv1, self.norm, x))
        return self.norm(y, x if self.shortcut is None else self.shortcut_norm(self.shortcut(x)))


class UpStage(nn.Module):
    """Upsample, join the skip, and run `body` on both. With `add`, `upsample` must be an `Expand`."""

    def __init__(self, upsample: nn.Module, body: nn.Module, *, add: bool = False) -> None:
        super().__init__()
        self.upsample = upsample
        self.body = body
        self.add = add

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        if isinstance(self.upsample, Expand):
            return self.body(self.upsample(x, skip, self.add))
        upsampled = crop(self.upsample(x), skip.shape[2:])
        return self.body(to_map(torch.cat([to_tokens(upsampled), to_tokens(skip)], dim=-1)))


class OnTokens(nn.Sequential):
    """Applies layers that take (B, *grid, C) tokens to a (B, C, *grid) feature map."""

    def forward(self, x: Tensor) -> Tensor:
        return to_map(super().forward(to_tokens(x)))


def draw_branch_scales(branch: Tensor, rate: float, training: bool) -> Tensor | None:
    """Draw each sample's factor for stochastic depth, which drops a residual branch for whole samples."""
    return F.dropout(branch.new_ones(len(branch)), rate) if training and rate else None
