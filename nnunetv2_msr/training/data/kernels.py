# mypy: ignore-errors
"""Triton kernels that sample and augment a batch. Each compiles once, for all sizes, in 2D and 3D.

A 2D patch has depth 1. `rows_ptr` is (2 * B * C, voxels): each row, a channel of a sample, has two slots, and filters
read one and write the other. `table_ptr` holds int64 records, with a float32 stored as its bits. It starts with a
sample record for each sample, followed by a row record for each row, and then by the job records of each launch.
"""

import inspect

import triton
import triton.language as tl

from nnunetv2_msr.training.data import intensity, spatial

# A sample record. Addresses are those of the crop's first voxel, which may lie outside the source volume.
IMAGE_ADDRESS = tl.constexpr(0)
LABEL_ADDRESS = tl.constexpr(1)
STRIDES = tl.constexpr(2)  # of the source volume: channel, z, y
LOWER_BOUNDS = tl.constexpr(5)  # z, y, x in the crop. Voxels out of bounds are padding.
UPPER_BOUNDS = tl.constexpr(8)  # exclusive
FLIPS = tl.constexpr(11)
IS_WARPED = tl.constexpr(14)
AFFINE = tl.constexpr(15)  # 3 x 4 floats, from centred patch coordinates to crop coordinates
SAMPLE_FIELDS = tl.constexpr(27)

# A row record.
FINAL_SLOT = tl.constexpr(0)
IS_MASKED = tl.constexpr(1)
ROW_FIELDS = tl.constexpr(2)

# A job record: one transform of one row.
SOURCE_SLOT = tl.constexpr(0)
DESTINATION_SLOT = tl.constexpr(1)
VALUES = tl.constexpr(2)  # up to 9 floats
JOB_FIELDS = tl.constexpr(11)

# The operations of adjust_kernel.
NOISE = tl.constexpr(0)
BRIGHTNESS = tl.constexpr(1)
CONTRAST = tl.constexpr(2)
GAMMA = tl.constexpr(3)
INVERTED_GAMMA = tl.constexpr(4)
RESTORE_MOMENTS = tl.constexpr(5)

# A job's statistics are (STATISTIC_COUNT, MAX_CHUNKS): count, mean, sum of squared deviations, minimum and maximum.
STATISTIC_COUNT = tl.constexpr(5)
MAX_CHUNKS = tl.constexpr(256)

SPATIAL_BLOCK = tl.constexpr(512)
BLOCK = tl.constexpr(1024)
OUTSIDE = tl.constexpr(spatial.OUTSIDE)
BLUR_RADIUS = tl.constexpr(intensity.BLUR_RADIUS)
EPS = tl.constexpr(intensity.EPS)
INFINITY = tl.constexpr(float("inf"))


def _jit_unspecialized(function):
    """Triton would otherwise compile again for scalars that equal 1 or are multiples of 16."""
    scalars = [name for name in inspect.signature(function).parameters if not name.endswith("_ptr")]
    return triton.jit(function, do_not_specialize=scalars)


@triton.jit
def _load_float(pointer):
    return tl.load(pointer).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _unravel_index(index, height, width):
    line = index // width
    z = line // height
    return z, line - z * height, index - line * width


@triton.jit
def _is_in_bounds(sample_ptr, coordinate, AXIS: tl.constexpr):
    lower = tl.load(sample_ptr + LOWER_BOUNDS + AXIS).to(tl.int32)
    upper = tl.load(sample_ptr + UPPER_BOUNDS + AXIS).to(tl.int32)
    return (coordinate >= lower) & (coordinate < upper)


@triton.jit
def _find_neighbours(sample_ptr, z, y, x, AXIS: tl.constexpr):
    """Return the lower neighbour's coordinate along AXIS, and both neighbours' weights and in-bounds flags."""
    affine_ptr = sample_ptr + AFFINE + 4 * AXIS
    position = _load_float(affine_ptr) * z + _load_float(affine_ptr + 1) * y + _load_float(affine_ptr + 2) * x
    position += _load_float(affine_ptr + 3)
    floor = tl.floor(position)
    fraction = position - floor
    lower = floor.to(tl.int32)
    in_bounds = (_is_in_bounds(sample_ptr, lower, AXIS), _is_in_bounds(sample_ptr, lower + 1, AXIS))
    return lower, (1 - fraction, fraction), in_bounds


