"""What the launchers share: row views, the division of rows among programs, and the choice of tensor cores."""

import torch
from torch import Tensor

from nnunetv2_msr.ops.layout import to_tokens
from nnunetv2_msr.ops.precision import get_compute_dtype


def divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_to_power_of_two(count: int, minimum: int = 1) -> int:
    return max(1 << (count - 1).bit_length(), minimum)


def split_rows(row_count: int, block_size: int, max_chunk_count: int) -> tuple[int, int]:
    """Return (chunk_count, chunk_size), where chunk_size is a multiple of `block_size`."""
    chunk_size = divide_up(row_count, max(max_chunk_count, 1) * block_size) * block_size
    return divide_up(row_count, chunk_size), chunk_size


def as_rows(tokens: Tensor) -> Tensor:
    """Return (rows, C) with adjacent channels. A slice of a concatenation keeps its row stride, and is not copied."""
    rows = tokens.reshape(-1, tokens.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def to_compute_tokens(x: Tensor) -> Tensor:
    """Return a map as contiguous tokens in the dtype that autocast would use."""
    return to_tokens(x).to(get_compute_dtype(x)).contiguous()


def pad_axes(values: list[int], fill: int) -> list[int]:
    """Give a 2D size or stride a leading depth axis."""
    return [fill] * (3 - len(values)) + values


def has_fast_dot(x: Tensor) -> bool:
    """Return whether `tl.dot` runs on tensor cores. Otherwise cuBLAS and cuDNN are faster than our products."""
    return not x.is_cuda or (get_compute_dtype(x).itemsize == 2 and torch.cuda.get_device_capability(x.device)[0] >= 8)
