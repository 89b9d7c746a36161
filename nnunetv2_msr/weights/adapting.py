"""Adapts weights to a network that has other channels, classes, axes, kernels or position grids."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from torch import Tensor, nn
from torch.nn import functional as F

from nnunetv2_msr.networks.baselines import UNETR_STRIDE
from nnunetv2_msr.networks.layers import Expand

SpatialKind = Literal["kernel", "transposed_kernel", "positions"]


class Weight(NamedTuple):
    """A view of a parameter. With a `kind`, it is (features, features, z, y, x), where a 2D network's z is 1."""

    values: Tensor
    kind: SpatialKind | None = None


@dataclass(frozen=True)
class InputOutputSpec:
    """The semantics of a network's inputs and outputs.

    Args:
        channels: The name of each input channel.
        labels: The label definitions. They are only compared for equality.
        stored_axes: For each of the network's three axes, the axis of the stored scan.
        body_axes: For each of the network's three axes, the anatomical axis, if the orientation is known.
        is_2d: Whether the network processes slices.
    """

    channels: Sequence[str]
    labels: Any = None
    stored_axes: Sequence[int] | None = None
    body_axes: Sequence[int] | None = None
    is_2d: bool = False


def create_spatial_weight(values: Tensor, kind: SpatialKind) -> Weight:
    return Weight(values.unsqueeze(2) if values.ndim == 4 else values, kind)


def _get_weight_view(network: Any, name: str, values: Tensor) -> Weight:
    module_name, _, parameter_name = name.rpartition(".")
    module = network.get_submodule(module_name)
    if isinstance(module, Expand):
        kernel = values.view(*module.stride, -1, module.in_features).movedim((-2, -1), (0, 1))
        return create_spatial_weight(kernel, "transposed_kernel")
    if parameter_name == "position_embeddings":  # MONAI's UNETR
        values = values.view(*(size // UNETR_STRIDE for size in network.encoder.size), -1)
    if parameter_name in ("positions", "position_embeddings"):
        return create_spatial_weight(values.movedim(-1, 0)[None], "positions")
    if isinstance(module, nn.modules.conv._ConvNd) and parameter_name == "weight":
        return create_spatial_weight(values, "transposed_kernel" if module.transposed else "kernel")
    return Weight(values)


def get_weight_views(network: Any) -> dict[str, Weight]:
    """Return a writable view of each parameter, by name."""
    weights = {name: _get_weight_view(network, name, values.detach()) for name, values in network.named_parameters()}
    if not isinstance(getattr(network, "decoder", None), UNetDecoder):
        return weights
    # UNetDecoder numbers its stages from the coarsest. Numbered from the finest, they match across U-Net depths.
    last_index = len(network.decoder.stages) - 1
    return {
        re.sub(r"^(decoder\.\w+\.)(\d+)", lambda match: f"{match[1]}{last_index - int(match[2])}", name): weight
        for name, weight in weights.items()
    }


def _compute_axis_order(source: InputOutputSpec, target: InputOutputSpec) -> list[int]:
    """Return the source's axis for each of the target's. A 2D source of another slice plane is not transposed."""
    source_axes, target_axes = source.body_axes, target.body_axes
    if not (source_axes and target_axes):
        source_axes, target_axes = source.stored_axes, target.stored_axes
    if not (source_axes and target_axes) or (source.is_2d and source_axes[0] != target_axes[0]):
        return [0, 1, 2]
    return [source_axes.index(axis) for axis in target_axes]


def _compute_channel_matrix(source_channels: Sequence[str], target_channels: Sequence[str]) -> Tensor:
    """Return the (source, target) matrix that maps input weights. If the names match, a new channel gets zeros."""
    source, target = ([name.casefold() for name in names] for names in (source_channels, target_channels))
    if len(set(source)) == len(source) and set(source) <= set(target):
        return torch.eye(len(target))[[target.index(name) for name in source]]
    if len(source) == len(target):
        return torch.eye(len(target))
    return torch.full((len(source), len(target)), 1 / len(target))


def _resize_weight(weight: Weight, axis_order: Sequence[int], size: Any) -> Tensor:
    values = weight.values.permute(0, 1, *(axis + 2 for axis in axis_order))
    if values.shape[2:] == size:
        return values
    if weight.kind == "positions":
        return F.interpolate(values, size, mode="trilinear")
    # A kernel keeps its sum, and so its response to a constant image.
    scale = values[0, 0].numel() / math.prod(size) if weight.kind == "kernel" else 1
    return F.adaptive_avg_pool3d(values, size) * scale


def adapt_weights(
    source: Mapping[str, Weight],
    target: Mapping[str, Weight],
    probe: Mapping[str, Weight],
    source_spec: InputOutputSpec,
    target_spec: InputOutputSpec,
) -> dict[str, Tensor]:
    """Return values for the layers of `target` whose weights can all be derived from `source`.

    Args:
        source: The pretrained weights.
        target: The weights to initialize.
        probe: The target's weights for one more channel and class. Their shapes identify the input and output layers.
        source_spec: The inputs and outputs of the source.
        target_spec: The inputs and outputs of the target.
    """
    axis_order = _compute_axis_order(source_spec, target_spec)
    channel_matrix = _compute_channel_matrix(source_spec.channels, target_spec.channels)

    def adapt_weight(name: str) -> Tensor | None:
        shape, probe_shape = target[name].values.shape, probe.get(name, target[name]).values.shape
        is_output_layer, is_input_layer = shape[:1] != probe_shape[:1], shape[1:2] != probe_shape[1:2]
        if name not in source or source[name].kind != target[name].kind:
            return None
        if is_output_layer and source_spec.labels != target_spec.labels:
            return None
        values = _resize_weight(source[name], axis_order, shape[2:]) if source[name].kind else source[name].values
        if is_input_layer and values.shape[1] == len(channel_matrix):
            values = (values.movedim(1, -1) @ channel_matrix).movedim(-1, 1)
        return values if values.shape == shape else None

    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in target:
        layers[name.rpartition(".")[0]][name] = adapt_weight(name)
    complete_layers = (layer for layer in layers.values() if all(values is not None for values in layer.values()))
    return {name: values for layer in complete_layers for name, values in layer.items()}