@triton.jit
def _vote_label(candidates, weights):
    """The first of the 8 candidates whose label has the largest total weight."""
    winner = candidates[0]
    best_score = tl.full((SPATIAL_BLOCK,), -1.0, tl.float32)
    for first in tl.static_range(8):
        # A label's first candidate collects its whole weight, so earlier candidates need no comparison.
        score = weights[first]
        for other in tl.static_range(first + 1, 8):
            score += tl.where(candidates[other] == candidates[first], weights[other], 0.0)
        winner = tl.where(score > best_score, candidates[first], winner)
        best_score = tl.maximum(score, best_score)
    return winner


@_jit_unspecialized
def gather_kernel(table_ptr, rows_ptr, labels_ptr, channel_count, label_channel_count, depth, height, width):
    """Copy or warp each sample from its source volume. The grid is (blocks, samples)."""
    sample = tl.program_id(1).to(tl.int64)
    sample_ptr = table_ptr + sample * SAMPLE_FIELDS
    voxel_count = depth * height * width
    index = tl.program_id(0) * SPATIAL_BLOCK + tl.arange(0, SPATIAL_BLOCK)
    mask = index < voxel_count
    z, y, x = _unravel_index(index, height, width)
    source_image_ptr = tl.load(sample_ptr + IMAGE_ADDRESS).to(tl.pointer_type(tl.float32))
    source_labels_ptr = tl.load(sample_ptr + LABEL_ADDRESS).to(tl.pointer_type(tl.int16))
    channel_stride = tl.load(sample_ptr + STRIDES)
    z_stride = tl.load(sample_ptr + STRIDES + 1)
    y_stride = tl.load(sample_ptr + STRIDES + 2)
    rows_ptr += sample * channel_count * voxel_count
    labels_ptr += sample * label_channel_count * voxel_count
    if tl.load(sample_ptr + IS_WARPED) == 0:
        offset = z * z_stride + y * y_stride + x
        inside = mask & _is_in_bounds(sample_ptr, z, 0) & _is_in_bounds(sample_ptr, y, 1)
        inside = inside & _is_in_bounds(sample_ptr, x, 2)
        for channel in range(channel_count):
            value = tl.load(source_image_ptr + channel * channel_stride + offset, inside, other=0.0)
            tl.store(rows_ptr + channel * voxel_count + index, value, mask)
        for channel in range(label_channel_count):
            label = tl.load(source_labels_ptr + channel * channel_stride + offset, inside, other=OUTSIDE)
            tl.store(labels_ptr + channel * voxel_count + index, label, mask)
    else:
        centred_z = z.to(tl.float32) - (depth - 1) * 0.5
        centred_y = y.to(tl.float32) - (height - 1) * 0.5
        centred_x = x.to(tl.float32) - (width - 1) * 0.5
        lower_z, z_weights, z_inside = _find_neighbours(sample_ptr, centred_z, centred_y, centred_x, 0)
        lower_y, y_weights, y_inside = _find_neighbours(sample_ptr, centred_z, centred_y, centred_x, 1)
        lower_x, x_weights, x_inside = _find_neighbours(sample_ptr, centred_z, centred_y, centred_x, 2)
        lower_offset = lower_z * z_stride + lower_y * y_stride + lower_x
        offsets = ()
        weights = ()
        masks = ()
        for dz in tl.static_range(2):
            for dy in tl.static_range(2):
                for dx in tl.static_range(2):
                    offsets += (lower_offset + (dz * z_stride + dy * y_stride + dx),)
                    weights += (z_weights[dz] * y_weights[dy] * x_weights[dx],)
                    masks += (mask & z_inside[dz] & y_inside[dy] & x_inside[dx],)
        for channel in range(channel_count):
            image_channel_ptr = source_image_ptr + channel * channel_stride
            total = tl.zeros((SPATIAL_BLOCK,), tl.float32)
            for corner in tl.static_range(8):
                total += weights[corner] * tl.load(image_channel_ptr + offsets[corner], masks[corner], other=0.0)
            tl.store(rows_ptr + channel * voxel_count + index, total, mask)
        for channel in range(label_channel_count):
            label_channel_ptr = source_labels_ptr + channel * channel_stride
            candidates = ()
            for corner in tl.static_range(8):
                candidates += (tl.load(label_channel_ptr + offsets[corner], masks[corner], other=OUTSIDE),)
            tl.store(labels_ptr + channel * voxel_count + index, _vote_label(candidates, weights), mask)


