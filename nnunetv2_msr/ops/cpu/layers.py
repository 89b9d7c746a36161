"""Convolutions and matrix products in bfloat16, and cache blocking."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.ops.layout import CONV, concatenate, to_map, to_tokens

CACHED_VALUES = 2**21
MIN_TOKENS_FOR_CONV = 256


def needs_float32(x: Tensor, kernel_size: Sequence[int]) -> bool:
    """On an axis shorter than the kernel, the bfloat16 convolutions return uninitialized memory (torch 2.14)."""
    return x.dtype == torch.bfloat16 and any(size < limit for size, limit in zip(x.shape[2:], kernel_size, strict=True))


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int], groups: int = 1
) -> Tensor:
    if not needs_float32(x, weight.shape[2:]):
        return NotImplemented
    with torch.autocast("cpu", enabled=False):
        bias = bias if bias is None else bias.float()
        return CONV[x.ndim - 2](x.float(), weight.float(), bias, stride, padding, 1, groups).to(x.dtype)


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The bfloat16 convolution is faster than the matrix product, and includes the bias."""
    width = weight.shape[1]
    if torch.is_grad_enabled() or tokens.dtype != torch.bfloat16 or tokens.numel() < MIN_TOKENS_FOR_CONV * width:
        return NotImplemented
    result = F.conv2d(to_map(tokens.reshape(1, 1, -1, width)), to_map(weight[:, None, None]), bias)
    return to_tokens(result).reshape(*tokens.shape[:-1], -1)


def map_samples(x: Tensor, *others: Tensor, function: Callable[..., Tensor], sample_size: int) -> Tensor:
    """Without gradients, process as many samples at a time as keep the largest tensor in the cache."""
    if torch.is_grad_enabled():
        return function(x, *others)
    sample_count = max(CACHED_VALUES // sample_size, 1)
    chunks = zip(*(batch.split(sample_count) for batch in (x, *others)), strict=True)
    return concatenate([function(*chunk) for chunk in chunks], dim=0)


def argmax(logits: Tensor) -> Tensor:
    """NumPy's is several times as fast as torch's."""
    return torch.from_numpy(logits.numpy().argmax(-1))
