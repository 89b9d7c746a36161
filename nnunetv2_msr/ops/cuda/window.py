"""Launches the kernels of MSR-SA's keys and values."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nnunetv2_msr.ops.attention import Windows
from nnunetv2_msr.ops.cuda import window_kernels as kernels
from nnunetv2_msr.ops.cuda.launch import launch
from nnunetv2_msr.ops.cuda.tiling import divide_up, has_fast_dot, split_rows
from nnunetv2_msr.ops.precision import get_compute_dtype

BLOCK_P, BLOCK_N, BLOCK_K = 64, 64, 32
OPTIONS = {"BLOCK_P": BLOCK_P, "BLOCK_N": BLOCK_N, "BLOCK_K": BLOCK_K}
PROGRAM_COUNT = 396


def _get_sizes(x: Tensor, weight: Tensor, windows: Windows, y: Tensor) -> tuple[int, ...]:
    group_count, output_count, input_count = weight.shape
    return x.stride(0), output_count, input_count, group_count, windows.rows.shape[1], y.stride(1) // output_count


def _pool_level(windows: Windows, weight: Tensor, x: Tensor, y: Tensor, argmax: Tensor) -> None:
    grid = (len(x) * len(weight) * divide_up(y.shape[2], BLOCK_P) * divide_up(y.shape[3], BLOCK_N),)
    tensors = (x, weight, windows.rows, windows.bounds, y, argmax)
    launch(kernels.window_max_forward, grid, *tensors, *_get_sizes(x, weight, windows, y), **OPTIONS)


def _backpropagate_level(windows: Windows, weight: Tensor, x: Tensor, dx: Tensor, dy: Tensor, argmax: Tensor) -> Tensor:
    """Add to `dx`, and return the weight's gradient."""
    sizes, input_block_count = _get_sizes(x, weight, windows, dy), divide_up(weight.shape[2], BLOCK_K)
    grid = (len(x) * len(windows.rows) * divide_up(dy.shape[2], BLOCK_P) * input_block_count,)
    tensors = (dy, argmax, weight, windows.rows, windows.mean_weights, dx)
    launch(kernels.window_max_input_gradient, grid, *tensors, *sizes, len(windows.rows), **OPTIONS)

    tile_count = len(weight) * divide_up(weight.shape[1], BLOCK_N) * input_block_count
    chunk_count, chunk_size = split_rows(len(x), 1, PROGRAM_COUNT // tile_count)
    partials = x.new_empty(chunk_count, *weight.shape, dtype=torch.float32)
    arguments = (dy, argmax, x, windows.rows, windows.bounds, partials, *sizes, len(x), chunk_size)
    launch(kernels.window_max_weight_gradient, (chunk_count * tile_count,), *arguments, **OPTIONS)
    return partials.sum(0)


def _split_levels(
    levels: Sequence[Windows], weights: Sequence[Tensor], sequences: Sequence[Tensor], pooled: Sequence[Tensor]
) -> Iterator[tuple[Any, ...]]:
    """Yield each level's windows and weight, and its slices of `sequences` and `pooled`."""
    slices = [x.split([level.token_count for level in levels], dim=1) for x in sequences]
    slices += [y.split([level.rows.shape[1] for level in levels], dim=2) for y in pooled]
    return zip(levels, weights, *slices, strict=True)


class _WindowMax(torch.autograd.Function):
    """Also returns its input, so that the backward kernel can add to the queries' gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, levels: Sequence[Windows], *weights: Tensor) -> tuple[Tensor, Tensor]:
        matrices = [weight.to(x.dtype).contiguous() for weight in weights]
        y = x.new_empty(len(x), len(weights[0]), sum(level.rows.shape[1] for level in levels), weights[0].shape[1])
        argmax = torch.empty_like(y, dtype=torch.int16)
        for arguments in _split_levels(levels, matrices, [x], [y, argmax]):
            _pool_level(*arguments)
        ctx.save_for_backward(x, argmax, *matrices)
        ctx.levels = levels
        return x.view_as(x), y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, argmax, *matrices = ctx.saved_tensors
        dx, dy = (gradient.contiguous() for gradient in gradients)
        levels = _split_levels(ctx.levels, matrices, [x, dx], [dy, argmax])
        return dx, None, *(_backpropagate_level(*arguments) for arguments in levels)


def pool_window_keys(
    sequence: Tensor, weights: Sequence[Tensor], levels: Sequence[Windows], use_max: bool
) -> tuple[Tensor, Tensor]:
    """The compiler cannot trace a gradient that changes in place, and fuses the reference itself."""
    fits_int16 = all(len(level.rows) < 2**15 for level in levels)
    if not (use_max and fits_int16 and has_fast_dot(sequence)) or torch.compiler.is_compiling():
        return NotImplemented
    return _WindowMax.apply(sequence.to(get_compute_dtype(sequence)).contiguous(), levels, *weights)
