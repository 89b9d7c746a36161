"""Launches the kernels that turn a network's outputs into labels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nnunetv2_msr.ops.cuda import logits_kernels as kernels
from nnunetv2_msr.ops.cuda.launch import launch
from nnunetv2_msr.ops.cuda.tiling import divide_up, round_to_power_of_two
from nnunetv2_msr.ops.logits import Flip, Head, Sampling

ACCUMULATE_OPTIONS = {"BLOCK_P": 64, "BLOCK_C": 32, "num_stages": 1}
ARGMAX_TILE = 512
MAX_BLOCK_K = 32


def accumulate_tile(
    outputs: Tensor,
    flips: Sequence[Flip],
    corner: Sequence[int],
    head: Head | None,
    weights: Sequence[Tensor],
    scale: float,
    sums: Tensor,
) -> None:
    *size, class_count = sums.shape
    if sums.device != outputs.device:
        return NotImplemented
    flip_bits = sum(1 << 3 * index + axis for index, flip in enumerate(flips) for axis in flip)
    block_k = min(round_to_power_of_two(class_count, 16), MAX_BLOCK_K)
    launch(
        kernels.accumulate_tile,
        (divide_up(math.prod(size), ACCUMULATE_OPTIONS["BLOCK_P"]), divide_up(class_count, block_k)),
        *(outputs, *(head or (outputs, outputs)), sums, *weights, *size, *corner, *outputs.shape, *outputs.stride()),
        *(*sums.stride()[:2], class_count, flip_bits, scale),
        HEAD=head is not None,
        BLOCK_K=block_k,
        **ACCUMULATE_OPTIONS,
    )


def interpolate_argmax(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    logits, positions = logits.contiguous(), [sampling.positions for sampling in samplings]
    labels = logits.new_empty(*map(len, positions), dtype=torch.int32)
    class_count = logits.shape[-1]
    block_k = 4 if class_count <= 8 else 16
    block_p = ARGMAX_TILE // block_k
    launch(
        kernels.interpolate_argmax,
        (divide_up(labels.numel(), block_p),),
        *(logits, labels, *positions, *labels.shape, *logits.stride()[:2], class_count),
        BLOCK_P=block_p,
        BLOCK_K=block_k,
    )
    return labels
