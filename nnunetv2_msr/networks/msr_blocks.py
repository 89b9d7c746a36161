"""MSR-UNet's transformer block, and the context bridge that is made of it."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from nnunetv2_msr import ops
from nnunetv2_msr.networks.geometry import Shape
from nnunetv2_msr.networks.layers import Linear, create_conv, draw_branch_scales
from nnunetv2_msr.networks.msr_attention import (
    Attention,
    MultiScaleAttention,
    ReducedAttention,
    ReducedKeys,
    WindowKeys,
)
from nnunetv2_msr.networks.norms import LayerNorm
from nnunetv2_msr.networks.options import MSRUNetOptions, PyramidOptions
from nnunetv2_msr.ops.layout import concatenate, to_map, to_tokens


class MixFFN(nn.Module):
    identity: Tensor

    def __init__(self, width: int, ratio: int, kernel: Shape) -> None:
        super().__init__()
        hidden = ratio * width
        self.widen = Linear(width, hidden)
        self.depthwise = create_conv(hidden, hidden, kernel, groups=hidden)
        self.norm = LayerNorm(hidden)
        self.narrow = Linear(hidden, width)
        self.register_buffer("identity", nn.init.dirac_(torch.empty(1, 1, *kernel)), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        sample_size = tokens[0, ..., 0].numel() * self.widen.out_features
        return ops.map_samples(tokens, function=self._mix, sample_size=sample_size)

    def _mix(self, tokens: Tensor) -> Tensor:
        # Adding the input to the convolution's result is the same as adding 1 to its central tap.
        kernel = self.depthwise.weight + self.identity
        mixed = ops.depthwise_conv(to_map(self.widen(tokens)), kernel, cast(Tensor, self.depthwise.bias))
        return self.narrow(self.norm(to_tokens(mixed), gelu=True))


def _create_attention(
    options: PyramidOptions, grids: Sequence[Shape], levels: Sequence[int], dilations: Sequence[Sequence[int]]
) -> Attention | None:
    widths = options.widths
    token_width = widths[levels[0]]
    if isinstance(options, MSRUNetOptions) and options.attention != "msr":
        if options.attention == "none":
            return None
        heads = options.heads[levels[0]]
        reduced_keys = [ReducedKeys(widths[i], token_width, ratio=options.reductions[i], heads=heads) for i in levels]
        return ReducedAttention(token_width, heads, reduced_keys)
    window_keys = [
        WindowKeys(
            widths[i],
            token_width,
            grid=grids[i],
            samples=options.samples,
            dilations=dilations[i],
            fusion=options.fusion,
        )
        for i in levels
    ]
    return MultiScaleAttention(token_width, len(dilations[levels[0]]), window_keys)


class Block(nn.Module):
    """Pre-norm attention over the given levels together, then each level's own pre-norm Mix-FFN."""

    def __init__(
        self, options: PyramidOptions, grids: Sequence[Shape], levels: Sequence[int], dilations: Sequence[Sequence[int]]
    ) -> None:
        super().__init__()
        kernels = options.kernels[options.first_level :]
        self.drop_rate = options.drop_path
        self.token_width = options.widths[levels[0]]
        attention = _create_attention(options, grids, levels, dilations)
        self.norm: Any = nn.Identity() if attention is None else LayerNorm(self.token_width)
        self.attention = attention
        self.feed_forward: Any = nn.ModuleList(
            nn.Sequential(LayerNorm(options.widths[i]), MixFFN(options.widths[i], options.mlp_ratio, kernels[i]))
            for i in levels
        )

    def _attend(self, attention: Attention, levels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return each level's residual stream and attention output."""
        sequences = [x.reshape(x.shape[0], -1, self.token_width) for x in levels]

        def split_levels(sequence: Tensor) -> list[Tensor]:
            parts = sequence.split([x.shape[1] for x in sequences], dim=1) if len(sequences) > 1 else [sequence]
            return [part.reshape(x.shape) for part, x in zip(parts, levels, strict=True)]

        stream, sequence = (
            self.norm.add_and_normalize(sequences[0])
            if len(sequences) == 1
            else (None, self.norm(concatenate(sequences, dim=1)))
        )
        return levels if stream is None else split_levels(stream), split_levels(
            attention(sequence, split_levels(sequence))
        )

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        updates: Sequence[Tensor | None] = [None] * len(levels)
        scales, results = None, []
        if self.attention is not None:
            levels, updates = self._attend(self.attention, levels)
            scales = draw_branch_scales(levels[0], self.drop_rate, self.training)
        for x, update, (norm, mix) in zip(levels, updates, self.feed_forward, strict=True):
            x, normalized = norm.add_and_normalize(x, update, scales)
            branch = mix(normalized)
            results.append(ops.add_branch(x, branch, draw_branch_scales(branch, self.drop_rate, self.training)))
        return results


class Bridge(nn.Sequential):
    """Takes a map for each level, and lets every position attend to all of them."""

    def __init__(self, options: PyramidOptions, grids: Sequence[Shape]) -> None:
        levels = range(len(options.widths))
        super().__init__(
            *(Block(options, grids, levels, options.bridge_dilations) for _ in range(options.bridge_depth))
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [to_map(tokens) for tokens in super().forward([to_tokens(x) for x in maps])]
