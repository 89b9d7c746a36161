"""Launches the instance norm kernels, for a stored map or for the convolution of an image."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.ops.cuda import instance_norm_kernels as kernels
from nnunetv2_msr.ops.cuda.launch import launch, register_operator
from nnunetv2_msr.ops.cuda.tiling import (
    as_rows,
    divide_up,
    has_fast_dot,
    round_to_power_of_two,
    split_rows,
    to_compute_tokens,
)
from nnunetv2_msr.ops.layout import to_map, to_tokens

FORWARD_TILE, BACKWARD_TILE, CONV_TILE = 4096, 2048, 2048
PROGRAM_COUNT = 2112
# A program reads a map of this size twice in one launch, the second time from the cache.
MAX_SINGLE_LAUNCH_POSITIONS = 1024
MAX_TAPS = 128


class _Launcher:
    """Holds the arguments that both directions and both phases share. `conv` is (kernel, origins, taps), or empty."""

    def __init__(
        self, x: Tensor, conv: list[Tensor], affine: list[Tensor], eps: float, slope: float, residual: bool, tile: int
    ) -> None:
        self.position_count = conv[1].numel() if conv else math.prod(x.shape[1:-1])
        self.channel_count = len(conv[0]) if conv else x.shape[-1]
        self.shape = (len(x), *conv[1].shape, self.channel_count) if conv else x.shape
        block_c = 16 if self.channel_count % 32 else 32
        block_p = (CONV_TILE if conv else tile) // block_c
        slab_count = len(x) * divide_up(self.channel_count, block_c)
        max_chunk_count = 1 if self.position_count <= MAX_SINGLE_LAUNCH_POSITIONS else PROGRAM_COUNT // slab_count
        self.chunk_count, chunk_size = split_rows(self.position_count, block_p, max_chunk_count)
        self.grid = (slab_count * self.chunk_count,)
        self.tensors = (x, *(conv or [x] * 3), *(affine or [x.new_empty(1, dtype=torch.float32)] * 2))
        tap_count = conv[2].numel() if conv else 0
        sizes = (self.position_count, self.channel_count, self.chunk_count, chunk_size, x[0].numel(), tap_count)
        self.scalars = (*sizes, eps, slope, int(bool(affine)))
        block_t = round_to_power_of_two(tap_count, 16) if conv else 0
        self.options = {"RESIDUAL": residual, "BLOCK_P": block_p, "BLOCK_C": block_c, "BLOCK_T": block_t}

    def create_partials(self, *shape: int) -> Tensor:
        return self.tensors[0].new_empty(self.shape[0], self.chunk_count, *shape, dtype=torch.float32)

    def run(self, kernel: Any, *arguments: Any, reduce: bool, apply: bool) -> None:
        launch(kernel, self.grid, *self.tensors, *arguments, *self.scalars, int(reduce), int(apply), **self.options)


@register_operator
def instance_norm_forward(
    x: Tensor, conv: list[Tensor], affine: list[Tensor], residual: Tensor | None, eps: float, slope: float
) -> tuple[Tensor, Tensor]:
    launcher = _Launcher(x, conv, affine, eps, slope, residual is not None, FORWARD_TILE)
    y, sums = x.new_empty(launcher.shape), launcher.create_partials(3, launcher.channel_count)
    is_single = launcher.chunk_count == 1
    if not is_single:
        launcher.run(kernels.instance_norm_forward, sums, x, x, reduce=True, apply=False)
        sums = sums.sum(1, keepdim=True)
    residual = x if residual is None else residual
    launcher.run(kernels.instance_norm_forward, sums, residual, y, reduce=is_single, apply=True)
    return y, sums


@register_operator
def instance_norm_backward(
    x: Tensor,
    conv: list[Tensor],
    affine: list[Tensor],
    sums: Tensor,
    y: Tensor | None,
    dy: Tensor,
    eps: float,
    slope: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`y` is the output of a norm with a residual. Returns the gradients of input or kernel, affine and residual."""
    launcher = _Launcher(x, conv, affine, eps, slope, y is not None, BACKWARD_TILE)
    dy, d_sums = as_rows(dy), launcher.create_partials(2, launcher.channel_count)
    dx = launcher.create_partials(*conv[0].shape) if conv else torch.empty_like(x)
    d_residual = x.new_empty(1 if y is None else x.shape)
    inputs, is_single = (sums, x if y is None else y, dy), launcher.chunk_count == 1
    if not is_single:
        unused = d_sums if conv else x
        launcher.run(kernels.instance_norm_backward, *inputs, d_sums, unused, x, dy.stride(0), reduce=True, apply=False)
        d_sums = d_sums.sum(1, keepdim=True)
    outputs = (d_sums, dx, d_residual)
    launcher.run(kernels.instance_norm_backward, *inputs, *outputs, dy.stride(0), reduce=is_single, apply=True)
    return dx.sum((0, 1)) if conv else dx, d_sums.sum((0, 1)), d_residual


class _InstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        kernel: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        offsets: list[Tensor],
        eps: float,
        slope: float,
    ) -> Tensor:
        conv = [] if kernel is None else [kernel.to(x.dtype).contiguous(), *offsets]
        affine = [] if weight is None or bias is None else [weight, bias]
        y, sums = instance_norm_forward(x, conv, affine, residual, eps, slope)
        ctx.save_for_backward(x, sums, None if residual is None else y, *conv, *affine)
        ctx.conv_count, ctx.eps, ctx.slope = len(conv), eps, slope
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, sums, y, *others = ctx.saved_tensors
        conv, affine = others[: ctx.conv_count], others[ctx.conv_count :]
        dx, d_affine, d_residual = instance_norm_backward(x, conv, affine, sums, y, gradients[0], ctx.eps, ctx.slope)
        d_inputs = (None, dx) if conv else (dx, None)
        d_weight, d_bias = (d_affine[1], d_affine[0]) if affine else (None, None)
        return *d_inputs, d_weight, d_bias, None if y is None else d_residual, None, None, None


def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    negative_slope: float = 1.0,
    residual: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    if negative_slope < 0:
        return NotImplemented
    residual = None if residual is None else to_tokens(residual).to(x.dtype).contiguous()
    return to_map(_InstanceNorm.apply(to_tokens(x).contiguous(), None, weight, bias, residual, [], eps, negative_slope))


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
    if x.requires_grad or kernel[0].numel() > MAX_TAPS or not has_fast_dot(x):
        return NotImplemented
    image = F.pad(to_compute_tokens(x), [0, 0, *(margin for margin in reversed(padding) for _ in range(2))])
    # The offset of each window in a sample of the padded image, and of each tap in a window.
    offsets = torch.arange(image[0].numel(), dtype=torch.int32, device=x.device).view(image.shape[1:])
    shape = kernel.shape[2:]
    starts = [slice(0, size - taps + 1, step) for size, taps, step in zip(offsets.shape, shape, stride, strict=False)]
    tables = [offsets[..., 0][tuple(starts)].contiguous(), offsets[tuple(map(slice, shape))].flatten()]
    matrix = to_tokens(kernel).flatten(1)
    return to_map(_InstanceNorm.apply(image.contiguous(), matrix, weight, bias, None, tables, eps, negative_slope))