@triton.jit
def _locate_job(table_ptr, rows_ptr, job_offset, voxel_count):
    """Return pointers to the values, the source row and the destination row of this program's job."""
    job_ptr = table_ptr + job_offset + tl.program_id(1) * JOB_FIELDS
    source_ptr = rows_ptr + tl.load(job_ptr + SOURCE_SLOT) * voxel_count
    return job_ptr + VALUES, source_ptr, rows_ptr + tl.load(job_ptr + DESTINATION_SLOT) * voxel_count


@_jit_unspecialized
def blur_kernel(table_ptr, rows_ptr, job_offset, voxel_count, axis_size, axis_stride, reflect):
    """Convolve along one axis. A job's values are its weights. The grid is (blocks, jobs)."""
    values_ptr, source_ptr, destination_ptr = _locate_job(table_ptr, rows_ptr, job_offset, voxel_count)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < voxel_count
    coordinate = index // axis_stride % axis_size
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(2 * BLUR_RADIUS + 1):
        shifted = coordinate + (tap - BLUR_RADIUS)
        clamped = tl.minimum(tl.maximum(shifted, 0), axis_size - 1)
        neighbour = clamped + (clamped - shifted) * reflect
        value = tl.load(source_ptr + (index + (neighbour - coordinate) * axis_stride), mask, other=0.0)
        total += _load_float(values_ptr + tap) * value
    tl.store(destination_ptr + index, total, mask)


@triton.jit
def _find_nearest(coordinate, scale, source_size):
    """The source coordinate of torch's "nearest-exact" mode."""
    return tl.minimum(((coordinate.to(tl.float32) + 0.5) * scale).to(tl.int32), source_size - 1)


@triton.jit
def _find_coarse_neighbours(values_ptr, coordinate, size):
    """Return the fine coordinates and the weights of the two coarse voxels that `coordinate` lies between."""
    coarse_size = _load_float(values_ptr).to(tl.int32)
    position = tl.maximum((coordinate.to(tl.float32) + 0.5) * _load_float(values_ptr + 1) - 0.5, 0.0)
    lower = position.to(tl.int32)
    fraction = position - lower.to(tl.float32)
    upper = tl.minimum(lower + 1, coarse_size - 1)
    scale = _load_float(values_ptr + 2)
    return (_find_nearest(lower, scale, size), _find_nearest(upper, scale, size)), (1 - fraction, fraction)


@_jit_unspecialized
def low_resolution_kernel(table_ptr, rows_ptr, job_offset, depth, height, width):
    """Downsample by nearest neighbour and upsample linearly. The grid is (blocks, jobs).

    A job's values are, for each axis: coarse size, coarse size / size, and size / coarse size.
    """
    voxel_count = depth * height * width
    values_ptr, source_ptr, destination_ptr = _locate_job(table_ptr, rows_ptr, job_offset, voxel_count)
    index = tl.program_id(0) * SPATIAL_BLOCK + tl.arange(0, SPATIAL_BLOCK)
    mask = index < voxel_count
    z, y, x = _unravel_index(index, height, width)
    z_neighbours, z_weights = _find_coarse_neighbours(values_ptr, z, depth)
    y_neighbours, y_weights = _find_coarse_neighbours(values_ptr + 3, y, height)
    x_neighbours, x_weights = _find_coarse_neighbours(values_ptr + 6, x, width)
    total = tl.zeros((SPATIAL_BLOCK,), tl.float32)
    for dz in tl.static_range(2):
        for dy in tl.static_range(2):
            for dx in tl.static_range(2):
                offset = (z_neighbours[dz] * height + y_neighbours[dy]) * width + x_neighbours[dx]
                total += z_weights[dz] * y_weights[dy] * x_weights[dx] * tl.load(source_ptr + offset, mask, other=0.0)
    tl.store(destination_ptr + index, total, mask)


