"""The base classes of all networks: nnU-Net's encoder-decoder contract, precision and memory layout."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from nnunetv2_msr import ops
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.networks.layers import Linear
from nnunetv2_msr.ops.layout import channels_last, to_map, to_tokens
from nnunetv2_msr.ops.precision import Precision, autocast, uses_bfloat16


class Decoder(nn.Module):
    """Upsamples from the coarsest skip to the finest. Each stage takes the previous stage's output and the next skip.

    nnU-Net sets `deep_supervision`, and leaves `seg_layers` out when it loads pre-trained weights.
    """

    def __init__(self, stages: Sequence[nn.Module], head_widths: Sequence[int], num_classes: int) -> None:
        """`stages` and `head_widths` both start at full resolution."""
        super().__init__()
        self.deep_supervision = False
        self.finest_width = head_widths[0]
        self.stages = nn.ModuleList(stages)
        self.seg_layers = nn.ModuleList(Linear(width, num_classes) for width in head_widths)

    def get_heads(self) -> list[nn.Module]:
        """Return the segmentation heads, finest first."""
        return list(self.seg_layers)

    def _compute_coarse_features(self, skips: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the finest stage's input, and the inputs of the supervised coarse heads."""
        x = skips[-1]
        coarse: list[Tensor] = []
        for index in range(len(self.stages) - 1, 0, -1):
            x = self.stages[index](x, skips[index])
            if self.deep_supervision and index < len(self.seg_layers):
                coarse.insert(0, x)
        return x, coarse

    def compute_features(self, skips: list[Tensor]) -> list[Tensor]:
        """Return the input of each supervised head, finest first."""
        x, coarse = self._compute_coarse_features(skips)
        return [self.stages[0](x, skips[0]), *coarse]

    def forward(self, skips: list[Tensor]) -> Tensor | list[Tensor]:
        def classify_finest(x: Tensor, skip: Tensor) -> Tensor:
            return self._classify(self.stages[0](x, skip), 0)

        x, coarse = self._compute_coarse_features(skips)
        sample_size = skips[0][0, 0].numel() * self.finest_width
        finest = ops.map_samples(x, skips[0], function=classify_finest, sample_size=sample_size)
        if not self.deep_supervision:
            return finest
        return [finest, *(self._classify(features, index) for index, features in enumerate(coarse, 1))]

    def _classify(self, x: Tensor, index: int) -> Tensor:
        return to_map(self.seg_layers[index](to_tokens(x))).contiguous()


class SegmentationNetwork(nn.Module):
    """Takes (B, input_channels, *patch_size) and returns float32 logits, whatever autocast the caller has set.

    With `deep_supervision` on it returns a list, finest first, whose sizes are `output_sizes`.

    Args:
        encoder: Maps an image to the decoder's input.
        decoder: Returns the logits, and has the attribute `deep_supervision`.
        input_channels: The number of input channels.
        output_sizes: The spatial shape of each output, finest first. The first is the patch size.
        precision: "auto", "bfloat16" or "float32".
    """

    def __init__(
        self,
        encoder: nn.Module,
        decoder: Any,
        *,
        input_channels: int,
        output_sizes: Sequence[Sequence[int]],
        precision: Precision,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.output_sizes = [tuple(size) for size in output_sizes]
        self.input_shape = (input_channels, *self.output_sizes[0])
        self.precision = precision
        self.layout = channels_last(len(self.output_sizes[0]))
        for module in self.modules():
            if isinstance(module, nn.modules.conv._ConvNd):
                module.to(memory_format=self.layout)

    @property
    def deep_supervision(self) -> bool:
        return bool(self.decoder.deep_supervision)

    @deep_supervision.setter
    def deep_supervision(self, enabled: bool) -> None:
        self.decoder.deep_supervision = enabled

    def forward(
        self, image: Tensor, *, dtype: torch.dtype | None = None, return_features: bool = False
    ) -> Tensor | list[Tensor]:
        """Return the logits of `image`.

        Args:
            image: A batch of patches.
            dtype: The dtype to compute in, instead of the one that `precision` selects for the device.
            return_features: Whether to return the inputs of `decoder.get_heads()` instead, for a fused loss.
        """
        if image.shape[1:] != self.input_shape:
            raise UserError(
                f"This network takes batches of shape {self.input_shape} (channels, then the patch size), "
                f"not {tuple(image.shape[1:])}. Predict in tiles of the patch size, or build it for this size."
            )
        if dtype is None:
            dtype = torch.bfloat16 if uses_bfloat16(self.precision, image.device) else next(self.parameters()).dtype
        logits = self.compute(image, dtype, return_features)
        if return_features:
            return logits
        return (
            [_to_contiguous_float32(level) for level in logits]
            if isinstance(logits, list)
            else _to_contiguous_float32(logits)
        )

    def compute(self, image: Tensor, dtype: torch.dtype, return_features: bool = False) -> Tensor | list[Tensor]:
        """Return the logits or features in the dtype and layout in which they were computed."""
        decode = self.decoder.compute_features if return_features else self.decoder
        with autocast(image.device, dtype):
            return decode(self.encoder(image.to(dtype, memory_format=self.layout)))


def has_standard_forward(network: nn.Module) -> TypeGuard[SegmentationNetwork]:
    """Return whether `network` runs `SegmentationNetwork.forward`, so that its options and `compute` apply."""
    return type(network).forward is SegmentationNetwork.forward


def _to_contiguous_float32(logits: Tensor) -> Tensor:
    return logits.contiguous().float()
