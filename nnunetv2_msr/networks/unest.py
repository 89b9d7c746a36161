"""UNesT (Yu et al., arXiv:2209.14378): transformers in nested blocks, and a convolutional decoder."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnunetv2_msr import ops
from nnunetv2_msr.networks.base import Decoder, SegmentationNetwork
from nnunetv2_msr.networks.geometry import Shape, ceil_divide, compute_grid_sizes, multiply_strides
from nnunetv2_msr.networks.layers import (
    Expand,
    Linear,
    OnTokens,
    ResidualBlock,
    UpStage,
    create_conv,
    draw_branch_scales,
)
from nnunetv2_msr.networks.msr_blocks import Bridge
from nnunetv2_msr.networks.norms import InstanceNorm, LayerNorm
from nnunetv2_msr.networks.options import UNesTOptions
from nnunetv2_msr.networks.stem import Stem, compute_overlapping_kernel, create_conv_stage
from nnunetv2_msr.ops.layout import crop, pad_to_multiple, to_map, to_tokens

NORM_EPS = 1e-6


def blockify(x: Tensor, window: Shape) -> Tensor:
    """Pad a map to a multiple of `window`, and split it into (B, blocks, tokens, C), both in row-major order."""
    blocks = ceil_divide(x.shape[2:], window)
    split = [length for pair in zip(blocks, window, strict=True) for length in pair]
    tokens = to_tokens(pad_to_multiple(x, window)).reshape(x.shape[0], *split, -1)
    order = [*range(1, len(split), 2), *range(2, len(split) + 1, 2)]
    return tokens.permute(0, *order, -1).reshape(x.shape[0], math.prod(blocks), math.prod(window), -1)


def unblockify(tokens: Tensor, window: Shape, grid: Shape) -> Tensor:
    """Invert `blockify`, and crop the map to `grid`."""
    blocks = ceil_divide(grid, window)
    order = [axis + offset for axis in range(1, len(grid) + 1) for offset in (0, len(grid))]
    padded = [count * length for count, length in zip(blocks, window, strict=True)]
    tokens = tokens.reshape(tokens.shape[0], *blocks, *window, -1).permute(0, *order, -1)
    return to_map(to_tokens(crop(to_map(tokens.reshape(tokens.shape[0], *padded, -1)), grid)).contiguous())


class TransformerLayer(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: int, drop_rate: float) -> None:
        super().__init__()
        self.heads, self.drop_rate = heads, drop_rate
        self.norm1 = LayerNorm(width, NORM_EPS)
        self.qkv = Linear(width, 3 * width)
        self.output = Linear(width, width)
        self.norm2 = LayerNorm(width, NORM_EPS)
        self.widen = Linear(width, mlp_ratio * width)
        self.narrow = Linear(mlp_ratio * width, width)

    def forward(self, x: Tensor, key_mask: Tensor | None) -> Tensor:
        x, normalized = self.norm1.add_and_normalize(x)
        qkv = self.qkv(normalized).flatten(0, 1).unflatten(-1, (3, self.heads, -1))  # blocks join the batch
        queries, keys, values = (part.transpose(1, 2) for part in qkv.unbind(2))
        branch = self.output(ops.attend(queries, keys, values, key_mask).reshape(x.shape))
        x, normalized = self.norm2.add_and_normalize(
            x, branch, draw_branch_scales(branch, self.drop_rate, self.training)
        )
        branch = self.narrow(F.gelu(self.widen(normalized)))
        return ops.add_branch(x, branch, draw_branch_scales(branch, self.drop_rate, self.training))


class Level(nn.Module):
    """Transformer layers inside each block of a map."""

    real_tokens: Tensor | None

    def __init__(self, options: UNesTOptions, level: int, grid: Shape) -> None:
        super().__init__()
        width, depths = options.widths[level], options.depths
        self.grid = grid
        self.window = tuple(map(min, options.windows[level], grid))
        self.positions = nn.Parameter(nn.init.trunc_normal_(torch.empty(*grid, width), std=0.02))
        rate_step = options.drop_path / max(sum(depths) - 1, 1)
        self.layers = nn.ModuleList(
            TransformerLayer(width, options.heads[level], options.mlp_ratio, rate_step * (sum(depths[:level]) + index))
            for index in range(depths[level])
        )
        padded = any(size % length for size, length in zip(grid, self.window, strict=True))
        is_real = blockify(torch.ones(1, 1, *grid, dtype=torch.bool), self.window)[0, :, None, None, :, 0]
        self.register_buffer("real_tokens", is_real if padded else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # The positions promote the residual stream to float32, which keeps deep levels accurate.
        tokens = blockify(x, self.window) + blockify(to_map(self.positions[None]), self.window)
        key_mask = None if self.real_tokens is None else self.real_tokens.repeat(x.shape[0], 1, 1, 1)
        for layer in self.layers:
            tokens = layer(tokens, key_mask)
        return unblockify(tokens.to(x.dtype), self.window, self.grid)


class Aggregation(nn.Module):
    """Pools to the next level. With `mixes`, its convolution and its pooling cross the block borders."""

    def __init__(self, in_width: int, width: int, kernel: Shape, stride: Shape, *, mixes: bool) -> None:
        super().__init__()
        self.conv = create_conv(in_width, width, kernel if mixes else (1,) * len(kernel))
        self.norm = LayerNorm(width, NORM_EPS)
        self.stride, self.mixes = stride, mixes

    def forward(self, x: Tensor) -> Tensor:
        return ops.max_pool(to_map(self.norm(to_tokens(self.conv(x)))), self.stride, self.mixes).to(x.dtype)


class NestedEncoder(nn.Module):
    """The levels, the aggregations between them, and the context bridge if there is one."""

    def __init__(self, options: UNesTOptions, embedding: nn.Module, grids: list[Shape]) -> None:
        super().__init__()
        first = options.first_level
        self.embedding = embedding
        self.levels = nn.ModuleList(Level(options, level, grids[first + level]) for level in range(len(options.widths)))
        self.aggregations = nn.ModuleList(
            Aggregation(*widths, options.kernels[index], options.strides[index + 1], mixes=options.aggregation)
            for index, widths in enumerate(pairwise(options.widths), first)
        )
        self.bridge = Bridge(options, grids[first:])

    def forward_levels(self, embedded: Tensor) -> list[Tensor]:
        maps = [self.levels[0](embedded)]
        for index, aggregation in enumerate(self.aggregations, 1):
            maps.append(self.levels[index](aggregation(maps[-1])))
        return self.bridge(maps)


class StemEncoder(NestedEncoder):
    """Returns one map per resolution: the stem's, then the levels'."""

    def __init__(self, options: UNesTOptions, input_channels: int, grids: list[Shape]) -> None:
        stem = Stem(options, input_channels)
        stride, kernel = options.strides[options.first_level], options.kernels[options.first_level]
        embedding = create_conv(
            stem.out_width, options.widths[0], compute_overlapping_kernel(stride, kernel), stride=stride
        )
        super().__init__(options, embedding, grids)
        self.stem = stem
        self.norms = nn.ModuleList(OnTokens(LayerNorm(width, NORM_EPS)) for width in options.widths)

    def forward(self, image: Tensor) -> list[Tensor]:
        stem_maps = self.stem(image)
        levels = self.forward_levels(self.embedding(stem_maps[-1]))
        return stem_maps + [norm(x) for norm, x in zip(self.norms, levels, strict=True)]


class PaperEncoder(NestedEncoder):
    """Returns one map per resolution: the image's, the intermediate ones, the levels' and the bottleneck's."""

    def __init__(self, options: UNesTOptions, input_channels: int, grids: list[Shape]) -> None:
        widths, strides, kernels, skip_widths = options.widths, options.strides, options.kernels, options.decoder_widths
        first = options.first_level
        cell = multiply_strides(strides[: first + 1])
        super().__init__(options, create_conv(input_channels, widths[0], cell, stride=cell, padding=0), grids)
        self.cell, self.between_grids = cell, grids[1:first]
        self.image_skip = ResidualBlock(input_channels, skip_widths[0], kernels[0])
        self.embedding_skips = nn.ModuleList(
            nn.Sequential(
                Expand(widths[0], skip_widths[index], multiply_strides(strides[index + 1 : first + 1])),
                Expand(skip_widths[index], skip_widths[index], strides[0]),
            )
            for index in range(1, first)
        )
        self.level_skips = nn.ModuleList(
            ResidualBlock(width, skip_widths[index], kernels[index]) for index, width in enumerate(widths[:-1], first)
        )
        self.bottleneck = nn.Sequential(
            OnTokens(LayerNorm(widths[-1], NORM_EPS)),
            create_conv(widths[-1], skip_widths[-1], kernels[-1], stride=strides[-1]),
            nn.PReLU(),
            InstanceNorm(skip_widths[-1], inplace=True),
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        x = self.embedding(pad_to_multiple(image, self.cell))
        skips = [self.image_skip(image)]
        skips += [crop(skip(x), grid) for skip, grid in zip(self.embedding_skips, self.between_grids, strict=True)]
        *levels, x = self.forward_levels(x)
        skips += [skip(level) for skip, level in zip(self.level_skips, levels, strict=True)]
        return [*skips, x, self.bottleneck(x)]


def _create_stem_decoder(options: UNesTOptions, num_classes: int) -> Decoder:
    depths = [*options.stem_depths, *[1] * (len(options.widths) - 1)]
    stages = [create_conv_stage(options, index, depth) for index, depth in enumerate(depths)]
    return Decoder(stages, [*options.stem_widths, *options.widths][: options.outputs], num_classes)


def _create_paper_decoder(options: UNesTOptions, num_classes: int) -> Decoder:
    widths = options.decoder_widths
    skip_widths = [*widths[:-2], options.widths[-1]]
    stages = [
        UpStage(
            Expand(widths[index + 1], widths[index], options.strides[index + 1]),
            ResidualBlock(widths[index] + skip_width, widths[index], options.kernels[index]),
        )
        for index, skip_width in enumerate(skip_widths)
    ]
    return Decoder(stages, widths[: options.outputs], num_classes)


class UNesT(SegmentationNetwork):
    def __init__(self, options: UNesTOptions, *, input_channels: int, num_classes: int, patch_size: Shape) -> None:
        grids = compute_grid_sizes(patch_size, options.strides)
        super().__init__(
            (StemEncoder if options.stem_widths else PaperEncoder)(options, input_channels, grids),
            (_create_stem_decoder if options.stem_widths else _create_paper_decoder)(options, num_classes),
            input_channels=input_channels,
            output_sizes=grids[: options.outputs],
            precision=options.precision,
        )