@_jit_unspecialized
def measure_kernel(table_ptr, rows_ptr, statistics_ptr, job_offset, voxel_count, chunk_size):
    """Write the statistics of each chunk of each job's source row. The grid is (chunks, jobs)."""
    _, source_ptr, _ = _locate_job(table_ptr, rows_ptr, job_offset, voxel_count)
    start = tl.program_id(0) * chunk_size
    count = tl.minimum(chunk_size, voxel_count - start)
    # Sums are relative to the chunk's first value, which avoids cancellation and pads the last block neutrally.
    pivot = tl.load(source_ptr + start)
    sums = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    minima = sums + pivot
    maxima = sums + pivot
    for block_start in range(0, count, BLOCK):
        index = block_start + tl.arange(0, BLOCK)
        value = tl.where(index < count, tl.load(source_ptr + start + index, index < count, other=0.0), pivot)
        sums += value - pivot
        squares += (value - pivot) * (value - pivot)
        minima = tl.minimum(minima, value)
        maxima = tl.maximum(maxima, value)
    total = tl.sum(sums, 0)
    shift = total / count.to(tl.float32)
    statistics_ptr += tl.program_id(1) * (STATISTIC_COUNT * MAX_CHUNKS) + tl.program_id(0)
    tl.store(statistics_ptr, count.to(tl.float32))
    tl.store(statistics_ptr + MAX_CHUNKS, pivot + shift)
    tl.store(statistics_ptr + 2 * MAX_CHUNKS, tl.maximum(tl.sum(squares, 0) - total * shift, 0.0))
    tl.store(statistics_ptr + 3 * MAX_CHUNKS, tl.min(minima, 0))
    tl.store(statistics_ptr + 4 * MAX_CHUNKS, tl.max(maxima, 0))


@triton.jit
def _load_chunks(statistics_ptr, chunk_count, STATISTIC: tl.constexpr, PADDING: tl.constexpr):
    chunk = tl.arange(0, MAX_CHUNKS)
    offset = (tl.program_id(1) * STATISTIC_COUNT + STATISTIC) * MAX_CHUNKS
    return tl.load(statistics_ptr + offset + chunk, chunk < chunk_count, other=PADDING)


@triton.jit
def _reduce_moments(statistics_ptr, chunk_count, voxel_count):
    """Return the row's mean and unbiased standard deviation."""
    counts = _load_chunks(statistics_ptr, chunk_count, 0, 0.0)
    means = _load_chunks(statistics_ptr, chunk_count, 1, 0.0)
    mean = tl.sum(counts * means, 0) / voxel_count
    squares = _load_chunks(statistics_ptr, chunk_count, 2, 0.0) + counts * (means - mean) * (means - mean)
    return mean, tl.sqrt(tl.sum(squares, 0) / (voxel_count - 1))


