"""Launches the kernels of max pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnunetv2_msr.ops.cuda import pool_kernels as kernels
from nnunetv2_msr.ops.cuda.launch import launch, register_operator
from nnunetv2_msr.ops.cuda.tiling import divide_up, pad_axes
from nnunetv2_msr.ops.layout import to_map, to_tokens

BLOCKS = {"BLOCK_R": 32, "BLOCK_C": 64}


def _get_size(tokens: Tensor) -> list[int]:
    return pad_axes(list(tokens.shape[1:-1]), 1)


def _launch_on_rows(kernel: Any, output: Tensor, tensors: Sequence[Tensor], *scalars: int) -> None:
    row_count, channel_count = math.prod(output.shape[:-1]), output.shape[-1]
    grid = (divide_up(row_count, BLOCKS["BLOCK_R"]) * divide_up(channel_count, BLOCKS["BLOCK_C"]),)
    launch(kernel, grid, *tensors, channel_count, row_count, *scalars, **BLOCKS)


@register_operator
def max_pool_forward(x: Tensor, stride: list[int], overlap: bool) -> tuple[Tensor, Tensor]:
    y = x.new_empty(len(x), *map(divide_up, x.shape[1:-1], stride), x.shape[-1])
    argmax, geometry = torch.empty_like(y, dtype=torch.int8), (*_get_size(x), *_get_size(y), *pad_axes(stride, 1))
    _launch_on_rows(kernels.max_pool_forward, y, (x, y, argmax), *geometry, int(overlap))
    return y, argmax


@register_operator
def max_pool_backward(dy: Tensor, argmax: Tensor, shape: list[int], stride: list[int], overlap: bool) -> Tensor:
    dx = dy.new_empty(shape)
    geometry = (*_get_size(dx), *_get_size(dy), *pad_axes(stride, 1))
    _launch_on_rows(kernels.max_pool_backward, dx, (dy, argmax, dx), *geometry, int(overlap))
    return dx


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stride: list[int], overlap: bool) -> Tensor:
        y, argmax = max_pool_forward(x, stride, overlap)
        ctx.save_for_backward(argmax)
        ctx.geometry = (list(x.shape), stride, overlap)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return max_pool_backward(gradients[0].contiguous(), *ctx.saved_tensors, *ctx.geometry), None, None


def max_pool(x: Tensor, stride: Sequence[int], overlap: bool) -> Tensor:
    if max(stride) > 2:
        return NotImplemented
    return to_map(_MaxPool.apply(to_tokens(x).contiguous(), list(stride), overlap))
