"""Muon's elementwise work on weights of one shape. `is_finite` is 1, or 0 for a step that must change nothing."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nnunetv2_msr.ops.dispatch import dispatch


@dispatch
def update_momentum(
    is_finite: Tensor,
    gradients: Sequence[Tensor],
    buffers: Sequence[Tensor],
    divisor: Tensor,
    momentum: float,
    dtype: torch.dtype,
) -> Tensor:
    """Update `buffers` with `gradients / divisor`, and return the stacked Nesterov directions in `dtype`."""
    stacked = torch.stack(list(gradients)).nan_to_num_(0, 0, 0).mul_(is_finite / divisor.nan_to_num(1))
    averages = torch.stack(list(buffers)).lerp_(stacked, (1 - momentum) * is_finite)
    torch._foreach_copy_(list(buffers), averages.unbind())
    return stacked.lerp_(averages, momentum).to(dtype)


@dispatch
def apply_update(rate: Tensor, weights: Sequence[Tensor], directions: Tensor, scale: float, decay: float) -> None:
    """Subtract rate * (scale * direction + decay * weight) from each weight."""
    updates = directions.to(rate.dtype, memory_format=torch.contiguous_format, copy=True).mul_(rate * scale)
    torch._foreach_mul_(list(weights), 1 - rate * decay)
    torch._foreach_sub_(list(weights), updates.unbind())


@dispatch
def run_independent(anchor: Tensor, tasks: Sequence[Callable[[], None]]) -> None:
    """Run tasks that share no output, on the device of `anchor`."""
    for task in tasks:
        task()
