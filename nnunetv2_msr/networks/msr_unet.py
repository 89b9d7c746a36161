"""MSR-UNet (Wang et al., doi:10.7717/peerj-cs.2563), with an optional convolutional stem for fine detail."""

from collections.abc import Sequence

from torch import Tensor, nn

from nnunetv2_msr.networks.base import Decoder, SegmentationNetwork
from nnunetv2_msr.networks.geometry import Shape, compute_grid_sizes
from nnunetv2_msr.networks.layers import Expand, Linear, OnTokens, UpStage, create_conv
from nnunetv2_msr.networks.msr_blocks import Block, Bridge
from nnunetv2_msr.networks.norms import LayerNorm
from nnunetv2_msr.networks.options import MSRUNetOptions
from nnunetv2_msr.networks.stem import FinalExpansion, Stem, compute_overlapping_kernel, create_conv_stage


class Stage(nn.Module):
    """The blocks of one level."""

    def __init__(self, options: MSRUNetOptions, grids: Sequence[Shape], level: int) -> None:
        super().__init__()
        blocks = (Block(options, grids, [level], options.dilations) for _ in range(options.depths[level]))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.blocks([tokens])[0]


class Encoder(nn.Module):
    """Returns one map per resolution: the stem's (or else the image), then the levels' after the context bridge."""

    def __init__(self, options: MSRUNetOptions, input_channels: int, grids: Sequence[Shape]) -> None:
        super().__init__()
        self.stem = Stem(options, input_channels)
        self.levels = nn.ModuleList()
        in_width = self.stem.out_width
        for level, width in enumerate(options.widths):
            stride, kernel = options.strides[options.first_level + level], options.kernels[options.first_level + level]
            embedding = create_conv(in_width, width, compute_overlapping_kernel(stride, kernel), stride=stride)
            body = OnTokens(LayerNorm(width), Stage(options, grids, level), LayerNorm(width))
            self.levels.append(nn.Sequential(embedding, body))
            in_width = width
        self.bridge = Bridge(options, grids)

    def forward(self, image: Tensor) -> list[Tensor]:
        stem_maps = self.stem(image) or [image]
        x, levels = stem_maps[-1], []
        for level in self.levels:
            x = level(x)
            levels.append(x)
        return stem_maps + self.bridge(levels)


def _create_patch_expansion(in_width: int, width: int, stride: Shape) -> nn.Sequential:
    return nn.Sequential(Expand(in_width, width, stride), OnTokens(LayerNorm(width)))


def _create_level_stage(options: MSRUNetOptions, grids: Sequence[Shape], level: int) -> UpStage:
    width, coarser_width = options.widths[level : level + 2]
    stride = options.strides[options.first_level + level + 1]
    if options.skips == "add":
        body = OnTokens(Stage(options, grids, level), LayerNorm(width))
        return UpStage(Expand(coarser_width, width, stride), body, add=True)
    body = OnTokens(Linear(coarser_width // 2 + width, width), Stage(options, grids, level))
    return UpStage(_create_patch_expansion(coarser_width, coarser_width // 2, stride), body)


def _create_decoder(options: MSRUNetOptions, num_classes: int, grids: Sequence[Shape]) -> Decoder:
    widths = [*(options.stem_widths or options.widths[:1]), *options.widths]
    add = options.skips == "add"
    stages = [create_conv_stage(options, index, depth, add=add) for index, depth in enumerate(options.stem_depths)]
    stages = stages or [FinalExpansion(_create_patch_expansion(widths[0], widths[0], options.strides[1]))]
    stages += [_create_level_stage(options, grids, level) for level in range(len(options.widths) - 1)]
    return Decoder(stages, widths[: options.outputs], num_classes)


class MSRUNet(SegmentationNetwork):
    def __init__(self, options: MSRUNetOptions, *, input_channels: int, num_classes: int, patch_size: Shape) -> None:
        grids = compute_grid_sizes(patch_size, options.strides)
        level_grids = grids[options.first_level :]
        super().__init__(
            Encoder(options, input_channels, level_grids),
            _create_decoder(options, num_classes, level_grids),
            input_channels=input_channels,
            output_sizes=grids[: options.outputs],
            precision=options.precision,
        )
