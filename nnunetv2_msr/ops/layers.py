"""Convolution, linear map, upsampling and pooling."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.ops.dispatch import dispatch
from nnunetv2_msr.ops.layout import CONV, CONV_TRANSPOSE, crop, to_map, to_tokens


@dispatch
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int], groups: int = 1
) -> Tensor:
    """Convolve a map, with zero padding."""
    return CONV[x.ndim - 2](x, weight, bias, stride, padding, 1, groups)


@dispatch
def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve each channel with its own kernel of odd size, padded to keep the map's size."""
    return conv(x, weight, bias, [1] * (x.ndim - 2), [size // 2 for size in weight.shape[2:]], len(weight))


@dispatch
def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(tokens, weight, bias)


def _expand(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int]) -> Tensor:
    batch_size, _, *grid = x.shape
    ndim = len(grid)
    tokens = linear(to_tokens(x), weight, bias).view(batch_size, *grid, *stride, -1)
    interleaved = [axis + offset for axis in range(1, ndim + 1) for offset in (0, ndim)]
    size = [length * step for length, step in zip(grid, stride, strict=True)]
    return to_map(tokens.permute(0, *interleaved, -1).reshape(batch_size, *size, -1))


@dispatch
def upsample(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    skip: Tensor | None = None,
    add: bool = False,
) -> Tensor:
    """Apply a transposed convolution whose kernel size is its stride, and join the skip connection.

    Args:
        x: The coarse map.
        weight: A transposed convolution's kernel, or a matrix of shape (prod(stride) * output channels, C).
        bias: The bias of that convolution or matrix.
        stride: The upsampling factor of each axis.
        skip: A map to whose size the result is cropped, and whose channels follow the result's.
        add: Whether to add `skip` instead of concatenating it.
    """
    x = (_expand if weight.ndim == 2 else CONV_TRANSPOSE[len(stride)])(x, weight, bias, stride)
    if skip is None:
        return x
    x = crop(x, skip.shape[2:])
    return x + skip if add else to_map(torch.cat([to_tokens(x), to_tokens(skip)], dim=-1))


@dispatch
def max_pool(x: Tensor, stride: Sequence[int], overlap: bool) -> Tensor:
    """Pool a map to ceil(size / stride). With `overlap`, a window extends `stride - 1` before its cell."""
    margins = [(step - 1) * overlap for step in stride]
    kernel_size = [step + margin for step, margin in zip(stride, margins, strict=True)]
    pool = F.max_pool2d if len(stride) == 2 else F.max_pool3d
    return pool(x, kernel_size, list(stride), margins, ceil_mode=not overlap).to(x.dtype)


@dispatch
def map_samples(x: Tensor, *others: Tensor, function: Callable[..., Tensor], sample_size: int) -> Tensor:
    """Apply a `function` that treats samples independently, and whose largest tensor has `sample_size` values each."""
    return function(x, *others)
