# mypy: ignore-errors
"""The segmentation head with the loss sums. Logits exist only in registers.

A program covers a chunk of one sample's positions. WIDE heads have more than BLOCK_C channels.
"""

import triton
import triton.language as tl

UNSPECIALIZED = ["position_count", "chunk_count", "chunk_size", "class_count", "ignore_label"]


@triton.jit
def _load_rows(pointer, rows, is_row, channels, channel_count):
    mask = is_row[:, None] & (channels < channel_count)[None, :]
    return tl.load(pointer + rows[:, None] * channel_count + channels[None, :], mask, other=0.0)


@triton.jit
def _compute_logits(
    x_ptr,
    weight_ptr,
    bias,
    rows,
    is_row,
    classes,
    channel_count,
    class_count,
    WIDE: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    channels = tl.arange(0, BLOCK_C)
    x = _load_rows(x_ptr, rows, is_row, channels, channel_count)
    weight = _load_rows(weight_ptr, classes, classes < class_count, channels, channel_count)
    logits = tl.dot(x, tl.trans(weight), input_precision="ieee")
    if WIDE:
        for start in range(BLOCK_C, channel_count, BLOCK_C):
            x = _load_rows(x_ptr, rows, is_row, start + channels, channel_count)
            weight = _load_rows(weight_ptr, classes, classes < class_count, start + channels, channel_count)
            logits = tl.dot(x, tl.trans(weight), logits, input_precision="ieee")
    return logits + bias[None, :]


@triton.jit
def _load_target(
    target_ptr, sample, positions, classes, position_count, class_count, ignore_label, REGIONS: tl.constexpr
):
    """Return (positions, classes) membership and whether each position is annotated. `ignore_label` is -1 for none."""
    is_row = positions < position_count
    if REGIONS:
        has_ignore_label = tl.minimum(ignore_label + 1, 1)
        target_ptr += sample * (class_count + has_ignore_label) * position_count + positions
        is_ignored = (
            tl.load(
                target_ptr + class_count.to(tl.int64) * position_count,
                positions < position_count * has_ignore_label,
                other=0,
            )
            != 0
        )
        is_annotated = is_row & ~is_ignored
        mask = is_row[:, None] & (classes < class_count)[None, :]
        is_member = tl.load(target_ptr[:, None] + classes.to(tl.int64)[None, :] * position_count, mask, other=0) != 0
        is_member &= is_annotated[:, None]
    else:
        labels = tl.load(target_ptr + sample * position_count + positions, is_row, other=-1).to(tl.int32)
        is_annotated = is_row & (labels != ignore_label)
        is_member = tl.where(is_annotated, labels, -1)[:, None] == classes[None, :]
    return is_member, is_annotated


@triton.jit
def _compute_probabilities(logits, is_annotated, REGIONS: tl.constexpr):
    """Return probabilities that are 0 on ignored positions, and each position's sum of log normalizers."""
    if REGIONS:
        exponentials = tl.exp(-tl.abs(logits))
        probabilities = tl.where(logits > 0, 1.0, exponentials) / (1.0 + exponentials)
        probabilities = tl.where(is_annotated[:, None], probabilities, 0.0)
        log_normalizer = tl.sum(tl.maximum(logits, 0.0) + tl.log(1.0 + exponentials), 1)
    else:
        maximum = tl.max(logits, 1)
        exponentials = tl.exp2((logits - maximum[:, None]) * 1.44269504)
        total = tl.sum(exponentials, 1)
        probabilities = exponentials * tl.where(is_annotated, 1.0 / total, 0.0)[:, None]
        log_normalizer = maximum + tl.log(total)
    return probabilities, log_normalizer


@triton.jit(do_not_specialize=UNSPECIALIZED)
def head_forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    target_ptr,
    sums_ptr,
    position_count,
    channel_count,
    class_count,
    chunk_count,
    chunk_size,
    ignore_label,
    REGIONS: tl.constexpr,
    SQUARED: tl.constexpr,
    WIDE: tl.constexpr,
    CONFUSION: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Writes each chunk's `sum_loss`, or with CONFUSION its `count_logit_confusion`."""
    program, classes = tl.program_id(0), tl.arange(0, BLOCK_K)
    sample, chunk, is_class = (program // chunk_count).to(tl.int64), program % chunk_count, classes < class_count
    bias = tl.load(bias_ptr + classes, is_class, other=float("-inf"))
    overlap, volume = tl.zeros((BLOCK_P, BLOCK_K), tl.float32), tl.zeros((BLOCK_P, BLOCK_K), tl.float32)
    reference = tl.zeros((BLOCK_K,), tl.float32)
    cross_entropy, voxel_count = tl.zeros((BLOCK_P,), tl.float32), tl.zeros((BLOCK_P,), tl.float32)
    for start in range(chunk * chunk_size, tl.minimum((chunk + 1) * chunk_size, position_count), BLOCK_P):
        positions = start + tl.arange(0, BLOCK_P)
        is_member, is_annotated = _load_target(
            target_ptr, sample, positions, classes, position_count, class_count, ignore_label, REGIONS
        )
        logits = _compute_logits(
            x_ptr,
            weight_ptr,
            bias,
            sample * position_count + positions,
            positions < position_count,
            classes,
            channel_count,
            class_count,
            WIDE,
            BLOCK_C,
        )
        if CONFUSION:
            is_predicted = logits > 0 if REGIONS else tl.argmax(logits, 1)[:, None] == classes[None, :]
            predicted = (is_predicted & is_annotated[:, None]).to(tl.float32)
            volume += predicted
            reference += tl.sum(is_member.to(tl.float32), 0)
        else:
            predicted, log_normalizer = _compute_probabilities(logits, is_annotated, REGIONS)
            volume += (predicted * predicted if SQUARED else predicted) + is_member.to(tl.float32)
            cross_entropy += tl.where(is_annotated, log_normalizer - tl.sum(tl.where(is_member, logits, 0.0), 1), 0.0)
            voxel_count += is_annotated.to(tl.float32)
        overlap += tl.where(is_member, predicted, 0.0)
    sums_ptr += program.to(tl.int64) * (3 * class_count if CONFUSION else 2 * class_count + 2)
    tl.store(sums_ptr + classes, tl.sum(overlap, 0), is_class)
    tl.store(sums_ptr + class_count + classes, tl.sum(volume, 0), is_class)
    if CONFUSION:
        tl.store(sums_ptr + 2 * class_count + classes, reference, is_class)
    else:
        tl.store(sums_ptr + 2 * class_count, tl.sum(cross_entropy))
        tl.store(sums_ptr + 2 * class_count + 1, tl.sum(voxel_count))


@triton.jit(do_not_specialize=UNSPECIALIZED)
def head_backward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    target_ptr,
    d_sums_ptr,
    dx_ptr,
    d_parameters_ptr,
    position_count,
    channel_count,
    class_count,
    chunk_count,
    chunk_size,
    ignore_label,
    REGIONS: tl.constexpr,
    SQUARED: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Writes one block of channels: dx, and each chunk's gradients of the weight and then the bias."""
    block_count, classes = tl.cdiv(channel_count, BLOCK_C), tl.arange(0, BLOCK_K)
    program, block = tl.program_id(0) // block_count, tl.program_id(0) % block_count
    sample, chunk, is_class = (program // chunk_count).to(tl.int64), program % chunk_count, classes < class_count
    channels = block * BLOCK_C + tl.arange(0, BLOCK_C) if WIDE else tl.arange(0, BLOCK_C)
    bias = tl.load(bias_ptr + classes, is_class, other=float("-inf"))
    weight = _load_rows(weight_ptr, classes, is_class, channels, channel_count)
    d_sums_ptr += sample * (2 * class_count + 2)
    d_overlap = tl.load(d_sums_ptr + classes, is_class, other=0.0)[None, :]
    d_volume = tl.load(d_sums_ptr + class_count + classes, is_class, other=0.0)[None, :]
    d_cross_entropy = tl.load(d_sums_ptr + 2 * class_count)
    d_weight, d_bias = tl.zeros((BLOCK_K, BLOCK_C), tl.float32), tl.zeros((BLOCK_K, 16), tl.float32)
    for start in range(chunk * chunk_size, tl.minimum((chunk + 1) * chunk_size, position_count), BLOCK_P):
        positions = start + tl.arange(0, BLOCK_P)
        rows, is_row = sample * position_count + positions, positions < position_count
        is_member, is_annotated = _load_target(
            target_ptr, sample, positions, classes, position_count, class_count, ignore_label, REGIONS
        )
        logits = _compute_logits(
            x_ptr, weight_ptr, bias, rows, is_row, classes, channel_count, class_count, WIDE, BLOCK_C
        )
        probabilities, _ = _compute_probabilities(logits, is_annotated, REGIONS)
        d_dice = probabilities * (
            (2 * probabilities * d_volume if SQUARED else d_volume) + tl.where(is_member, d_overlap, 0.0)
        )
        normalization = d_dice if REGIONS else tl.sum(d_dice, 1)[:, None]
        d_logits = (
            d_dice + probabilities * (d_cross_entropy - normalization) - tl.where(is_member, d_cross_entropy, 0.0)
        )
        d_logits = d_logits.to(weight.dtype)
        mask = is_row[:, None] & (channels < channel_count)[None, :]
        tl.store(
            dx_ptr + rows[:, None] * channel_count + channels[None, :],
            tl.dot(d_logits, weight, input_precision="ieee"),
            mask,
        )
        x = _load_rows(x_ptr, rows, is_row, channels, channel_count)
        d_weight = tl.dot(tl.trans(d_logits), x, d_weight, input_precision="ieee")
        d_bias = tl.dot(
            tl.trans(d_logits), tl.full((BLOCK_P, 16), 1.0, tl.float32).to(x.dtype), d_bias, input_precision="ieee"
        )
    d_parameters_ptr += program.to(tl.int64) * class_count * (channel_count + 1)
    mask = is_class[:, None] & (channels < channel_count)[None, :]
    tl.store(d_parameters_ptr + classes[:, None] * channel_count + channels[None, :], d_weight, mask)
    if block == 0:
        tl.store(d_parameters_ptr + class_count * channel_count + classes, tl.sum(d_bias, 1) / 16, is_class)
