"""Norms that include their activation, and keep the channels-last layout and the precision of their input."""

import torch
from torch import Tensor, nn

from nnunetv2_msr import ops

LEAKY_SLOPE = 0.01


class LayerNorm(nn.LayerNorm):
    def forward(self, tokens: Tensor, gelu: bool = False) -> Tensor:
        return ops.layer_norm(tokens, self.weight, self.bias, self.eps, gelu)

    def add_and_normalize(
        self, stream: Tensor, branch: Tensor | None = None, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream after adding `branch`, scaled for each sample by `scales`, and its norm."""
        return ops.add_layer_norm(stream, branch, scales, self.weight, self.bias, self.eps)


class InstanceNorm(nn.Module):
    """Instance norm, an optional residual, and LeakyReLU.

    Args:
        width: The number of channels.
        eps: Added to the variance.
        affine: Whether to learn a weight and a bias.
        negative_slope: LeakyReLU's slope, where 1 is no activation.
        inplace: Whether the input may be overwritten.
    """

    def __init__(
        self, width: int, eps: float = 1e-5, affine: bool = False, negative_slope: float = 1.0, inplace: bool = False
    ) -> None:
        super().__init__()
        self.eps, self.negative_slope, self.inplace = eps, negative_slope, inplace
        self.weight = nn.Parameter(torch.ones(width)) if affine else None
        self.bias = nn.Parameter(torch.zeros(width)) if affine else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.instance_norm(x, self.weight, self.bias, self.eps, self.negative_slope, residual, self.inplace)
