"""A U-Net of dynamic-network-architectures on our operators, precision and layout. Its weights keep their names."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from dynamic_network_architectures.building_blocks.residual import BasicBlockD
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import Tensor, nn

from nnunetv2_msr import ops
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.networks.base import Decoder, SegmentationNetwork, has_standard_forward
from nnunetv2_msr.networks.geometry import compute_grid_sizes
from nnunetv2_msr.networks.layers import Conv, Conv2d, Conv3d, Linear, apply_conv_norm
from nnunetv2_msr.networks.norms import InstanceNorm
from nnunetv2_msr.networks.options import UNetOptions
from nnunetv2_msr.ops.precision import Precision

CONVOLUTIONS: dict[type, type] = {nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}


class FusedConvBlock(ConvDropoutNormReLU):
    """A convolution, and an instance norm that includes the activation."""

    def forward(self, x: Tensor) -> Tensor:
        return apply_conv_norm(self.conv, self.norm, x)


class FusedResidualBlock(BasicBlockD):
    """The second norm includes the residual addition and the activation."""

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2.norm(self.conv2.conv(self.conv1(x)), self.skip(x))


class FusedUNetDecoder(UNetDecoder):
    """Has the interface of `base.Decoder`. Its own lists start at the coarsest resolution."""

    def get_heads(self) -> list[nn.Module]:
        return list(self.seg_layers)[::-1]

    def compute_features(self, skips: list[Tensor]) -> list[Tensor]:
        x, features = skips[-1], []
        for upsample, stage, skip in zip(self.transpconvs, self.stages, skips[-2::-1], strict=True):
            x = stage(ops.upsample(x, upsample.weight, upsample.bias, upsample.stride, skip))
            features.append(x)
        return features[::-1] if self.deep_supervision else [x]

    def forward(self, skips: list[Tensor]) -> Tensor | list[Tensor]:
        logits = [head(x) for head, x in zip(self.get_heads(), self.compute_features(skips), strict=False)]
        return logits if self.deep_supervision else logits[0]


def has_plain_heads(network: Any) -> bool:
    """Return whether the logits are a linear map of the decoder's features. A subclass may have changed that."""
    if not has_standard_forward(network):
        return False
    is_plain = type(network.decoder) in (Decoder, FusedUNetDecoder)
    return is_plain and all(type(head) in (Linear, Conv2d, Conv3d) for head in network.decoder.get_heads())


def tune_layers(network: nn.Module) -> None:
    """Replace torch's instance norms and convolutions with ours. Each norm's input must have no other consumer."""
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.InstanceNorm2d | nn.InstanceNorm3d) and not child.track_running_stats:
                norm = InstanceNorm(child.num_features, child.eps, child.affine, inplace=True)
                # A U-Net's block lists its norm twice, and both entries must keep sharing their weights.
                norm.weight, norm.bias = child.weight, child.bias
                setattr(parent, name, norm)
            elif type(child) in CONVOLUTIONS and (child.padding_mode, set(child.dilation)) == ("zeros", {1}):  # type: ignore[arg-type]
                child.__class__ = CONVOLUTIONS[type(child)]


def _fuse_conv_block(block: ConvDropoutNormReLU) -> None:
    conv, *others = block.all_modules
    if not isinstance(conv, Conv) or [*map(type, others)] not in ([InstanceNorm], [InstanceNorm, nn.LeakyReLU]):
        return
    block.__class__, block.norm = FusedConvBlock, others[0]
    block.norm.negative_slope = getattr(others[-1], "negative_slope")  # noqa: B009
    del block.all_modules[2:]
    if conv.bias is not None:
        conv.is_bias_cancelled, conv.bias.requires_grad = True, False


def _fuse_residual_block(block: BasicBlockD) -> None:
    is_plain = not (block.apply_stochastic_depth or block.apply_se) and isinstance(block.conv2, FusedConvBlock)
    if is_plain and isinstance(block.nonlin2, nn.LeakyReLU):
        block.__class__, block.conv2.norm.negative_slope = FusedResidualBlock, block.nonlin2.negative_slope


def tune_unet(
    unet: nn.Module, *, input_channels: int, patch_size: Sequence[int], precision: Precision
) -> SegmentationNetwork:
    if not isinstance(unet, PlainConvUNet | ResidualEncoderUNet):
        raise UserError(f"These plans describe a {type(unet).__name__}, not a U-Net. Use stock or ResEnc plans.")
    tune_layers(unet)
    for module in reversed(list(unet.modules())):  # children first
        if type(module) is ConvDropoutNormReLU:
            _fuse_conv_block(module)
        elif type(module) is BasicBlockD:
            _fuse_residual_block(module)
        elif type(module) is UNetDecoder:
            module.__class__ = FusedUNetDecoder
    return SegmentationNetwork(
        unet.encoder,
        unet.decoder,
        input_channels=input_channels,
        output_sizes=compute_grid_sizes(patch_size, unet.encoder.strides)[:-1],
        precision=precision,
    )


def build_unet(
    options: UNetOptions,
    *,
    architecture: Mapping[str, Any],
    input_channels: int,
    num_classes: int,
    patch_size: Sequence[int],
) -> SegmentationNetwork:
    """Build the U-Net that the plans' `architecture` entry describes, and optimize it."""
    arguments = architecture["arch_kwargs"]
    if options.width_factor != 1:
        widths = [math.ceil(options.width_factor * width) for width in arguments["features_per_stage"]]
        arguments = arguments | {"features_per_stage": widths}
    unet = get_network_from_plans(
        architecture["network_class_name"],
        arguments,
        architecture["_kw_requires_import"],
        input_channels,
        num_classes,
    )
    return tune_unet(unet, input_channels=input_channels, patch_size=patch_size, precision=options.precision)