@_jit_unspecialized
def adjust_kernel(
    table_ptr, rows_ptr, statistics_ptr, new_statistics_ptr, job_offset, voxel_count, chunk_count, operation, seed
):
    """Apply a pointwise `operation` with each job's first value. The grid is (blocks, jobs).

    RESTORE_MOMENTS moves the mean and the standard deviation from `new_statistics_ptr` back to `statistics_ptr`.
    """
    values_ptr, source_ptr, destination_ptr = _locate_job(table_ptr, rows_ptr, job_offset, voxel_count)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < voxel_count
    value = tl.load(source_ptr + index, mask, other=0.0)
    parameter = _load_float(values_ptr)
    if operation == NOISE:
        value += parameter * tl.randn((tl.program_id(1).to(tl.int64) << 32) + seed, index)
    elif operation == BRIGHTNESS:
        value *= parameter
    else:
        mean, deviation = _reduce_moments(statistics_ptr, chunk_count, voxel_count)
        if operation == RESTORE_MOMENTS:
            new_mean, new_deviation = _reduce_moments(new_statistics_ptr, chunk_count, voxel_count)
            value = (value - new_mean) * (deviation / tl.maximum(new_deviation, EPS)) + mean
        else:
            low = tl.min(_load_chunks(statistics_ptr, chunk_count, 3, INFINITY), 0)
            high = tl.max(_load_chunks(statistics_ptr, chunk_count, 4, -INFINITY), 0)
            if operation == CONTRAST:
                value = tl.minimum(tl.maximum((value - mean) * parameter + mean, low), high)
            else:
                is_inverted = operation == INVERTED_GAMMA
                base = tl.where(is_inverted, high - value, value - low) / tl.maximum(high - low, EPS)
                power = tl.where(base > 0, tl.exp2(parameter * tl.log2(tl.maximum(base, 1e-30))), 0.0)
                value = power * tl.where(is_inverted, low - high, high - low)
    tl.store(destination_ptr + index, value, mask)


@triton.jit
def _mirror_coordinate(flip_ptr, coordinate, size):
    return tl.where(tl.load(flip_ptr) != 0, size - 1 - coordinate, coordinate)


@_jit_unspecialized
def output_kernel(
    table_ptr,
    rows_ptr,
    labels_ptr,
    membership_ptr,
    data_ptr,
    target_ptr,
    regions_ptr,
    row_offset,
    channel_count,
    label_channel,
    label_channel_count,
    region_count,
    label_count,
    depth,
    height,
    width,
    target_depth,
    target_height,
    target_width,
    z_scale,
    y_scale,
    x_scale,
):
    """Mirror, mask and write `channel_count` image channels, and one target. The grid is (blocks, samples).

    With regions, `membership_ptr` is (region_count, label_count), and the target goes to `regions_ptr`.
    """
    sample = tl.program_id(1).to(tl.int64)
    flips_ptr = table_ptr + sample * SAMPLE_FIELDS + FLIPS
    voxel_count = depth * height * width
    target_count = target_depth * target_height * target_width
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < target_count
    target_z, target_y, target_x = _unravel_index(index, target_height, target_width)
    z = _mirror_coordinate(flips_ptr, _find_nearest(target_z, z_scale, depth), depth)
    y = _mirror_coordinate(flips_ptr + 1, _find_nearest(target_y, y_scale, height), height)
    x = _mirror_coordinate(flips_ptr + 2, _find_nearest(target_x, x_scale, width), width)
    offset = (z * height + y) * width + x
    labels_ptr += (sample * label_channel_count + label_channel) * voxel_count
    label = tl.load(labels_ptr + offset, mask, other=0).to(tl.int32)
    for channel in range(channel_count):
        row = sample * channel_count + channel
        row_ptr = table_ptr + row_offset + row * ROW_FIELDS
        value = tl.load(rows_ptr + tl.load(row_ptr + FINAL_SLOT) * voxel_count + offset, mask, other=0.0)
        is_zeroed = (label == OUTSIDE) & (tl.load(row_ptr + IS_MASKED) != 0)
        tl.store(data_ptr + row * target_count + index, tl.where(is_zeroed, 0.0, value), mask)
    label = tl.maximum(label, 0)
    if region_count == 0:
        tl.store(target_ptr + sample * target_count + index, label.to(tl.int16), mask)
    for region in range(region_count):
        is_member = tl.load(membership_ptr + region * label_count + label, mask & (label < label_count), other=0)
        tl.store(regions_ptr + (sample * region_count + region) * target_count + index, is_member, mask)
