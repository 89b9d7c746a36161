"""Views between maps and tokens, cropping and padding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

# By the number of spatial axes.
CONV: dict[int, Callable[..., Tensor]] = {2: F.conv2d, 3: F.conv3d}
CONV_TRANSPOSE: dict[int, Callable[..., Tensor]] = {2: F.conv_transpose2d, 3: F.conv_transpose3d}


def to_tokens(x: Tensor) -> Tensor:
    return x.movedim(1, -1)


def to_map(tokens: Tensor) -> Tensor:
    return tokens.movedim(-1, 1)


def channels_last(ndim: int) -> torch.memory_format:
    return torch.channels_last if ndim == 2 else torch.channels_last_3d


def crop(x: Tensor, size: Sequence[int]) -> Tensor:
    return x[(slice(None), slice(None), *map(slice, size))]


def pad_to_multiple(x: Tensor, multiples: Sequence[int]) -> Tensor:
    """Append zeros to the spatial axes of a map."""
    missing = [-size % multiple for size, multiple in zip(x.shape[2:], multiples, strict=True)]
    return F.pad(x, [pad for amount in reversed(missing) for pad in (0, amount)]) if any(missing) else x


def concatenate(parts: Sequence[Tensor], dim: int) -> Tensor:
    """torch.cat, without its copy of a lone part."""
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]


def activate_(y: Tensor, negative_slope: float, residual: Tensor | None) -> Tensor:
    """Add `residual` to `y` and apply LeakyReLU, in place."""
    y = y if residual is None else y.add_(residual)
    return y if negative_slope == 1 else F.leaky_relu_(y, negative_slope)
