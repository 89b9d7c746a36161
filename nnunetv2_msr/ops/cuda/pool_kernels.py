# mypy: ignore-errors
"""Max pooling on (rows, channels), where a row is a position of a 3D batch."""

import triton
import triton.language as tl

SIZES = ["row_count", "depth", "height", "width"]
UNSPECIALIZED = [*SIZES, "pooled_depth", "pooled_height", "pooled_width", "stride_z", "stride_y", "stride_x", "overlap"]


@triton.jit
def _locate(program, channel_count, BLOCK_C: tl.constexpr):
    """Return the program's index among the blocks of rows, and its channels."""
    block_count = tl.cdiv(channel_count, BLOCK_C)
    return program // block_count, (program % block_count * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]


@triton.jit
def _get_coordinates(rows, depth, height, width):
    lines = rows // width
    planes = lines // height
    return planes // depth, planes % depth, lines % height, rows % width


@triton.jit
def _is_inside(coordinates, size):
    return (coordinates >= 0) & (coordinates < size)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def max_pool_forward(
    x_ptr,
    y_ptr,
    argmax_ptr,
    channel_count,
    row_count,
    depth,
    height,
    width,
    pooled_depth,
    pooled_height,
    pooled_width,
    stride_z,
    stride_y,
    stride_x,
    overlap,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    """Strides are 1 or 2. The argmax is the first maximum's index in a 3x3x3 window around the cell's first row."""
    block, channels = _locate(tl.program_id(0), channel_count, BLOCK_C)
    rows = (block * BLOCK_R + tl.arange(0, BLOCK_R))[:, None]
    sample, z, y, x = _get_coordinates(rows, pooled_depth, pooled_height, pooled_width)
    z, y, x = z * stride_z, y * stride_y, x * stride_x
    mask = (rows < row_count) & (channels < channel_count)
    x_ptr += (((sample * depth + z) * height + y).to(tl.int64) * width + x) * channel_count + channels
    maximum, argmax = tl.full((BLOCK_R, BLOCK_C), float("-inf"), tl.float32), tl.full((BLOCK_R, BLOCK_C), 13, tl.int32)
    for dz in range((1 - stride_z) * overlap, stride_z):
        for dy in range((1 - stride_y) * overlap, stride_y):
            for dx in tl.static_range(-1, 2):
                is_inside = _is_inside(z + dz, depth) & _is_inside(y + dy, height) & _is_inside(x + dx, width)
                is_inside &= (x + dx >= x - (stride_x - 1) * overlap) & (x + dx < x + stride_x)
                offset = ((dz * height + dy) * width + dx) * channel_count
                values = tl.load(x_ptr + offset, mask & is_inside, other=float("-inf")).to(tl.float32)
                is_larger = (values > maximum) | (values != values)
                maximum, argmax = (
                    tl.where(is_larger, values, maximum),
                    tl.where(is_larger, 13 + dz * 9 + dy * 3 + dx, argmax),
                )
    offsets = rows.to(tl.int64) * channel_count + channels
    tl.store(y_ptr + offsets, maximum, mask)
    tl.store(argmax_ptr + offsets, argmax, mask)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def max_pool_backward(
    dy_ptr,
    argmax_ptr,
    dx_ptr,
    channel_count,
    row_count,
    depth,
    height,
    width,
    pooled_depth,
    pooled_height,
    pooled_width,
    stride_z,
    stride_y,
    stride_x,
    overlap,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    """A row gathers from its own cell and, along axes on which it is the cell's second, from the next."""
    block, channels = _locate(tl.program_id(0), channel_count, BLOCK_C)
    rows = (block * BLOCK_R + tl.arange(0, BLOCK_R))[:, None]
    sample, z, y, x = _get_coordinates(rows, depth, height, width)
    mask = (rows < row_count) & (channels < channel_count)
    dz, dy, dx = z & (stride_z - 1), y & (stride_y - 1), x & (stride_x - 1)
    z, y, x = z >> (stride_z - 1), y >> (stride_y - 1), x >> (stride_x - 1)
    total = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for next_z in range(1 + (stride_z - 1) * overlap):
        for corner in tl.static_range(4):
            next_y, next_x = corner // 2, corner % 2
            is_inside = (dz >= next_z) & (dy >= next_y) & (dx >= next_x)
            is_inside &= (z + next_z < pooled_depth) & (y + next_y < pooled_height) & (x + next_x < pooled_width)
            cells = (
                ((sample * pooled_depth + z + next_z) * pooled_height + y + next_y).to(tl.int64) * pooled_width
                + x
                + next_x
            )
            index = 13 + (dz - 2 * next_z) * 9 + (dy - 2 * next_y) * 3 + dx - 2 * next_x
            argmax = tl.load(argmax_ptr + cells * channel_count + channels, mask & is_inside, other=-1).to(tl.int32)
            gradient = tl.load(dy_ptr + cells * channel_count + channels, mask & is_inside, other=0.0).to(tl.float32)
            total += tl.where(argmax == index, gradient, 0.0)
    tl.store(dx_ptr + rows.to(tl.int64) * channel_count + channels, total, mask)
