"""Launches the depthwise convolution kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from nnunetv2_msr.ops.cuda import depthwise_kernels as kernels
from nnunetv2_msr.ops.cuda.launch import launch, register_operator
from nnunetv2_msr.ops.cuda.tiling import divide_up, pad_axes, to_compute_tokens
from nnunetv2_msr.ops.layout import to_map

FORWARD_OPTIONS = {"STAGES": 3, "BLOCK_W": 16, "BLOCK_C": 64, "num_warps": 4}
BACKWARD_OPTIONS = {"STAGES": 3, "BLOCK_W": 8, "BLOCK_C": 64, "num_warps": 4}


@register_operator
def run_depthwise_conv(source: Tensor, weight: Tensor, bias: Tensor, x: Tensor | None) -> tuple[Tensor, Tensor]:
    """With the input `x`, `source` is the output's gradient, and the results are the input's and the parameters'."""
    options = FORWARD_OPTIONS if x is None else BACKWARD_OPTIONS
    size, channel_count, tap_count = pad_axes(list(source.shape[1:-1]), 1), len(weight), math.prod(weight.shape[2:])
    column_count = len(source) * size[0] * size[2]
    block_count = divide_up(column_count, options["BLOCK_W"])
    output, partials = (
        torch.empty_like(source),
        bias.new_empty(1 if x is None else (block_count, tap_count + 1, channel_count)),
    )
    launch(
        kernels.depthwise_conv,
        (block_count * divide_up(channel_count, options["BLOCK_C"]),),
        *(source, weight, bias, output, source if x is None else x, partials, channel_count, column_count, *size),
        BACKWARD=x is not None,
        KERNEL_Z=tap_count // 9,
        **options,
    )
    return output, partials if x is None else partials.sum(0)


class _DepthwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        return run_depthwise_conv(x, weight, bias, None)[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        dx, d_parameters = run_depthwise_conv(gradients[0].contiguous(), weight, bias, x)
        return dx, d_parameters[:-1].T.reshape(weight.shape), d_parameters[-1]


def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if pad_axes(list(weight.shape[2:]), 1) not in ([1, 3, 3], [3, 3, 3]):
        return NotImplemented
    return to_map(_DepthwiseConv.apply(to_compute_tokens(x), weight.float().contiguous(), bias.float()))
