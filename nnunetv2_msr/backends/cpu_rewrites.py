"""Rewrites for inference on a CPU, which do the work that depends on the weights alone only once."""

import math
import platform
from collections.abc import Sequence

import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import StackedConvBlocks
from torch import Tensor, nn

from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.networks.layers import Conv, Conv2d, Conv3d, UpStage
from nnunetv2_msr.networks.unet import FusedConvBlock, FusedUNetDecoder
from nnunetv2_msr.ops.cpu.layers import needs_float32
from nnunetv2_msr.ops.layout import CONV_TRANSPOSE

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
# On smaller maps, reading the merged weights takes longer than the arithmetic that they save.
MERGE_FROM_POSITIONS_PER_CHANNEL = 8


class PackedConv(Conv):
    """Converts its weight to oneDNN's layout on the first call, instead of on every call."""

    packed: Tensor | None = None
    can_fuse_norm = False

    def forward(self, x: Tensor) -> Tensor:
        if needs_float32(x, self.kernel_size):
            return super().forward(x)
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, x.shape)
        bias = None if self.is_bias_cancelled or self.bias is None else self.bias.to(self.weight.dtype)
        return torch.ops.mkldnn._convolution_pointwise(
            x.to(self.weight.dtype), self.packed, bias, *geometry, "none", [], ""
        )


class PackedConv2d(PackedConv, Conv2d):
    pass


class PackedConv3d(PackedConv, Conv3d):
    pass


class MergedUpStage(nn.Module):
    """A U-Net's upsampling and the convolution after it, as one transposed convolution with a larger kernel.

    That needs 27% fewer products in 2D and 45% fewer in 3D, and no joined copy of the skip.
    """

    def __init__(self, upsample: nn.modules.conv._ConvNd, body: StackedConvBlocks) -> None:
        super().__init__()
        conv, width = body.convs[0].conv, upsample.out_channels
        ndim = len(conv.kernel_size)
        on_upsampled, on_skip = conv.weight.split([width, conv.in_channels - width], dim=1)
        kernel = on_upsampled.transpose(0, 1).flip(*range(2, 2 + ndim))
        self.upsample = upsample
        upsample.weight = nn.Parameter(CONV_TRANSPOSE[ndim](upsample.weight, kernel))
        upsample.kernel_size, upsample.padding = upsample.weight.shape[2:], conv.padding
        # The upsampling's bias gave a constant, which the norm takes out, except where the kernel met the padding.
        bias = on_upsampled.new_zeros(width) if upsample.bias is None else upsample.bias
        tiny_map = bias.view(1, -1, *[1] * ndim).expand(-1, -1, *conv.kernel_size)
        response = CONV_TRANSPOSE[ndim](tiny_map, kernel, padding=conv.padding)
        centre = response[(slice(None), slice(None), *(slice(pad, pad + 1) for pad in conv.padding))]
        self.edges: Tensor
        self.register_buffer("edges", response - centre)
        upsample.bias = None
        conv.weight, conv.in_channels = nn.Parameter(on_skip.clone()), on_skip.shape[1]
        self.on_skip, self.rest = conv, nn.Sequential(*body.convs[0].all_modules[1:], *body.convs[1:])
        # Faces, edges and corners: along each axis, the first position, the inner ones, or the last.
        inner = (slice(None), slice(None))
        self.borders: list[tuple[tuple[slice, ...], tuple[slice, ...]]] = [(inner, inner)]
        for pad in conv.padding:
            parts = [(slice(1, -1), slice(1, 2)), (slice(1), slice(1)), (slice(-1, None), slice(2, 3))]
            parts = parts if pad else [(slice(None), slice(None))]
            self.borders = [((*box, part), (*source, at)) for box, source in self.borders for part, at in parts]
        del self.borders[0]

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        y = self.upsample(x).add_(self.on_skip(skip))
        for box, source in self.borders:
            y[box].add_(self.edges[source])
        return self.rest(y)


class UpStages(nn.Module):
    """A U-Net's decoder without its coarse heads."""

    def __init__(self, decoder: FusedUNetDecoder, sizes: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.stages, self.seg_layers = nn.ModuleList(), decoder.seg_layers[-1:]
        for upsample, body, size in zip(decoder.transpconvs, decoder.stages, reversed(sizes), strict=True):
            large = math.prod(size) >= MERGE_FROM_POSITIONS_PER_CHANNEL * upsample.out_channels and min(size) > 2
            fits = isinstance(body.convs[0], FusedConvBlock) and set(body.convs[0].conv.kernel_size) <= {1, 3}
            self.stages.append((MergedUpStage if large and fits else UpStage)(upsample, body))

    def forward(self, skips: list[Tensor]) -> Tensor:
        x = skips.pop()
        for stage in self.stages:
            x = stage(x, skips.pop())
        return self.seg_layers[0](x)


def merge_up_stages(network: SegmentationNetwork) -> None:
    if isinstance(network.decoder, FusedUNetDecoder):
        network.decoder = UpStages(network.decoder, network.output_sizes)


def pack_convolutions(network: nn.Module) -> None:
    for module in network.modules():
        # oneDNN refuses some packed depthwise kernels, and they are too small to matter.
        if HAS_ONEDNN and isinstance(module, Conv2d | Conv3d) and module.groups == 1:
            module.__class__ = PackedConv2d if isinstance(module, Conv2d) else PackedConv3d
