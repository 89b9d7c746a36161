"""nnU-Net's tiles and Gaussian weights. Outputs are summed in float32 slabs, which are released once complete."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr import ops
from nnunetv2_msr.ops.logits import Flip, Head
from nnunetv2_msr.preprocessing.resampling import upload_array

# A slab fits into a CPU's cache. An accelerator needs few, large launches instead.
SLAB_VALUES, ACCELERATOR_SLAB_FACTOR = 2**22, 16
NOT_FINITE_MESSAGE = "The network's output is not finite. Its weights may be damaged."

Sink = Callable[[Tensor], None]  # consumes the next slab of logits, as (planes, rows, columns, classes)
SinkFactory = Callable[[int, torch.device], Sink]  # takes the image axis along which slabs advance, and their device


@dataclass(frozen=True)
class Span:
    """A tile's extent along one axis. A patch that is larger than the image is padded at both ends."""

    image: slice
    patch: slice
    patch_weights: Tensor  # 0 in the padding
    weights: Tensor  # its view without the padding


Tile = tuple[Span, ...]


def count_slab_planes(plane_shape: Sequence[int], device: torch.device) -> int:
    return max(SLAB_VALUES * (1 if device.type == "cpu" else ACCELERATOR_SLAB_FACTOR) // math.prod(plane_shape), 1)


def _compute_spans(image_size: int, patch_size: int, step_size: float, device: torch.device) -> list[Span]:
    """Return the spans of one axis, with weights that sum to 1. The Gaussian and the tile grid are both separable.

    nnU-Net's own functions for both would import scipy.ndimage, which is a noticeable part of a short run.
    """
    size, padding = min(image_size, patch_size), max(patch_size - image_size, 0) // 2
    count = math.ceil((image_size - size) / (patch_size * step_size)) + 1 if patch_size > 1 else image_size
    extents = [slice(start, start + size) for start in map(round, np.linspace(0, image_size - size, count))]
    gaussian, total = np.exp(-32 * ((np.arange(size) - size // 2) / size) ** 2), np.zeros(image_size)
    for extent in extents:
        total[extent] += gaussian
    table, patch = np.zeros((count, patch_size)), slice(padding, padding + size)
    table[:, patch] = [gaussian / total[extent] for extent in extents]
    weights = upload_array(table, device, torch.float32)
    return [Span(extent, patch, *rows) for extent, *rows in zip(extents, weights, weights[:, patch], strict=True)]


@lru_cache
def _convert_flips(flips: tuple[Flip, ...], patch_ndim: int, axes: tuple[int, ...]) -> list[Flip]:
    """Convert axes of the patch to indices into `axes`."""
    return [tuple(axes.index(axis + 3 - patch_ndim) for axis in flip) for flip in flips]


class SlidingWindowAccumulator:
    """Extracts an image's tiles, and sums their weighted outputs on `device`.

    It advances along the axis on which a row of tiles is the smallest fraction of the image, and stores only that row.

    Args:
        image: Channels, z, y, x.
        patch_size: Two or three sizes.
        step_size: The distance between tiles as a fraction of the patch size.
        num_classes: The number of logits of a voxel.
        device: Where the sums are stored.
        final_head: If given, features are summed instead of logits, and it is applied once to each finished slab.
    """

    def __init__(
        self,
        image: Tensor,
        patch_size: Sequence[int],
        step_size: float,
        num_classes: int,
        device: torch.device,
        final_head: Head | None = None,
    ) -> None:
        self.image, self.device, self.patch_ndim = image, device, len(patch_size)
        self.final_head = final_head and Head(*(tensor.to(device) for tensor in final_head))
        shape, self.patch_shape = image.shape[1:], (1, *patch_size)[-3:]
        self.axis = min(range(3), key=lambda axis: min(self.patch_shape[axis] / shape[axis], 1) + (shape[axis] == 1))
        self.axes = (self.axis, *(axis for axis in range(3) if axis != self.axis))
        self.spans = [_compute_spans(shape[axis], self.patch_shape[axis], step_size, device) for axis in self.axes]
        self.plane_count, *plane_size = (shape[axis] for axis in self.axes)
        self.plane_shape = (*plane_size, final_head.weight.shape[1] if final_head else num_classes)
        self.planes_per_slab = count_slab_planes((*plane_size, num_classes), device)
        self.slabs: dict[int, Tensor] = {}  # by the index of the first plane
        self.tile_count = math.prod(map(len, self.spans))
        self.finished_tile_count = 0
        self.logit_sum = torch.zeros((), device=device)  # finite if all finished slabs are

    def iterate_tiles(self) -> Iterator[Tile]:
        return itertools.product(*self.spans)

    def get_patch_weights(self, tile: Tile) -> list[Tensor]:
        """Return the weights of `tile` along z, y and x."""
        return [tile[self.axes.index(axis)].patch_weights for axis in range(3)]

    def copy_patch(self, tile: Tile, patch: Tensor) -> None:
        """Copy the image's part of `tile` into `patch`, which holds the padding value."""
        source, target = (x.permute(*(axis + 1 for axis in self.axes), 0) for x in (self.image, patch))
        target[tuple(span.patch for span in tile)] = source[tuple(span.image for span in tile)]

    def add_outputs(
        self, tile: Tile, outputs: Tensor, flips: tuple[Flip, ...], head: Head | None, scale: float
    ) -> None:
        """Add the mean of `outputs` (mirrors, channels, z, y, x), which `head` maps to logits, times `scale`."""
        planes, rows, columns = tile
        outputs = outputs.permute(0, *(axis + 2 for axis in self.axes), 1)
        volume_flips, head = _convert_flips(flips, self.patch_ndim, self.axes), None if self.final_head else head
        start, stop = planes.image.start, planes.image.stop
        for first in range(start - start % self.planes_per_slab, stop, self.planes_per_slab):
            if first not in self.slabs:
                plane_count = min(self.planes_per_slab, self.plane_count - first)
                self.slabs[first] = torch.zeros(plane_count, *self.plane_shape, device=self.device)
            low, high = max(first, start), min(first + self.planes_per_slab, stop)
            corner = (planes.patch.start + low - start, rows.patch.start, columns.patch.start)
            weights = (planes.weights[low - start : high - start], rows.weights, columns.weights)
            sums = self.slabs[first][low - first : high - first, rows.image, columns.image]
            ops.accumulate_tile(outputs, volume_flips, corner, head, weights, scale, sums)

    def finish_tile(self) -> Iterator[Tensor]:
        """Count the next tile as finished, and yield the logits of the slabs that no later tile overlaps."""
        self.finished_tile_count += 1
        row = self.finished_tile_count * len(self.spans[0]) // self.tile_count
        stop = self.spans[0][row].image.start if row < len(self.spans[0]) else self.plane_count
        for first in [first for first, slab in sorted(self.slabs.items()) if first + len(slab) <= stop]:
            slab = self.slabs.pop(first)
            if self.final_head:
                slab = torch.nn.functional.linear(slab, *self.final_head)
            self.logit_sum += slab.sum()
            yield slab
