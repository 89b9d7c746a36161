"""The UNesT paper's baselines, from MONAI, with our precision and memory layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.networks.geometry import Shape
from nnunetv2_msr.networks.options import NetworkOptions, Sizes
from nnunetv2_msr.networks.unet import tune_layers
from nnunetv2_msr.ops.layout import crop, pad_to_multiple
from nnunetv2_msr.utils.settings import Size

UNETR_STRIDE, SWIN_UNETR_STRIDE = 16, 32
# These arguments are explicit, so that a new default in MONAI cannot change a stored model.
UNETR_ARGUMENTS = {
    "proj_type": "conv",
    "norm_name": "instance",
    "conv_block": True,
    "res_block": True,
    "qkv_bias": False,
}
SWIN_UNETR_ARGUMENTS = {
    "patch_size": 2,
    "qkv_bias": True,
    "mlp_ratio": 4.0,
    "norm_name": "instance",
    "normalize": True,
    "patch_norm": False,
    "downsample": "merging",
    "use_v2": False,
}
SEGRESNET_ARGUMENTS = {
    "act": ("RELU", {"inplace": True}),
    "norm": ("GROUP", {"num_groups": 8}),
    "upsample_mode": "nontrainable",
}


class UNETROptions(NetworkOptions, frozen=True):
    feature_size: Size
    hidden_size: Size
    mlp_dim: Size
    num_heads: Size


class SwinUNETROptions(NetworkOptions, frozen=True):
    feature_size: Size
    depths: Sizes
    num_heads: Sizes
    window_size: Size


class SegResNetOptions(NetworkOptions, frozen=True):
    init_filters: Size
    blocks_down: Sizes
    blocks_up: Sizes


class _PaddedNetwork(nn.Module):
    def __init__(self, network: nn.Module, size: Sequence[int]) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, image: Tensor) -> Tensor:
        return crop(self.network(pad_to_multiple(image, self.size)), image.shape[2:])


class _SingleOutputDecoder(nn.Module):
    """Passes the logits through, because MONAI's networks have no coarse outputs."""

    deep_supervision = False

    def forward(self, logits: Tensor) -> Tensor | list[Tensor]:
        return [logits] if self.deep_supervision else logits


def _pad_patch_size(patch_size: Shape, stride: int) -> list[int]:
    padded_size = [size + -size % stride for size in patch_size]
    padded_size[-1] = max(padded_size[-1], 2 * stride)  # a norm needs more than one position
    return padded_size


def _build_monai_network(
    class_name: str,
    arguments: dict[str, Any],
    stride: int,
    *,
    input_channels: int,
    num_classes: int,
    patch_size: Shape,
) -> SegmentationNetwork:
    """Wrap a class of monai.networks.nets. `arguments` are its keyword arguments, and `precision`."""
    try:
        from monai.networks import nets
    except ModuleNotFoundError:
        raise UserError(f'{class_name} needs MONAI. In the clone, run: pip install ".[monai]"') from None
    precision = arguments.pop("precision")
    try:
        with torch.device("cpu"):  # SwinUNETR reads tensor values while it is built, which fails on the meta device
            network = getattr(nets, class_name)(
                in_channels=input_channels, out_channels=num_classes, spatial_dims=len(patch_size), **arguments
            )
    except ValueError as error:
        raise UserError(f"Invalid network options for {class_name}: {error}") from None
    for name, parameter in network.named_parameters():
        parameter.requires_grad_("cross_attn" not in name)  # UNETR builds these and never runs them, which stops DDP
    tune_layers(network.to(torch.get_default_device()))
    encoder = _PaddedNetwork(network, _pad_patch_size(patch_size, stride))
    return SegmentationNetwork(
        encoder, _SingleOutputDecoder(), input_channels=input_channels, output_sizes=[patch_size], precision=precision
    )


def build_unetr(options: UNETROptions, *, patch_size: Shape, **channel_counts: int) -> SegmentationNetwork:
    arguments = options.to_json() | UNETR_ARGUMENTS | {"img_size": _pad_patch_size(patch_size, UNETR_STRIDE)}
    return _build_monai_network("UNETR", arguments, UNETR_STRIDE, patch_size=patch_size, **channel_counts)


def build_swin_unetr(options: SwinUNETROptions, **shapes: Any) -> SegmentationNetwork:
    return _build_monai_network("SwinUNETR", options.to_json() | SWIN_UNETR_ARGUMENTS, SWIN_UNETR_STRIDE, **shapes)


def build_segresnet(options: SegResNetOptions, **shapes: Any) -> SegmentationNetwork:
    stride = 2 ** (len(options.blocks_down) - 1)
    return _build_monai_network("SegResNet", options.to_json() | SEGRESNET_ARGUMENTS, stride, **shapes)
