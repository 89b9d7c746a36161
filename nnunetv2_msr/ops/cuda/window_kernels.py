# mypy: ignore-errors
"""MSR-SA's keys and values: gather each window's points, map them linearly, and take the maximum over windows.

x is (B, rows, K), the weight (G, N, K) and the output (B, G, points, N). The output is a slice of a tensor
with `point_stride` points. `bounds` holds each group's first window.
"""

import triton
import triton.language as tl

from nnunetv2_msr.ops.cuda.matmul_kernels import load_tile

UNSPECIALIZED = ["group_count", "point_count", "point_stride"]


@triton.jit
def _split(index, count):
    return index // count, index % count


@triton.jit
def _load_gradient(dy_ptr, argmax_ptr, rows, is_point, outputs, N, window):
    """Return the gradient of the outputs whose maximum is in `window`."""
    dy = load_tile(dy_ptr, rows, is_point, N, outputs, N)
    return tl.where(load_tile(argmax_ptr, rows, is_point, N, outputs, N) == window, dy, 0.0).to(dy.dtype)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def window_max_forward(
    x_ptr,
    weight_ptr,
    rows_ptr,
    bounds_ptr,
    y_ptr,
    argmax_ptr,
    sample_stride,
    N,
    K,
    group_count,
    point_count,
    point_stride,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Padding repeats an earlier window's point, so it is never the first maximum."""
    index, output_block = _split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    index, point_block = _split(index, tl.cdiv(point_count, BLOCK_P))
    sample, group = _split(index, group_count)
    points, outputs = point_block * BLOCK_P + tl.arange(0, BLOCK_P), output_block * BLOCK_N + tl.arange(0, BLOCK_N)
    is_point, first = points < point_count, tl.load(bounds_ptr + group)
    x_ptr += sample.to(tl.int64) * sample_stride
    maximum, argmax = (
        tl.full((BLOCK_P, BLOCK_N), float("-inf"), tl.float32),
        tl.zeros((BLOCK_P, BLOCK_N), tl.int32) + first,
    )
    for window in range(first, tl.load(bounds_ptr + group + 1)):
        rows = tl.load(rows_ptr + window * point_count + points, is_point, other=0)
        y = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
        for start in range(0, K, BLOCK_K):
            inputs = start + tl.arange(0, BLOCK_K)
            weight = load_tile(weight_ptr, group * N + outputs, outputs < N, K, inputs, K)
            y = tl.dot(load_tile(x_ptr, rows, is_point, K, inputs, K), tl.trans(weight), y, input_precision="ieee")
        is_larger = (y > maximum) | (y != y)
        maximum, argmax = tl.where(is_larger, y, maximum), tl.where(is_larger, window, argmax)
    offsets = (index.to(tl.int64) * point_stride + points)[:, None] * N + outputs[None, :]
    mask = is_point[:, None] & (outputs < N)[None, :]
    tl.store(y_ptr + offsets, maximum, mask)
    tl.store(argmax_ptr + offsets, argmax, mask)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "window_count"])
def window_max_input_gradient(
    dy_ptr,
    argmax_ptr,
    weight_ptr,
    rows_ptr,
    mean_weights_ptr,
    dx_ptr,
    sample_stride,
    N,
    K,
    group_count,
    point_count,
    point_stride,
    window_count,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Adds to one window's rows of dx. Without padding, whose mean weight is 0, no row occurs twice."""
    index, input_block = _split(tl.program_id(0), tl.cdiv(K, BLOCK_K))
    index, point_block = _split(index, tl.cdiv(point_count, BLOCK_P))
    sample, window = _split(index, window_count)
    points, inputs = point_block * BLOCK_P + tl.arange(0, BLOCK_P), input_block * BLOCK_K + tl.arange(0, BLOCK_K)
    is_point = points < point_count
    group = (tl.load(rows_ptr + window * point_count) % group_count).to(tl.int32)
    dx = tl.zeros((BLOCK_P, BLOCK_K), tl.float32)
    for start in range(0, N, BLOCK_N):
        outputs = start + tl.arange(0, BLOCK_N)
        dy = _load_gradient(
            dy_ptr, argmax_ptr, (sample * group_count + group) * point_stride + points, is_point, outputs, N, window
        )
        dx = tl.dot(
            dy, load_tile(weight_ptr, group * N + outputs, outputs < N, K, inputs, K), dx, input_precision="ieee"
        )
    rows = tl.load(rows_ptr + window * point_count + points, is_point, other=0)
    is_real = tl.load(mean_weights_ptr + window * point_count + points, is_point, other=0.0) > 0
    pointers = dx_ptr + sample.to(tl.int64) * sample_stride + rows[:, None] * K + inputs[None, :]
    mask = is_real[:, None] & (inputs < K)[None, :]
    tl.store(pointers, tl.load(pointers, mask) + dx, mask)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "batch_size", "chunk_size"])
def window_max_weight_gradient(
    dy_ptr,
    argmax_ptr,
    x_ptr,
    rows_ptr,
    bounds_ptr,
    d_weight_ptr,
    sample_stride,
    N,
    K,
    group_count,
    point_count,
    point_stride,
    batch_size,
    chunk_size,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Writes the gradient of each chunk of samples, as (chunks, G, N, K)."""
    index, input_block = _split(tl.program_id(0), tl.cdiv(K, BLOCK_K))
    index, output_block = _split(index, tl.cdiv(N, BLOCK_N))
    chunk, group = _split(index, group_count)
    inputs, outputs = input_block * BLOCK_K + tl.arange(0, BLOCK_K), output_block * BLOCK_N + tl.arange(0, BLOCK_N)
    d_weight, block_count = tl.zeros((BLOCK_N, BLOCK_K), tl.float32), tl.cdiv(point_count, BLOCK_P)
    for block in range(
        chunk * chunk_size * block_count, tl.minimum((chunk + 1) * chunk_size, batch_size) * block_count
    ):
        sample, points = (
            (block // block_count + tl.zeros((), tl.int64)),
            block % block_count * BLOCK_P + tl.arange(0, BLOCK_P),
        )
        is_point = points < point_count
        for window in range(tl.load(bounds_ptr + group), tl.load(bounds_ptr + group + 1)):
            rows = tl.load(rows_ptr + window * point_count + points, is_point, other=0)
            dy = _load_gradient(
                dy_ptr, argmax_ptr, (sample * group_count + group) * point_stride + points, is_point, outputs, N, window
            )
            x = load_tile(x_ptr + sample * sample_stride, rows, is_point, K, inputs, K)
            d_weight = tl.dot(tl.trans(dy), x, d_weight, input_precision="ieee")
    offsets = (index.to(tl.int64) * N + outputs)[:, None] * K + inputs[None, :]
    tl.store(d_weight_ptr + offsets, d_weight, (outputs < N)[:, None] & (inputs < K)[None, :])
