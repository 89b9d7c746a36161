# mypy: ignore-errors
"""Instance norm with its residual and LeakyReLU. A program covers a chunk of one sample's positions.

Each direction has a reduction phase and an elementwise phase, which one launch can run in sequence on a small map.
With BLOCK_T > 0 the input is a convolution of a padded image, which is recomputed instead of stored.
"""

import triton
import triton.language as tl

UNSPECIALIZED = ["position_count", "chunk_count", "chunk_size", "image_size", "tap_count", "affine", "reduce", "apply"]


@triton.jit
def _locate(chunk_count, channel_count, reverse, BLOCK_C: tl.constexpr):
    # A reduction starts at the end, which the previous kernel has left in the L2 cache.
    program = tl.where(reverse, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0))
    block_count = tl.cdiv(channel_count, BLOCK_C)
    channels = program % block_count * BLOCK_C + tl.arange(0, BLOCK_C)
    return (program // block_count // chunk_count).to(tl.int64), program // block_count % chunk_count, channels


@triton.jit
def _load_patches(image_ptr, origins_ptr, taps_ptr, positions, position_count, tap_count, BLOCK_T: tl.constexpr):
    """Return (taps, positions). A position past the end repeats the first, and so does a tap."""
    taps = tl.arange(0, BLOCK_T)
    origins = tl.load(origins_ptr + positions, positions < position_count, other=0)
    return tl.load(image_ptr + (tl.load(taps_ptr + taps, taps < tap_count, other=0)[:, None] + origins[None, :]))


@triton.jit
def _load_input(
    x_ptr,
    kernel_ptr,
    origins_ptr,
    taps_ptr,
    positions,
    channels,
    position_count,
    channel_count,
    tap_count,
    BLOCK_T: tl.constexpr,
):
    if BLOCK_T > 0:
        taps = tl.arange(0, BLOCK_T)[:, None]
        mask = (taps < tap_count) & (channels < channel_count)[None, :]
        kernel = tl.load(kernel_ptr + channels[None, :] * tap_count + taps, mask, other=0.0)
        patches = _load_patches(x_ptr, origins_ptr, taps_ptr, positions, position_count, tap_count, BLOCK_T)
        x = tl.dot(tl.trans(patches), kernel, input_precision="ieee")
    else:
        mask = (positions < position_count)[:, None] & (channels < channel_count)[None, :]
        x = tl.load(x_ptr + positions.to(tl.int64)[:, None] * channel_count + channels[None, :], mask, other=0.0)
    return x.to(tl.float32)


@triton.jit
def _load_moments(sums_ptr, channels, position_count, channel_count, eps):
    """Return the mean and the inverse standard deviation, from shifted sums of values and squares, and the shift."""
    mask = channels < channel_count
    mean = tl.load(sums_ptr + channels, mask, other=0.0) / position_count
    variance = tl.load(sums_ptr + channel_count + channels, mask, other=0.0) / position_count - mean * mean
    shift = tl.load(sums_ptr + 2 * channel_count + channels, mask, other=0.0)
    return (mean + shift)[None, :], tl.rsqrt(tl.maximum(variance, 0.0) + eps)[None, :]


@triton.jit
def _load_affine(weight_ptr, bias_ptr, channels, channel_count, affine):
    mask = channels < channel_count * affine
    weight = tl.load(weight_ptr + channels, mask, other=1.0).to(tl.float32)
    return weight[None, :], tl.load(bias_ptr + channels, mask, other=0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=UNSPECIALIZED)
def instance_norm_forward(
    x_ptr,
    kernel_ptr,
    origins_ptr,
    taps_ptr,
    weight_ptr,
    bias_ptr,
    sums_ptr,
    residual_ptr,
    y_ptr,
    position_count,
    channel_count,
    chunk_count,
    chunk_size,
    image_size,
    tap_count,
    eps,
    slope,
    affine,
    reduce,
    apply,
    RESIDUAL: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """`reduce` writes sums as (B, chunks, 3, C), and `apply` reads them as (B, 3, C)."""
    sample, chunk, channels = _locate(chunk_count, channel_count, apply == 0, BLOCK_C)
    is_channel = channels < channel_count
    x_ptr += sample * image_size if BLOCK_T > 0 else sample * position_count * channel_count
    end = tl.minimum((chunk + 1) * chunk_size, position_count)
    if reduce:
        # Subtracting an estimate of the mean avoids cancellation in E[x^2] - E[x]^2.
        probes = tl.arange(0, 16) * (position_count // 16) + position_count // 32
        x = _load_input(
            x_ptr,
            kernel_ptr,
            origins_ptr,
            taps_ptr,
            probes,
            channels,
            position_count,
            channel_count,
            tap_count,
            BLOCK_T,
        )
        shift = tl.sum(x, 0) / 16
        total, squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32), tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
        for start in range(chunk * chunk_size, end, BLOCK_P):
            positions = start + tl.arange(0, BLOCK_P)
            values = _load_input(
                x_ptr,
                kernel_ptr,
                origins_ptr,
                taps_ptr,
                positions,
                channels,
                position_count,
                channel_count,
                tap_count,
                BLOCK_T,
            )
            values = tl.where((positions < position_count)[:, None], values - shift[None, :], 0.0)
            total += values
            squares += values * values
        partial_ptr = sums_ptr + (sample * chunk_count + chunk) * 3 * channel_count + channels
        tl.store(partial_ptr, tl.sum(total, 0), is_channel)
        tl.store(partial_ptr + channel_count, tl.sum(squares, 0), is_channel)
        tl.store(partial_ptr + 2 * channel_count, tl.where(chunk == 0, shift, 0.0), is_channel)
        tl.debug_barrier()
    if apply:
        mean, inverse_std = _load_moments(
            sums_ptr + sample * 3 * channel_count, channels, position_count, channel_count, eps
        )
        weight, bias = _load_affine(weight_ptr, bias_ptr, channels, channel_count, affine)
        scale = inverse_std * weight
        for start in range(chunk * chunk_size, end, BLOCK_P):
            positions = start + tl.arange(0, BLOCK_P)
            mask = (positions < position_count)[:, None] & is_channel[None, :]
            offsets = (sample * position_count + positions)[:, None] * channel_count + channels[None, :]
            values = _load_input(
                x_ptr,
                kernel_ptr,
                origins_ptr,
                taps_ptr,
                positions,
                channels,
                position_count,
                channel_count,
                tap_count,
                BLOCK_T,
            )
            y = (values - mean) * scale + bias
            if RESIDUAL:
                y += tl.load(residual_ptr + offsets, mask).to(tl.float32)
            tl.store(y_ptr + offsets, tl.where(y > 0, y, y * slope), mask)


@triton.jit
def _load_gradient(
    dy_ptr, y_ptr, rows, channels, mask, normalized, dy_stride, channel_count, slope, RESIDUAL: tl.constexpr
):
    """Return the gradient before the activation. With a residual, the activation's sign is read from the output."""
    dy = tl.load(dy_ptr + rows[:, None] * dy_stride + channels[None, :], mask, other=0.0).to(tl.float32)
    if RESIDUAL:
        normalized = tl.load(y_ptr + rows[:, None] * channel_count + channels[None, :], mask, other=0.0).to(tl.float32)
    return tl.where(normalized > 0, dy, dy * slope)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def instance_norm_backward(
    x_ptr,
    kernel_ptr,
    origins_ptr,
    taps_ptr,
    weight_ptr,
    bias_ptr,
    sums_ptr,
    y_ptr,
    dy_ptr,
    d_sums_ptr,
    dx_ptr,
    d_residual_ptr,
    dy_stride,
    position_count,
    channel_count,
    chunk_count,
    chunk_size,
    image_size,
    tap_count,
    eps,
    slope,
    affine,
    reduce,
    apply,
    RESIDUAL: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """`reduce` writes the gradients of bias and weight as (B, chunks, 2, C), and `apply` reads them as (B, 2, C).

    With BLOCK_T > 0, dx is the convolution kernel's gradient, as (B, chunks, C, taps).
    """
    sample, chunk, channels = _locate(chunk_count, channel_count, apply == 0, BLOCK_C)
    is_channel = channels < channel_count
    x_ptr += sample * image_size if BLOCK_T > 0 else sample * position_count * channel_count
    end = tl.minimum((chunk + 1) * chunk_size, position_count)
    mean, inverse_std = _load_moments(
        sums_ptr + sample * 3 * channel_count, channels, position_count, channel_count, eps
    )
    weight, bias = _load_affine(weight_ptr, bias_ptr, channels, channel_count, affine)
    if reduce:
        d_bias, d_weight = tl.zeros((BLOCK_P, BLOCK_C), tl.float32), tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
        for start in range(chunk * chunk_size, end, BLOCK_P):
            positions = start + tl.arange(0, BLOCK_P)
            mask = (positions < position_count)[:, None] & is_channel[None, :]
            x = _load_input(
                x_ptr,
                kernel_ptr,
                origins_ptr,
                taps_ptr,
                positions,
                channels,
                position_count,
                channel_count,
                tap_count,
                BLOCK_T,
            )
            x = (x - mean) * inverse_std
            dy = _load_gradient(
                dy_ptr,
                y_ptr,
                sample * position_count + positions,
                channels,
                mask,
                x * weight + bias,
                dy_stride,
                channel_count,
                slope,
                RESIDUAL,
            )
            d_bias += dy
            d_weight += dy * x
        partial_ptr = d_sums_ptr + (sample * chunk_count + chunk) * 2 * channel_count + channels
        tl.store(partial_ptr, tl.sum(d_bias, 0), is_channel)
        tl.store(partial_ptr + channel_count, tl.sum(d_weight, 0), is_channel)
        tl.debug_barrier()
    if apply:
        total_ptr = d_sums_ptr + sample * 2 * channel_count + channels
        mean_dy = tl.load(total_ptr, is_channel, other=0.0)[None, :] / position_count
        mean_dy_x = tl.load(total_ptr + channel_count, is_channel, other=0.0)[None, :] / position_count
        if BLOCK_T > 0:
            d_kernel = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for start in range(chunk * chunk_size, end, BLOCK_P):
            positions = start + tl.arange(0, BLOCK_P)
            rows, mask = (
                sample * position_count + positions,
                (positions < position_count)[:, None] & is_channel[None, :],
            )
            x = _load_input(
                x_ptr,
                kernel_ptr,
                origins_ptr,
                taps_ptr,
                positions,
                channels,
                position_count,
                channel_count,
                tap_count,
                BLOCK_T,
            )
            x = (x - mean) * inverse_std
            dy = _load_gradient(
                dy_ptr, y_ptr, rows, channels, mask, x * weight + bias, dy_stride, channel_count, slope, RESIDUAL
            )
            dx = (dy - mean_dy - x * mean_dy_x) * (weight * inverse_std)
            if BLOCK_T > 0:
                patches = _load_patches(x_ptr, origins_ptr, taps_ptr, positions, position_count, tap_count, BLOCK_T)
                d_kernel = tl.dot(patches, tl.where(mask, dx, 0.0).to(patches.dtype), d_kernel, input_precision="ieee")
            else:
                tl.store(dx_ptr + rows[:, None] * channel_count + channels[None, :], dx, mask)
            if RESIDUAL:
                tl.store(d_residual_ptr + rows[:, None] * channel_count + channels[None, :], dy, mask)
        if BLOCK_T > 0:
            taps = tl.arange(0, BLOCK_T)[:, None]
            offsets = ((sample * chunk_count + chunk) * channel_count + channels[None, :]) * tap_count + taps
            tl.store(dx_ptr + offsets, d_kernel, (taps < tap_count) & is_channel[None, :])
