# mypy: ignore-errors
"""Depthwise convolution with 3x3 planes. A program slides down its columns, so it loads each line once."""

import triton
import triton.language as tl


@triton.jit
def _load_taps(weight_ptr, line, channels, channel_count, tap_count, MIRROR: tl.constexpr):
    first, step = (tap_count - 1 - 3 * line, -1) if MIRROR else (3 * line, 1)
    pointers, mask = weight_ptr + channels * tap_count + first, channels < channel_count
    return tl.load(pointers, mask), tl.load(pointers + step, mask), tl.load(pointers + 2 * step, mask)


@triton.jit
def _accumulate(total, taps, values):
    return total + taps[0] * values[0] + taps[1] * values[1] + taps[2] * values[2]


@triton.jit
def _correlate(totals, x, values):
    return totals[0] + x * values[0], totals[1] + x * values[1], totals[2] + x * values[2]


@triton.jit
def _store_sums(pointers, totals, channel_count, mask):
    for tap in tl.static_range(3):
        tl.store(pointers - tap * channel_count, tl.sum(totals[tap], 0)[None, :], mask)


@triton.jit(do_not_specialize=["column_count", "depth", "height", "width"])
def depthwise_conv(
    source_ptr,
    weight_ptr,
    bias_ptr,
    output_ptr,
    x_ptr,
    d_parameters_ptr,
    channel_count,
    column_count,
    depth,
    height,
    width,
    BACKWARD: tl.constexpr,
    KERNEL_Z: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    """Convolves `source` with a (C, KERNEL_Z, 3, 3) weight. A column is all lines at one sample, z and x.

    BACKWARD convolves the output's gradient with the mirrored weight, and correlates it with the input `x`. That gives
    each block of columns its gradients of the taps and then the bias, as (blocks, taps + 1, C).
    """
    block, channel_block = (
        tl.program_id(0) // tl.cdiv(channel_count, BLOCK_C),
        tl.program_id(0) % tl.cdiv(channel_count, BLOCK_C),
    )
    columns = (block * BLOCK_W + tl.arange(0, BLOCK_W))[:, None]
    channels = (channel_block * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    planes, xs, line_size = columns // width, columns % width, width * channel_count
    is_channel = channels < channel_count
    mask = (columns < column_count) & is_channel
    offsets = (planes.to(tl.int64) * height * width + xs) * channel_count + channels
    zeros = tl.zeros((BLOCK_W, BLOCK_C), tl.float32)
    bias = zeros if BACKWARD else zeros + tl.load(bias_ptr + channels, is_channel)
    d_parameters_ptr += block.to(tl.int64) * (9 * KERNEL_Z + 1) * channel_count
    for plane in range(KERNEL_Z):
        z = planes % depth + plane - KERNEL_Z // 2
        is_inside = mask & (z >= 0) & (z < depth)
        sources = source_ptr + (plane - KERNEL_Z // 2) * height * line_size + offsets
        top = _load_taps(weight_ptr, 3 * plane, channels, channel_count, 9 * KERNEL_Z, BACKWARD)
        middle = _load_taps(weight_ptr, 3 * plane + 1, channels, channel_count, 9 * KERNEL_Z, BACKWARD)
        bottom = _load_taps(weight_ptr, 3 * plane + 2, channels, channel_count, 9 * KERNEL_Z, BACKWARD)
        previous, current, d_bias = bias, bias, zeros  # the outputs of lines y - 1 and y
        d_top, d_middle, d_bottom = (zeros, zeros, zeros), (zeros, zeros, zeros), (zeros, zeros, zeros)
        x_previous, x_current = zeros, zeros
        if BACKWARD:
            x_current = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
        for y in tl.range(height + 1, num_stages=STAGES):
            lines = tl.zeros_like(columns) + y
            is_line, pointers = is_inside & (lines < height), sources + y * line_size
            values = (
                tl.load(pointers - channel_count, is_line & (xs > 0), other=0.0).to(tl.float32),
                tl.load(pointers, is_line, other=0.0).to(tl.float32),
                tl.load(pointers + channel_count, is_line & (xs < width - 1), other=0.0).to(tl.float32),
            )
            result, outputs = _accumulate(previous, bottom, values), output_ptr + offsets + (y - 1) * line_size
            if KERNEL_Z > 1:
                result += tl.load(outputs, mask & (lines * plane > 0), other=0.0)
            tl.store(outputs, result, mask & (lines > 0))
            previous, current = _accumulate(current, middle, values), _accumulate(bias, top, values)
            if BACKWARD:
                x_next = tl.load(x_ptr + offsets + (y + 1) * line_size, mask & (lines < height - 1), other=0.0).to(
                    tl.float32
                )
                d_top, d_middle = _correlate(d_top, x_next, values), _correlate(d_middle, x_current, values)
                d_bottom, d_bias = _correlate(d_bottom, x_previous, values), d_bias + values[1]
                x_previous, x_current = x_current, x_next
        bias = zeros
        if BACKWARD:
            last_tap = d_parameters_ptr + (9 * (KERNEL_Z - plane) - 1) * channel_count + channels
            _store_sums(last_tap, d_top, channel_count, is_channel)
            _store_sums(last_tap - 3 * channel_count, d_middle, channel_count, is_channel)
            _store_sums(last_tap - 6 * channel_count, d_bottom, channel_count, is_channel)
            if plane == KERNEL_Z // 2:
                tl.store(
                    d_parameters_ptr + 9 * KERNEL_Z * channel_count + channels, tl.sum(d_bias, 0)[None, :], is_channel
                )
        tl.debug_barrier()  # the next plane adds to this one's output
