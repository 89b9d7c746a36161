# mypy: ignore-errors
"""The sliding window's weighted sum, and resampling with the argmax. Neither stores the logits that it computes.

Whatever depends on a scan's size is not specialized, so that no scan waits for the compiler.
"""

import triton
import triton.language as tl

SIZES = ["plane_count", "row_count", "column_count"]


@triton.jit
def _locate(plane_count, row_count, column_count, BLOCK_P: tl.constexpr):
    """Return the program's positions, their coordinates, and which of them exist."""
    positions = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    lines = positions // column_count
    planes = lines // row_count
    return positions, planes, lines % row_count, positions % column_count, planes < plane_count


@triton.jit
def _get_mirrored_offsets(indices, size, stride, flip_bit):
    return (indices + flip_bit * (size - 1 - 2 * indices)).to(tl.int64) * stride


@triton.jit(
    do_not_specialize=[
        *("sums_ptr", "plane_weights_ptr", "row_weights_ptr", "column_weights_ptr", *SIZES),
        *("first_plane", "first_row", "first_column", "tile_planes", "tile_rows", "tile_columns"),
        *("sums_plane_stride", "sums_row_stride", "class_count", "mirror_count", "flip_bits"),
    ]
)
def accumulate_tile(
    x_ptr,
    weight_ptr,
    bias_ptr,
    sums_ptr,
    plane_weights_ptr,
    row_weights_ptr,
    column_weights_ptr,
    plane_count,
    row_count,
    column_count,
    first_plane,
    first_row,
    first_column,
    mirror_count,
    tile_planes,
    tile_rows,
    tile_columns,
    channel_count,
    mirror_stride,
    plane_stride,
    row_stride,
    column_stride,
    channel_stride,
    sums_plane_stride,
    sums_row_stride,
    class_count,
    flip_bits,
    scale,
    HEAD: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """`flip_bits` holds three bits for each mirror, one for each axis."""
    _, planes, rows, columns, is_position = _locate(plane_count, row_count, column_count, BLOCK_P)
    classes = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    is_class = classes < class_count
    logits = tl.zeros((BLOCK_P, BLOCK_K), tl.float32)
    for mirror in range(mirror_count):
        bits = flip_bits >> 3 * mirror
        offsets = _get_mirrored_offsets(first_plane + planes, tile_planes, plane_stride, bits & 1)
        offsets += _get_mirrored_offsets(first_row + rows, tile_rows, row_stride, bits >> 1 & 1)
        offsets += _get_mirrored_offsets(first_column + columns, tile_columns, column_stride, bits >> 2 & 1)
        if HEAD:
            for start in range(0, channel_count, BLOCK_C):
                channels = start + tl.arange(0, BLOCK_C)
                is_channel = channels < channel_count
                x_offsets = offsets[:, None] + channels[None, :].to(tl.int64) * channel_stride
                x = tl.load(x_ptr + x_offsets, is_position[:, None] & is_channel[None, :], other=0.0)
                weight_offsets = classes[None, :] * channel_count + channels[:, None]
                weight = tl.load(weight_ptr + weight_offsets, is_channel[:, None] & is_class[None, :], other=0.0)
                logits = tl.dot(x, weight.to(x.dtype), logits, input_precision="ieee")
        else:
            x_offsets = offsets[:, None] + classes[None, :].to(tl.int64) * channel_stride
            mask = is_position[:, None] & (classes < channel_count)[None, :]
            logits += tl.load(x_ptr + x_offsets, mask, other=0.0).to(tl.float32)
        x_ptr += mirror_stride
    logits /= mirror_count
    if HEAD:
        logits += tl.load(bias_ptr + classes, is_class, other=0.0)[None, :]
    weights = tl.load(plane_weights_ptr + planes, is_position) * tl.load(row_weights_ptr + rows)
    weights *= tl.load(column_weights_ptr + columns) * scale
    offsets = planes.to(tl.int64) * sums_plane_stride + rows.to(tl.int64) * sums_row_stride + columns * class_count
    pointers, mask = sums_ptr + offsets[:, None] + classes[None, :], is_position[:, None] & is_class[None, :]
    tl.store(pointers, tl.load(pointers, mask) + logits * weights[:, None], mask)


@triton.jit
def _load_neighbors(positions_ptr, indices, is_position, stride):
    """Return the offset of the lower neighbor, the step to the upper one, and the upper one's weight."""
    positions = tl.load(positions_ptr + indices, is_position, other=0.0)
    lower = tl.floor(positions)
    steps = tl.where(positions > lower, stride, 0)
    return (lower.to(tl.int64) * stride)[:, None], steps[:, None], (positions - lower)[:, None]


@triton.jit
def _interpolate_plane(pointers, mask, row_steps, row_weights, column_steps, column_weights):
    top, bottom = tl.load(pointers, mask, other=0.0), tl.load(pointers + row_steps, mask, other=0.0)
    top += (tl.load(pointers + column_steps, mask, other=0.0) - top) * column_weights
    bottom += (tl.load(pointers + row_steps + column_steps, mask, other=0.0) - bottom) * column_weights
    return top + (bottom - top) * row_weights


@triton.jit(
    do_not_specialize=[
        *("logits_ptr", "plane_positions_ptr", "row_positions_ptr", "column_positions_ptr", *SIZES),
        *("plane_stride", "row_stride", "class_count"),
    ]
)
def interpolate_argmax(
    logits_ptr,
    labels_ptr,
    plane_positions_ptr,
    row_positions_ptr,
    column_positions_ptr,
    plane_count,
    row_count,
    column_count,
    plane_stride,
    row_stride,
    class_count,
    BLOCK_P: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    positions, planes, rows, columns, is_position = _locate(plane_count, row_count, column_count, BLOCK_P)
    plane_offsets, plane_steps, plane_weights = _load_neighbors(plane_positions_ptr, planes, is_position, plane_stride)
    row_offsets, row_steps, row_weights = _load_neighbors(row_positions_ptr, rows, is_position, row_stride)
    offsets, column_steps, column_weights = _load_neighbors(column_positions_ptr, columns, is_position, class_count)
    logits_ptr += plane_offsets + row_offsets + offsets
    maxima, labels = tl.full((BLOCK_P, BLOCK_K), -float("inf"), tl.float32), tl.zeros((BLOCK_P, BLOCK_K), tl.int32)
    for start in range(0, class_count, BLOCK_K):
        classes = (start + tl.arange(0, BLOCK_K))[None, :]
        pointers, mask = logits_ptr + classes, is_position[:, None] & (classes < class_count)
        lower = _interpolate_plane(pointers, mask, row_steps, row_weights, column_steps, column_weights)
        upper = _interpolate_plane(pointers + plane_steps, mask, row_steps, row_weights, column_steps, column_weights)
        values = lower + (upper - lower) * plane_weights
        is_greater = mask & (values > maxima)
        maxima, labels = tl.where(is_greater, values, maxima), tl.where(is_greater, classes, labels)
    # Of equal logits, the first class wins.
    labels = tl.where(maxima == tl.max(maxima, 1)[:, None], labels, class_count)
    tl.store(labels_ptr + positions, tl.min(labels, 1), is_position)
