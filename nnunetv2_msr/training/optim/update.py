"""A weight update that needs no host synchronization."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


@contextmanager
def use_device_rates(optimizer: Optimizer, rates: Sequence[Tensor]) -> Iterator[None]:
    """Read each group's learning rate from a tensor, as a CUDA graph requires. Restore the groups on exit."""
    groups = optimizer.param_groups
    optimizer.param_groups = [
        group | {"lr": rate, "capturable": True} for group, rate in zip(groups, rates, strict=True)
    ]
    try:
        yield
    finally:
        optimizer.param_groups = groups


def step_if_finite(
    optimizer: Optimizer, loss: Tensor, clip_norm: float | None, scaler: torch.GradScaler | None = None
) -> Tensor:
    """Clip the gradients and step. Return the loss, or NaN if a non-finite loss or gradient skipped the step.

    A step whose gradients overflow at the loss scale of `scaler` is skipped too, but returns its loss.
    """
    if scaler:
        scaler.unscale_(optimizer)
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    norm = nn.utils.get_total_norm(gradients)
    is_nonfinite = ~torch.isfinite(norm + loss)
    divisor = None if clip_norm is None else (norm / clip_norm).clamp(min=1)
    if optimizer.defaults.get("fused"):
        # Fused optimizers divide the gradients by `grad_scale` and skip on `found_inf`, as for a GradScaler.
        vars(optimizer).update(grad_scale=divisor, found_inf=is_nonfinite.float())
        optimizer.step()
    elif not is_nonfinite:  # a subclass's own optimizer
        if divisor is not None:
            for gradient in gradients:
                gradient.div_(divisor)
        optimizer.step()
    if scaler:
        is_nonfinite &= ~loss.isfinite() | (scaler.scale(torch.ones_like(loss)) <= 1)
        scaler.update()
    return loss.masked_fill(is_nonfinite, math.nan)
