# mypy: ignore-errors
"""stream = x + scale * branch, and y = gelu(layer_norm(stream)). Flags of 0 or 1 select parts at run time."""

import triton
import triton.language as tl

UNSPECIALIZED = ["row_count", "rows_per_sample", "has_branch", "has_scales", "has_norm", "has_gelu"]


@triton.jit
def compute_gaussian(x):
    """Return the normal distribution and its density, to 1e-7 (Abramowitz and Stegun, 26.2.17)."""
    density = 0.39894228 * tl.exp2(-0.72134752 * x * x)
    root = tl.rsqrt(1.0 + 0.2316419 * tl.abs(x))
    t = root * root
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x > 0, 1.0 - tail, tail), density


@triton.jit
def _normalize(x, is_channel, channel_count, eps):
    x = tl.where(is_channel, x - tl.sum(x, 1)[:, None] * (1.0 / channel_count), 0.0)
    inverse_std = tl.rsqrt(tl.sum(x * x, 1) * (1.0 / channel_count) + eps)[:, None]
    return x * inverse_std, inverse_std


@triton.jit(do_not_specialize=UNSPECIALIZED)
def layer_norm_forward(
    x_ptr,
    branch_ptr,
    scales_ptr,
    weight_ptr,
    bias_ptr,
    stream_ptr,
    y_ptr,
    branch_stride,
    row_count,
    rows_per_sample,
    channel_count,
    eps,
    has_branch,
    has_scales,
    has_norm,
    has_gelu,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    rows = (tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R))[:, None]
    channels = tl.arange(0, BLOCK_C)[None, :]
    is_channel = channels < channel_count
    mask, offsets = (rows < row_count) & is_channel, rows.to(tl.int64) * channel_count + channels
    x = tl.load(x_ptr + offsets, mask, other=0.0)
    if has_branch:
        samples = rows // rows_per_sample
        scales = tl.load(scales_ptr + samples, rows < row_count * has_scales, other=1.0).to(tl.float32)
        row_offsets = samples.to(tl.int64) * branch_stride + (rows % rows_per_sample).to(tl.int64) * channel_count
        x = (x + scales * tl.load(branch_ptr + row_offsets + channels, mask, other=0.0)).to(x.dtype)
        tl.store(stream_ptr + offsets, x, mask)
    if has_norm:
        y, _ = _normalize(x.to(tl.float32), is_channel, channel_count, eps)
        y = y * tl.load(weight_ptr + channels, is_channel) + tl.load(bias_ptr + channels, is_channel)
        if has_gelu:
            y *= compute_gaussian(y)[0]
        tl.store(y_ptr + offsets, y, mask)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "chunk_size", "has_d_stream", "has_dx"])
def layer_norm_backward(
    stream_ptr,
    scales_ptr,
    weight_ptr,
    bias_ptr,
    d_stream_ptr,
    dy_ptr,
    dx_ptr,
    d_branch_ptr,
    d_affine_ptr,
    row_count,
    rows_per_sample,
    channel_count,
    chunk_size,
    eps,
    has_d_stream,
    has_dx,
    has_branch,
    has_scales,
    has_norm,
    has_gelu,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    """Writes the gradients of weight and bias as (chunks, 2, C). The moments are recomputed."""
    chunk, channels = tl.program_id(0), tl.arange(0, BLOCK_C)[None, :]
    is_channel = channels < channel_count
    weight = tl.load(weight_ptr + channels, channels < channel_count * has_norm, other=0.0)
    bias = tl.load(bias_ptr + channels, channels < channel_count * has_norm, other=0.0)
    d_weight, d_bias = tl.zeros((BLOCK_R, BLOCK_C), tl.float32), tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for start in range(chunk * chunk_size, tl.minimum((chunk + 1) * chunk_size, row_count), BLOCK_R):
        rows = (start + tl.arange(0, BLOCK_R))[:, None]
        mask, offsets = (rows < row_count) & is_channel, rows.to(tl.int64) * channel_count + channels
        x = tl.load(stream_ptr + offsets, mask & (rows < row_count * has_norm), other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + offsets, mask & (rows < row_count * has_norm), other=0.0).to(tl.float32)
        dx = tl.load(d_stream_ptr + offsets, mask & (rows < row_count * has_d_stream), other=0.0).to(tl.float32)
        if has_norm:
            x, inverse_std = _normalize(x, is_channel, channel_count, eps)
            if has_gelu:
                y = x * weight + bias
                distribution, density = compute_gaussian(y)
                dy *= distribution + y * density
            d_weight += dy * x
            d_bias += dy
            dy *= weight
            projection = tl.sum(dy, 1)[:, None] + x * tl.sum(dy * x, 1)[:, None]
            dx += (dy - projection * (1.0 / channel_count)) * inverse_std
        if has_dx:
            tl.store(dx_ptr + offsets, dx, mask)
        if has_branch:
            scales = tl.load(scales_ptr + rows // rows_per_sample, rows < row_count * has_scales, other=1.0)
            tl.store(d_branch_ptr + offsets, dx * scales.to(tl.float32), mask)
    if has_norm:
        partial_ptr = d_affine_ptr + chunk * 2 * channel_count + channels
        tl.store(partial_ptr, tl.sum(d_weight, 0)[None, :], is_channel)
        tl.store(partial_ptr + channel_count, tl.sum(d_bias, 0)[None, :], is_channel)
