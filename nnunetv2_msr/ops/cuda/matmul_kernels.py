# mypy: ignore-errors
"""Products of coarse rows of K channels with an (N, K) matrix. The N outputs are the taps' fine rows, in sequence."""

import triton
import triton.language as tl

UNSPECIALIZED = ["row_count", "height", "width", "stride_z", "stride_y", "stride_x"]
VECTOR = tl.constexpr(8)  # divides the fine rows' channel count


@triton.jit
def _get_fine_rows(rows, height, width, stride_z, stride_y, stride_x):
    """Return each coarse row's first fine row. Batch and depth form one axis."""
    lines = rows // width
    fine_lines = (lines // height * stride_z * height + lines % height) * stride_y
    return (fine_lines.to(tl.int64) * width + rows % width) * stride_x


@triton.jit
def _locate_outputs(outputs, channel_count, height, width, stride_y, stride_x):
    """Return each output's offset in fine rows and its channel, in a form that shows the compiler whole vectors."""
    vectors, vector_count = outputs // VECTOR, channel_count // VECTOR
    taps = vectors // vector_count
    lines = taps // stride_x
    offsets = (lines // stride_y * height * stride_y + lines % stride_y) * width * stride_x + taps % stride_x
    return offsets.to(tl.int64), vectors % vector_count * VECTOR + outputs % VECTOR


@triton.jit
def load_tile(pointer, rows, is_row, row_stride, columns, column_count):
    mask = is_row[:, None] & (columns < column_count)[None, :]
    return tl.load(pointer + rows.to(tl.int64)[:, None] * row_stride + columns[None, :], mask, other=0.0)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "has_bias", "add", "concatenate"])
def upsample_forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    skip_ptr,
    y_ptr,
    y_stride,
    channel_count,
    N,
    K,
    row_count,
    height,
    width,
    stride_z,
    stride_y,
    stride_x,
    has_bias,
    add,
    concatenate,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    outputs = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.program_id(0) // tl.cdiv(N, BLOCK_N) * BLOCK_R + tl.arange(0, BLOCK_R)
    fine_rows = _get_fine_rows(rows, height, width, stride_z, stride_y, stride_x)[:, None]
    tap_rows, channels = _locate_outputs(outputs, channel_count, height, width, stride_y, stride_x)
    is_row = (rows < row_count)[:, None]
    skip_ptr += fine_rows * channel_count + (tap_rows * channel_count + channels)[None, :]
    skip = tl.load(skip_ptr, is_row & (outputs < N * (add + concatenate))[None, :], other=0.0)
    y = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inputs = start + tl.arange(0, BLOCK_K)
        weight = load_tile(weight_ptr, outputs, outputs < N, K, inputs, K)
        y = tl.dot(load_tile(x_ptr, rows, rows < row_count, K, inputs, K), tl.trans(weight), y, input_precision="ieee")
    y += tl.load(bias_ptr + channels, outputs < N * has_bias, other=0.0)[None, :]
    y_ptr += fine_rows * y_stride + (tap_rows * y_stride + channels)[None, :]
    tl.store(y_ptr, y.to(skip.dtype) + skip * add.to(tl.float32).to(skip.dtype), is_row & (outputs < N)[None, :])
    tl.store(y_ptr + channel_count, skip, is_row & (outputs < N * concatenate)[None, :])


@triton.jit(do_not_specialize=UNSPECIALIZED)
def upsample_input_gradient(
    dy_ptr,
    weight_ptr,
    dx_ptr,
    dy_stride,
    channel_count,
    N,
    K,
    row_count,
    height,
    width,
    stride_z,
    stride_y,
    stride_x,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    inputs = tl.program_id(0) % tl.cdiv(K, BLOCK_K) * BLOCK_K + tl.arange(0, BLOCK_K)
    rows = tl.program_id(0) // tl.cdiv(K, BLOCK_K) * BLOCK_R + tl.arange(0, BLOCK_R)
    is_row = (rows < row_count)[:, None]
    dy_ptr += _get_fine_rows(rows, height, width, stride_z, stride_y, stride_x)[:, None] * dy_stride
    dx = tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
    for start in range(0, N, BLOCK_N):
        outputs = start + tl.arange(0, BLOCK_N)
        tap_rows, channels = _locate_outputs(outputs, channel_count, height, width, stride_y, stride_x)
        dy = tl.load(dy_ptr + (tap_rows * dy_stride + channels)[None, :], is_row & (outputs < N)[None, :], other=0.0)
        dx = tl.dot(dy, load_tile(weight_ptr, outputs, outputs < N, K, inputs, K), dx, input_precision="ieee")
    tl.store(dx_ptr + rows.to(tl.int64)[:, None] * K + inputs[None, :], dx, is_row & (inputs < K)[None, :])


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "chunk_size"])
def parameter_gradients(
    dy_ptr,
    x_ptr,
    weight_ptr,
    dx_ptr,
    d_parameters_ptr,
    dy_stride,
    channel_count,
    N,
    K,
    row_count,
    height,
    width,
    stride_z,
    stride_y,
    stride_x,
    chunk_size,
    UPSAMPLE: tl.constexpr,
    WRITE_DX: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Writes each chunk's gradients of the matrix and then of N biases. WRITE_DX needs N <= BLOCK_N."""
    input_block, chunk = tl.program_id(0) % tl.cdiv(K, BLOCK_K), tl.program_id(1)
    inputs = input_block * BLOCK_K + tl.arange(0, BLOCK_K)
    outputs = tl.program_id(0) // tl.cdiv(K, BLOCK_K) * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = outputs
    if UPSAMPLE:
        tap_rows, channels = _locate_outputs(outputs, channel_count, height, width, stride_y, stride_x)
        columns = tap_rows * dy_stride + channels
    if WRITE_DX:
        weight = load_tile(weight_ptr, outputs, outputs < N, K, inputs, K)
    d_weight, d_bias = tl.zeros((BLOCK_N, BLOCK_K), tl.float32), tl.zeros((BLOCK_N, 16), tl.float32)
    for start in range(chunk * chunk_size, tl.minimum((chunk + 1) * chunk_size, row_count), BLOCK_R):
        rows = start + tl.arange(0, BLOCK_R)
        fine_rows = _get_fine_rows(rows, height, width, stride_z, stride_y, stride_x) if UPSAMPLE else rows.to(tl.int64)
        is_row = (rows < row_count)[:, None]
        dy = tl.load(
            dy_ptr + fine_rows[:, None] * dy_stride + columns[None, :], is_row & (outputs < N)[None, :], other=0.0
        )
        d_weight = tl.dot(
            tl.trans(dy), load_tile(x_ptr, rows, rows < row_count, K, inputs, K), d_weight, input_precision="ieee"
        )
        d_bias = tl.dot(
            tl.trans(dy), tl.full((BLOCK_R, 16), 1.0, tl.float32).to(dy.dtype), d_bias, input_precision="ieee"
        )
        if WRITE_DX:
            dx = tl.dot(dy, weight, input_precision="ieee")
            tl.store(dx_ptr + rows.to(tl.int64)[:, None] * K + inputs[None, :], dx, is_row & (inputs < K)[None, :])
    d_parameters_ptr += chunk.to(tl.int64) * N * (K + 1)
    tl.store(
        d_parameters_ptr + outputs[:, None] * K + inputs[None, :],
        d_weight,
        (outputs < N)[:, None] & (inputs < K)[None, :],
    )
    if input_block == 0:
        tl.store(d_parameters_ptr + N * K + outputs, tl.sum(d_bias, 1) / 16, outputs < N)
