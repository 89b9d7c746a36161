# mypy: ignore-errors
"""Muon's elementwise work on one contiguous weight."""

import triton
import triton.language as tl


@triton.jit
def update_momentum(
    gradient_ptr, buffer_ptr, direction_ptr, divisor_ptr, is_finite_ptr, count, momentum, BLOCK: tl.constexpr
):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, is_finite = offsets < count, tl.load(is_finite_ptr)
    gradient = tl.where(is_finite != 0, tl.load(gradient_ptr + offsets, mask) / tl.load(divisor_ptr), 0.0)
    average = tl.load(buffer_ptr + offsets, mask)
    average += (1 - momentum) * is_finite * (gradient - average)
    tl.store(buffer_ptr + offsets, average, mask)
    tl.store(direction_ptr + offsets, gradient + momentum * (average - gradient), mask)


@triton.jit
def apply_update(weight_ptr, direction_ptr, rate_ptr, count, scale, decay, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    weight, direction = (
        tl.load(weight_ptr + offsets, offsets < count),
        tl.load(direction_ptr + offsets, offsets < count),
    )
    tl.store(
        weight_ptr + offsets,
        weight - tl.load(rate_ptr) * (scale * direction.to(tl.float32) + decay * weight),
        offsets < count,
    )
