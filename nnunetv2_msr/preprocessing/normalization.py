"""nnU-Net's normalization schemes, in place and on any device."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from nnunetv2_msr.errors import UserError

MIN_DIVISOR = 1e-8
MAX_RGB_VALUE = 255

# Takes a channel, the training set's foreground statistics, and the zero voxels that a masked scheme leaves out.
Normalizer = Callable[[Tensor, Mapping[str, float], Tensor | None], object]


def _normalize_ct(channel: Tensor, foreground: Mapping[str, float], _: Tensor | None) -> None:
    channel.clamp_(foreground["percentile_00_5"], foreground["percentile_99_5"])
    channel.sub_(foreground["mean"]).div_(max(foreground["std"], MIN_DIVISOR))


def _normalize_z_score(channel: Tensor, _: Mapping[str, float], exterior: Tensor | None) -> None:
    # Rows are reduced in their own dtype and then summed in float64, which is precise and copies nothing.
    count: Tensor | int = channel.numel()
    if exterior is not None:
        count = (count - exterior.count_nonzero()).clamp_min(1)
    channel.sub_(channel.sum(-1).double().sum() / count)
    if exterior is not None:
        channel.masked_fill_(exterior, 0)
    variance = torch.linalg.vector_norm(channel, dim=-1).double().square().sum() / count
    channel.div_(variance.sqrt().clamp_min(MIN_DIVISOR))


def _rescale_to_unit_range(channel: Tensor, *_: object) -> None:
    channel.sub_(channel.amin())
    channel.div_(channel.amax().clamp_min(MIN_DIVISOR))


def _rescale_rgb(channel: Tensor, *_: object) -> None:
    low, high = torch.stack([channel.amin(), channel.amax()]).tolist()
    if low < 0 or high > MAX_RGB_VALUE:
        raise UserError(f"RGB values must lie between 0 and {MAX_RGB_VALUE}, but a channel spans {low:g} to {high:g}.")
    channel.div_(MAX_RGB_VALUE)


MASKED_SCHEME = "ZScoreNormalization"  # the only one that reads use_mask_for_norm
NORMALIZERS: dict[str, Normalizer] = {
    "CTNormalization": _normalize_ct,
    MASKED_SCHEME: _normalize_z_score,
    "RescaleTo01Normalization": _rescale_to_unit_range,
    "RGBTo01Normalization": _rescale_rgb,
    "NoNormalization": lambda *_: None,
}
