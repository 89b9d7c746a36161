"""Norms with their activations and residual additions. All keep the channels-last layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.ops.dispatch import dispatch
from nnunetv2_msr.ops.layers import conv
from nnunetv2_msr.ops.layout import activate_, channels_last, concatenate
from nnunetv2_msr.ops.precision import autocast

# On smaller maps, a call for each sample costs more than converting the layout twice.
MIN_POSITIONS_FOR_LOOP = 2**16


@dispatch
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    negative_slope: float = 1.0,
    residual: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """Return leaky_relu(instance_norm(x) + residual). With `inplace`, an implementation may overwrite `x`."""
    arguments = (weight, bias, None, None, True, 0.0, eps)
    if torch.compiler.is_compiling() or (math.prod(x.shape[2:]) < MIN_POSITIONS_FOR_LOOP and len(x) > 1):
        y = torch.instance_norm(x, *arguments, True).contiguous(memory_format=channels_last(x.ndim - 2))
    else:  # a sample's batch norm stays channels-last
        y = concatenate([torch.native_batch_norm(sample, *arguments)[0] for sample in x.split(1)], dim=0)
    return activate_(y, negative_slope, residual)


@dispatch
def conv_norm(
    x: Tensor,
    kernel: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    negative_slope: float,
) -> Tensor:
    """Apply a convolution without bias to an image of few channels, and then `instance_norm`."""
    return instance_norm(conv(x, kernel, None, stride, padding), weight, bias, eps, negative_slope, inplace=True)


@dispatch
def layer_norm(tokens: Tensor, weight: Tensor, bias: Tensor, eps: float, gelu: bool = False) -> Tensor:
    """Normalize the last axis, optionally followed by GELU."""
    with autocast(tokens.device, torch.float32):  # CUDA's autocast would return float32, which doubles the memory
        y = F.layer_norm(tokens, weight.shape, weight.to(tokens.dtype), bias.to(tokens.dtype), eps)
    if not gelu:
        return y
    return F.gelu(y) if y.requires_grad else torch.ops.aten.gelu_(y)


@dispatch
def add_branch(tokens: Tensor, branch: Tensor, scales: Tensor | None) -> Tensor:
    """Add a residual branch. `scales` holds a factor for each sample, for stochastic depth."""
    return tokens + (branch if scales is None else branch * scales.view(-1, *[1] * (branch.ndim - 1)))


@dispatch
def add_layer_norm(
    tokens: Tensor, branch: Tensor | None, scales: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the residual stream after `add_branch`, if there is a `branch`, and its layer norm."""
    tokens = tokens if branch is None else add_branch(tokens, branch, scales)
    return tokens, layer_norm(tokens, weight, bias, eps)
