"""Launches Muon's kernels, and spreads its many small matrix products over several streams."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle

import torch
from torch import Tensor

from nnunetv2_msr.ops.cuda import optimizer_kernels as kernels
from nnunetv2_msr.ops.cuda.launch import launch
from nnunetv2_msr.ops.cuda.tiling import divide_up

BLOCK = 2048
SIDE_STREAM_COUNT = 4  # each takes a cuBLAS workspace


def _launch_elementwise(kernel: object, tensors: Sequence[Tensor], *scalars: float) -> None:
    count = tensors[0].numel()
    launch(kernel, (divide_up(count, BLOCK),), *tensors, count, *scalars, BLOCK=BLOCK)


def update_momentum(
    is_finite: Tensor,
    gradients: Sequence[Tensor],
    buffers: Sequence[Tensor],
    divisor: Tensor,
    momentum: float,
    dtype: torch.dtype,
) -> Tensor:
    if not all(buffer.is_contiguous() for buffer in buffers):
        return NotImplemented
    directions = is_finite.new_empty(len(buffers), *buffers[0].shape, dtype=dtype)
    for gradient, buffer, direction in zip(gradients, buffers, directions, strict=True):
        tensors = (gradient.contiguous(), buffer, direction, divisor, is_finite)
        _launch_elementwise(kernels.update_momentum, tensors, momentum)
    return directions


def apply_update(rate: Tensor, weights: Sequence[Tensor], directions: Tensor, scale: float, decay: float) -> None:
    if not all(weight.is_contiguous() for weight in weights):
        return NotImplemented
    for weight, direction in zip(weights, directions.contiguous(), strict=True):
        _launch_elementwise(kernels.apply_update, (weight, direction, rate), float(scale), float(decay))


@cache
def _get_side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(SIDE_STREAM_COUNT)]


def run_independent(anchor: Tensor, tasks: Sequence[Callable[[], None]]) -> None:
    if not anchor.is_cuda:
        return NotImplemented
    main, streams = torch.cuda.current_stream(anchor.device), _get_side_streams(anchor.device)
    for stream in streams:
        stream.wait_stream(main)
    for task, stream in zip(tasks, cycle(streams)):
        with torch.cuda.stream(stream):
            task()
    for stream in streams:
        main.wait_stream(stream)
