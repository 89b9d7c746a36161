"""Strides, kernels and windows for a patch size and a voxel spacing."""

import math
from collections.abc import Sequence
from typing import Any

Shape = tuple[int, ...]

MAX_BLOCK_TOKENS = 512
PAPER_EMBEDDING_HALVINGS = 2


def ceil_divide(shape: Sequence[int], divisors: Sequence[int]) -> Shape:
    return tuple(-(-size // divisor) for size, divisor in zip(shape, divisors, strict=True))


def multiply_strides(strides: Sequence[Sequence[int]]) -> Shape:
    return tuple(math.prod(axis) for axis in zip(*strides, strict=True))


def compute_grid_sizes(patch_size: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Shape]:
    """Return the size of the feature map after each stride."""
    return [ceil_divide(patch_size, multiply_strides(strides[: index + 1])) for index in range(len(strides))]


def compute_pyramid(
    patch_size: Sequence[int], spacing: Sequence[float], resolution_count: int
) -> tuple[list[Shape], list[Shape]]:
    """Return the stride into each resolution, full resolution first, and the convolution kernel at it.

    A thick axis is neither halved nor convolved until its spacing is within twice the finest. No axis falls below
    two positions, because instance norm maps a single position to zero.
    """
    strides: list[Shape] = []
    kernels: list[Shape] = []
    stride = kernel = (1,) * len(patch_size)
    for _ in range(resolution_count):
        strides.append(stride)
        patch_size = ceil_divide(patch_size, stride)
        spacing = [spacing_mm * step for spacing_mm, step in zip(spacing, stride, strict=True)]
        kernel = tuple(
            3 if spacing_mm < 2 * min(spacing) else size for spacing_mm, size in zip(spacing, kernel, strict=True)
        )
        kernels.append(kernel)
        halvable = [spacing_mm if size >= 4 else math.inf for spacing_mm, size in zip(spacing, patch_size, strict=True)]
        stride = tuple(2 if spacing_mm < 2 * min(halvable) else 1 for spacing_mm in halvable)
    return strides, kernels


def compute_attention_window(grid: Shape, blocks: int, max_tokens: int) -> Shape:
    """Return a window that splits `grid` into about `blocks` blocks per axis, avoiding padding where possible."""

    def select_length(size: int, target: int) -> int:
        divisors = [length for length in range(1, size + 1) if size % length == 0 and target <= length <= 1.5 * target]
        return divisors[0] if divisors else target

    targets = list(ceil_divide(grid, [blocks] * len(grid)))
    while math.prod(window := tuple(map(select_length, grid, targets))) > max_tokens:
        targets[targets.index(max(targets))] -= 1
    return window


def compute_msr_unet_geometry(options: dict[str, Any], patch_size: Shape, spacing: Sequence[float]) -> dict[str, Any]:
    """Return MSR-UNet's `strides`, `kernels` and `reductions` for its other `options`."""
    level_count, stem_count = len(options["widths"]), len(options["stem_widths"]) or PAPER_EMBEDDING_HALVINGS
    strides, kernels = compute_pyramid(patch_size, spacing, stem_count + level_count)
    if not options["stem_widths"]:
        strides = [strides[0], multiply_strides(strides[: stem_count + 1]), *strides[stem_count + 1 :]]
        kernels = [kernels[0], *kernels[stem_count:]]
    grids = compute_grid_sizes(patch_size, options.get("strides", strides))[-level_count:]
    return {"strides": strides, "kernels": kernels, "reductions": [ceil_divide(grid, grids[-1]) for grid in grids]}


def compute_unest_geometry(options: dict[str, Any], patch_size: Shape, spacing: Sequence[float]) -> dict[str, Any]:
    """Return UNesT's `strides`, `kernels` and `windows` for its other `options`."""
    level_count = len(options["widths"])
    stem_count = len(options["stem_widths"])
    strides, kernels = compute_pyramid(
        patch_size, spacing, stem_count + level_count if stem_count else len(options["decoder_widths"])
    )
    grids = compute_grid_sizes(patch_size, options.get("strides", strides))
    grids = (
        grids[-level_count:] if stem_count else grids[-level_count - 1 : -1]
    )  # the paper's network ends in a bottleneck
    windows = [
        compute_attention_window(grid, 2 ** (level_count - 1 - index), MAX_BLOCK_TOKENS)
        for index, grid in enumerate(grids)
    ]
    return {"strides": strides, "kernels": kernels, "windows": windows}
