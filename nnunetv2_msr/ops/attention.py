"""Attention, and MSR-SA's keys and values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunetv2_msr.ops.dispatch import dispatch
from nnunetv2_msr.ops.layout import concatenate


@dispatch
def attend(queries: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor | None = None) -> Tensor:
    """Apply scaled dot-product attention, from (B, G, tokens, head width) to (B, tokens, G, head width)."""
    return F.scaled_dot_product_attention(queries, keys, values, key_mask).transpose(1, 2)


class Windows(NamedTuple):
    """One level's sampled points, group after group. Padding repeats the same point of an earlier window."""

    token_count: int  # the level's length in the sequence
    rows: Tensor  # (windows, points), as position * G + group
    mean_weights: Tensor  # (windows, points, 1), zero for padding
    counts: Sequence[int]  # the windows of each group
    bounds: Tensor  # the cumulative counts, starting at 0


def _pool_level(tokens: Tensor, weight: Tensor, windows: Windows, use_max: bool) -> Tensor:
    rows = tokens.reshape(tokens.shape[0], -1, weight.shape[-1])
    points = rows.index_select(1, windows.rows.flatten()).unflatten(1, windows.rows.shape)
    if not use_max:
        points = points * windows.mean_weights.to(points.dtype)
    by_group = zip(points.split(list(windows.counts), dim=1), weight.unbind(), strict=True)
    mapped = [F.linear(group, matrix) for group, matrix in by_group]
    return torch.stack([x.amax(dim=1) if use_max else x.sum(dim=1) for x in mapped], dim=1)


@dispatch
def pool_window_keys(
    sequence: Tensor, weights: Sequence[Tensor], levels: Sequence[Windows], use_max: bool
) -> tuple[Tensor, Tensor]:
    """Map each group's sampled points linearly, and take their maximum or mean over the windows.

    Args:
        sequence: (B, tokens, width), with the values of one level after another.
        weights: Each level's (G, outputs, inputs), where the level has G * inputs channels.
        levels: Each level's windows.
        use_max: Whether to take the maximum.

    Returns:
        `sequence`, for use as the queries alone, because an implementation may add to its gradient in place.
        And the pooled points of all levels, as (B, G, points, outputs).
    """
    parts = sequence.split([level.token_count for level in levels], dim=1) if len(levels) > 1 else [sequence]
    pooled = [_pool_level(*level, use_max) for level in zip(parts, weights, levels, strict=True)]
    return sequence, concatenate(pooled, dim=2)
