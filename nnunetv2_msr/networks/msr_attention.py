"""MSR-SA (Wang et al., equations 1-11) and MISSFormer's spatial-reduction attention.

Both take a list of levels, each as tokens, and let every position attend to keys drawn from all of them. An encoder
or decoder block has one level; the context bridge has several, split into tokens of the first level's width.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from nnunetv2_msr import ops
from nnunetv2_msr.networks.geometry import Shape
from nnunetv2_msr.networks.layers import Linear, create_conv
from nnunetv2_msr.networks.norms import LayerNorm
from nnunetv2_msr.ops.layout import concatenate, pad_to_multiple, to_map, to_tokens

Fusion = Literal["max", "mean"]


def compute_sample_points(grid: Shape, samples: Shape, dilation: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat positions of the sampled points as (windows, points), and a mask of those inside `grid`.

    A point past the edge repeats the same point of an earlier window, so padding never affects the maximum.
    """
    positions, is_inside = np.zeros((1, 1), dtype=np.int64), np.ones((1, 1), dtype=bool)
    for size, count in zip(grid, samples, strict=True):
        count = min(count, size)
        step = min(dilation, (size - 1) // (count - 1)) if count > 1 else 1
        offsets = np.arange(count) * step
        points = np.arange(0, size, offsets[-1] + 1)[:, None] + offsets
        is_inside = np.kron(is_inside, points < size)
        points = np.where(points < size, points, offsets)
        positions = (positions[:, None, :, None] * size + points[None, :, None, :]).reshape(is_inside.shape)
    return positions, is_inside


def _create_group_weights(groups: int, out_width: int, in_width: int) -> nn.Parameter:
    bound = in_width**-0.5
    return nn.Parameter(torch.empty(groups, out_width, in_width).uniform_(-bound, bound))


class WindowKeys(nn.Module):
    """One level's windows, and the projections of their points to concatenated keys and values (equations 3-9)."""

    rows: Tensor
    mean_weights: Tensor
    bounds: Tensor

    def __init__(
        self, width: int, token_width: int, *, grid: Shape, samples: Shape, dilations: Sequence[int], fusion: Fusion
    ) -> None:
        super().__init__()
        groups = len(dilations)
        self.fusion, self.token_count = fusion, math.prod(grid) * width // token_width
        self.weight = _create_group_weights(groups, 2 * token_width // groups, width // groups)
        positions, is_inside = zip(
            *(compute_sample_points(grid, samples, dilation) for dilation in dilations), strict=True
        )
        self.windows = [len(points) for points in positions]
        # One gather serves all groups: a row is one group's channels at one position.
        rows = np.concatenate([points * groups + group for group, points in enumerate(positions)])
        mean_weights = np.concatenate([mask / mask.sum(axis=0) for mask in is_inside])[..., None]
        self.register_buffer("rows", torch.tensor(rows), persistent=False)
        self.register_buffer("mean_weights", torch.tensor(mean_weights, dtype=torch.float32), persistent=False)
        self.register_buffer("bounds", torch.tensor(np.cumsum([0, *self.windows])).int(), persistent=False)

    def get_windows(self) -> ops.Windows:
        return ops.Windows(self.token_count, self.rows, self.mean_weights, self.windows, self.bounds)


class ReducedKeys(nn.Module):
    """MISSFormer's keys and values: one for each cell of `ratio` positions."""

    def __init__(self, width: int, token_width: int, *, ratio: Shape, heads: int) -> None:
        super().__init__()
        self.ratio, self.heads = ratio, heads
        self.reduce = create_conv(width, width, ratio, stride=ratio, padding=0) if math.prod(ratio) > 1 else None
        self.norm = LayerNorm(width) if self.reduce else nn.Identity()
        self.key_value = Linear(width, 2 * token_width)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.reduce is not None:
            tokens = to_tokens(self.reduce(pad_to_multiple(to_map(tokens), self.ratio)))
        return self.key_value(self.norm(tokens)).flatten(1, -2).unflatten(-1, (self.heads, -1)).transpose(1, 2)


class Attention(nn.Module):
    """Equations 10 and 11, on the keys of all levels."""

    def __init__(self, token_width: int, heads: int, keys: Sequence[nn.Module]) -> None:
        super().__init__()
        self.heads = heads
        self.keys: Any = nn.ModuleList(keys)
        self.output = Linear(token_width, token_width)

    def compute_operands(self, sequence: Tensor, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries as (B, tokens, token width), and keys and values as (B, G, points, head width)."""
        raise NotImplementedError

    def forward(self, sequence: Tensor, levels: Sequence[Tensor]) -> Tensor:
        """`sequence` is (B, tokens, token width), and `levels` holds the same values in each level's shape."""
        queries, keys, values = self.compute_operands(sequence, levels)
        queries = queries.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        return self.output(ops.attend(queries, keys, values).flatten(2))


class MultiScaleAttention(Attention):
    def __init__(self, token_width: int, heads: int, keys: Sequence[nn.Module]) -> None:
        super().__init__(token_width, heads, keys)
        self.query = _create_group_weights(heads, token_width // heads, token_width // heads)

    def compute_operands(self, sequence: Tensor, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        weights, windows = [level.weight for level in self.keys], [level.get_windows() for level in self.keys]
        queries, pooled = ops.pool_window_keys(sequence, weights, windows, self.keys[0].fusion == "max")
        keys, values = pooled.chunk(2, dim=-1)
        # (W x) . k = x . (k W), so equation 2 runs on the few keys and not on every position.
        mapped = keys.transpose(0, 1).flatten(1, 2) @ self.query
        return queries, mapped.unflatten(1, (keys.shape[0], keys.shape[2])).transpose(0, 1), values


class ReducedAttention(Attention):
    def __init__(self, token_width: int, heads: int, keys: Sequence[nn.Module]) -> None:
        super().__init__(token_width, heads, keys)
        self.query = Linear(token_width, token_width)

    def compute_operands(self, sequence: Tensor, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = concatenate([reduce(x) for reduce, x in zip(self.keys, levels, strict=True)], 2).chunk(2, dim=-1)
        return self.query(sequence), keys, values
