"""Upsampling that writes straight into its join with the skip, and weight gradients that include the bias's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.ops.cuda import matmul_kernels as kernels
from nnunetv2_msr.ops.cuda.launch import launch, register_operator
from nnunetv2_msr.ops.cuda.tiling import as_rows, divide_up, has_fast_dot, pad_axes, split_rows, to_compute_tokens
from nnunetv2_msr.ops.layout import to_map, to_tokens
from nnunetv2_msr.ops.precision import get_compute_dtype

FORWARD_OPTIONS = {"BLOCK_R": 64, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 2}
INPUT_GRADIENT_OPTIONS = {"BLOCK_R": 64, "BLOCK_N": 64, "BLOCK_K": 128, "num_warps": 4, "num_stages": 3}
# For the parameters' gradients, by (BLOCK_N, BLOCK_K): rows per tile, warps, pipeline stages, and programs.
GRADIENT_TILES = {
    (64, 64): (64, 4, 3, 396),
    (128, 128): (64, 8, 3, 132),
    (128, 64): (64, 4, 3, 264),
    (256, 64): (64, 8, 2, 132),
}
MIN_CHUNK_SIZE = 512
# With fewer rows, cuBLAS and a separate sum are as fast.
MIN_LINEAR_ROWS = 8192
# Up to here, one pass over an upsampling's gradient gives both the input's and the matrix's.
MAX_SINGLE_PASS_OUTPUTS = 256


def _get_sizes(x: Tensor, matrix: Tensor, stride: list[int]) -> tuple[int, ...]:
    height, width = x.shape[-3:-1] if stride else (1, 1)
    return len(matrix) // math.prod(stride), *matrix.shape, math.prod(x.shape[:-1]), height, width, *pad_axes(stride, 1)


def _count_tiles(x: Tensor, options: dict[str, int], column_count: int, block: str) -> tuple[int]:
    return (divide_up(math.prod(x.shape[:-1]), options["BLOCK_R"]) * divide_up(column_count, options[block]),)


@register_operator
def upsample_forward(
    x: Tensor, matrix: Tensor, bias: Tensor | None, skip: Tensor | None, stride: list[int], add: bool
) -> Tensor:
    sizes, concatenate = _get_sizes(x, matrix, stride), skip is not None and not add
    size = [length * step for length, step in zip(x.shape[1:-1], stride, strict=True)]
    y = x.new_empty(len(x), *size, sizes[0] * (1 + concatenate))
    launch(
        kernels.upsample_forward,
        _count_tiles(x, FORWARD_OPTIONS, len(matrix), "BLOCK_N"),
        *(x, matrix, x.new_empty(1, dtype=torch.float32) if bias is None else bias, x if skip is None else skip, y),
        *(y.shape[-1], *sizes, int(bias is not None), int(skip is not None and add), int(concatenate)),
        **FORWARD_OPTIONS,
    )
    return y


@register_operator
def matmul_backward(x: Tensor, matrix: Tensor, dy: Tensor, stride: list[int]) -> tuple[Tensor, Tensor]:
    """Returns dx, and the flat gradients of `matrix` and its biases. A linear layer has an empty `stride`."""
    dy, sizes, (output_count, input_count) = as_rows(dy), _get_sizes(x, matrix, stride), matrix.shape
    is_single_pass = bool(stride) and output_count <= MAX_SINGLE_PASS_OUTPUTS and input_count <= 64
    dx = torch.empty_like(x) if stride else (dy @ matrix).view(x.shape)
    if stride and not is_single_pass:
        grid = _count_tiles(x, INPUT_GRADIENT_OPTIONS, input_count, "BLOCK_K")
        launch(kernels.upsample_input_gradient, grid, dy, matrix, dx, dy.stride(0), *sizes, **INPUT_GRADIENT_OPTIONS)
    if is_single_pass:
        block_n, block_k = 128 if output_count <= 128 else 256, 64
    else:
        block_n = block_k = 128 if min(output_count, input_count) > 64 else 64
    block_r, warp_count, stage_count, program_count = GRADIENT_TILES[block_n, block_k]
    tile_count = divide_up(output_count, block_n) * divide_up(input_count, block_k)
    row_count = math.prod(x.shape[:-1])
    max_chunk_count = min(program_count // tile_count, row_count // MIN_CHUNK_SIZE)
    chunk_count, chunk_size = split_rows(row_count, block_r, max_chunk_count)
    partials = x.new_empty(chunk_count, output_count * (input_count + 1), dtype=torch.float32)
    launch(
        kernels.parameter_gradients,
        (tile_count, chunk_count),
        *(dy, x, matrix, dx if is_single_pass else x, partials, dy.stride(0), *sizes, chunk_size),
        UPSAMPLE=bool(stride),
        WRITE_DX=is_single_pass,
        BLOCK_R=block_r,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=warp_count,
        num_stages=stage_count,
    )
    return dx, partials.sum(0) if chunk_count > 1 else partials[0]


def _split_gradients(flat: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    return flat[: matrix.numel()].view(matrix.shape), flat[matrix.numel() :]


class _Upsample(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, skip: Tensor | None, stride: list[int], add: bool
    ) -> Tensor:
        matrix = matrix.to(x.dtype, memory_format=torch.contiguous_format).contiguous()
        ctx.save_for_backward(x, matrix)
        ctx.stride, ctx.add, ctx.has_bias, ctx.has_skip = stride, add, bias is not None, skip is not None
        return upsample_forward(x, matrix, bias, skip, stride, add)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix), dy = ctx.saved_tensors, gradients[0]
        dy, d_skip = (dy, None) if not ctx.has_skip else (dy, dy) if ctx.add else dy.chunk(2, dim=-1)
        dx, d_parameters = matmul_backward(x, matrix, dy, ctx.stride)
        d_matrix, d_bias = _split_gradients(d_parameters, matrix)
        return dx, d_matrix, d_bias.view(-1, dy.shape[-1]).sum(0) if ctx.has_bias else None, d_skip, None, None


def upsample(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    skip: Tensor | None = None,
    add: bool = False,
) -> Tensor:
    is_matrix = weight.ndim == 2
    matrix = weight if is_matrix else to_tokens(weight).flatten(1).T
    size = [length * step for length, step in zip(x.shape[2:], stride, strict=True)]
    channel_count = len(matrix) // math.prod(stride)
    needs_crop = skip is not None and list(skip.shape[1:]) != [channel_count, *size]
    if needs_crop or channel_count % kernels.VECTOR.value or (is_matrix and bias is not None) or not has_fast_dot(x):
        return NotImplemented
    skip = None if skip is None else to_compute_tokens(skip)
    return to_map(_Upsample.apply(to_compute_tokens(x), matrix, bias, skip, list(stride), add))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx, d_parameters = matmul_backward(x, weight, gradients[0], [])
        return dx, *_split_gradients(d_parameters, weight)


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    has_gradient = torch.is_grad_enabled() and weight.requires_grad
    if bias is None or not has_gradient or math.prod(tokens.shape[:-1]) < MIN_LINEAR_ROWS or not has_fast_dot(tokens):
        return NotImplemented
    return _Linear.apply(tokens.to(get_compute_dtype(tokens)).contiguous(), weight, bias)
