"""Launches the layer norm kernels, for a norm, a residual addition, or both."""

import math
from typing import Any

import torch
from torch import Tensor

from nnunetv2_msr.ops.cuda import layer_norm_kernels as kernels
from nnunetv2_msr.ops.cuda.launch import launch, register_operator
from nnunetv2_msr.ops.cuda.tiling import divide_up, round_to_power_of_two, split_rows
from nnunetv2_msr.ops.precision import get_compute_dtype

FORWARD_TILE, BACKWARD_TILE = 2048, 1024
PROGRAM_COUNT = 1056
MIN_CHUNK_ROWS = 8  # keeps the partial sums small beside the gradient
MAX_CHANNELS = 8192


def _get_options(channel_count: int, tile: int) -> dict[str, int]:
    block_c = round_to_power_of_two(channel_count, 32)
    return {"BLOCK_R": max(tile // block_c, 1), "BLOCK_C": block_c, "num_warps": 4 if block_c <= 2048 else 8}


def _get_sizes(x: Tensor) -> tuple[int, int, int]:
    return math.prod(x.shape[:-1]), math.prod(x.shape[1:-1]), x.shape[-1]


@register_operator
def layer_norm_forward(
    x: Tensor,
    branch: Tensor | None,
    scales: Tensor | None,
    affine: list[Tensor],
    eps: float,
    gelu: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns the stream if there is a `branch`, and the norm in `dtype` if there is `affine`."""
    sizes, options = _get_sizes(x), _get_options(x.shape[-1], FORWARD_TILE)
    stream, y = x.new_empty(1 if branch is None else x.shape), x.new_empty(x.shape if affine else 1, dtype=dtype)
    flags = (int(branch is not None), int(scales is not None), int(bool(affine)), int(gelu))
    branch = y if branch is None else branch if branch[0].is_contiguous() else branch.contiguous()
    inputs = (x, branch, y if scales is None else scales, *(affine or [x.new_empty(1, dtype=torch.float32)] * 2))
    grid = (divide_up(sizes[0], options["BLOCK_R"]),)
    launch(kernels.layer_norm_forward, grid, *inputs, stream, y, branch.stride(0), *sizes, eps, *flags, **options)
    return stream, y


@register_operator
def layer_norm_backward(
    stream: Tensor,
    scales: Tensor | None,
    affine: list[Tensor],
    d_stream: Tensor | None,
    dy: Tensor | None,
    eps: float,
    gelu: bool,
    has_branch: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of x (if there is `affine`), the branch (if `has_branch`), and weight and bias."""
    sizes, options = _get_sizes(stream), _get_options(stream.shape[-1], BACKWARD_TILE)
    chunk_count, chunk_size = split_rows(sizes[0], max(options["BLOCK_R"], MIN_CHUNK_ROWS), PROGRAM_COUNT)
    dx = stream.new_empty(stream.shape if affine else 1)
    d_branch = stream.new_empty(stream.shape if has_branch else 1, dtype=dtype)
    d_affine = stream.new_empty((chunk_count, 2, sizes[2]) if affine else 1, dtype=torch.float32)
    launch(
        kernels.layer_norm_backward,
        (chunk_count,),
        stream,
        d_branch if scales is None else scales,
        *(affine or [d_affine] * 2),
        stream if d_stream is None else d_stream,
        d_branch if dy is None else dy,
        *(dx, d_branch, d_affine, *sizes, chunk_size, eps),
        *map(int, (d_stream is not None, bool(affine), has_branch, scales is not None, bool(affine), gelu)),
        **options,
    )
    return dx, d_branch, d_affine.sum(0) if affine else d_affine


class _AddLayerNorm(torch.autograd.Function):
    """Also returns an unchanged stream, so that the backward kernel receives its gradient and adds it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        scales: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        stream, y = layer_norm_forward(x, branch, scales, [weight, bias], eps, False, dtype)
        ctx.save_for_backward(x if branch is None else stream, scales, weight, bias)
        ctx.eps, ctx.has_branch, ctx.dtype = eps, branch is not None, dtype
        return x.view_as(x) if branch is None else stream, y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        stream, scales, *affine = ctx.saved_tensors
        d_stream, dy = (gradient.contiguous() for gradient in gradients)
        is_scaled = ctx.has_branch and (scales is not None or stream.dtype != ctx.dtype)
        dx, d_branch, d_affine = layer_norm_backward(
            stream, scales, affine, d_stream, dy, ctx.eps, False, is_scaled, ctx.dtype
        )
        return dx, d_branch if is_scaled else dx if ctx.has_branch else None, None, *d_affine.unbind(), None, None


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, gelu: bool) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.eps, ctx.gelu = eps, gelu
        return layer_norm_forward(x, None, None, [weight, bias], eps, gelu, x.dtype)[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *affine = ctx.saved_tensors
        dy = gradients[0].contiguous()
        dx, _, d_affine = layer_norm_backward(x, None, affine, None, dy, ctx.eps, ctx.gelu, False, x.dtype)
        return dx, *d_affine.unbind(), None, None


class _AddBranch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, scales: Tensor | None) -> Tensor:
        ctx.save_for_backward(scales)
        ctx.dtype = branch.dtype
        return layer_norm_forward(x, branch, scales, [], 0.0, False, branch.dtype)[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (scales,), d_stream = ctx.saved_tensors, gradients[0].contiguous()
        if scales is None and d_stream.dtype == ctx.dtype:
            return d_stream, d_stream, None
        return d_stream, layer_norm_backward(d_stream, scales, [], d_stream, None, 0.0, False, True, ctx.dtype)[1], None


def layer_norm(tokens: Tensor, weight: Tensor, bias: Tensor, eps: float, gelu: bool = False) -> Tensor:
    if tokens.shape[-1] > MAX_CHANNELS:
        return NotImplemented
    return _LayerNorm.apply(tokens.contiguous(), weight, bias, eps, gelu)


def add_branch(tokens: Tensor, branch: Tensor, scales: Tensor | None) -> Tensor:
    if tokens.shape[-1] > MAX_CHANNELS:
        return NotImplemented
    return _AddBranch.apply(tokens.contiguous(), branch, scales)


def add_layer_norm(
    tokens: Tensor, branch: Tensor | None, scales: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm has autocast's dtype even if the stream is float32, because a matrix product reads it next."""
    if tokens.shape[-1] > MAX_CHANNELS:
        return NotImplemented
    return _AddLayerNorm.apply(tokens.contiguous(), branch, scales, weight, bias, eps, get_compute_dtype(tokens))
