"""Consumers of the sliding window's slabs, which decide how much of a volume is resampled at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.inference.sliding_window import NOT_FINITE_MESSAGE, count_slab_planes
from nnunetv2_msr.ops.logits import Sampling, SamplingMethod
from nnunetv2_msr.preprocessing.resampling import upload_array


class AxisGrid(NamedTuple):
    """A `Sampling` on the host."""

    positions: np.ndarray
    method: SamplingMethod


class LinearSink:
    """Passes on each output plane as soon as both of the input planes that it lies between have arrived.

    Args:
        write: Takes the index of the first output plane, input planes, and the samplings that map them to the output.
        grids: For the planes, the rows and the columns.
        device: That of the slabs.
    """

    def __init__(
        self, write: Callable[[int, Tensor, Sequence[Sampling]], None], grids: Sequence[AxisGrid], device: torch.device
    ) -> None:
        self.write = write
        self.samplings = [
            Sampling(upload_array(positions, device, torch.float32), method) for positions, method in grids
        ]
        self.upper_planes = np.ceil(grids[0].positions.astype(np.float32))  # rounded as the device's positions are
        self.input_count, self.output_count = 0, 0
        self.last_plane: Tensor | None = None

    def __call__(self, slab: Tensor) -> None:
        self.input_count += len(slab)
        planes = slab if self.last_plane is None else torch.cat([self.last_plane, slab])
        self.last_plane, offset = slab[-1:], self.input_count - len(planes)
        available_count = int(np.searchsorted(self.upper_planes, self.input_count))
        (positions, method), *in_plane = self.samplings
        chunk_size = count_slab_planes(
            [len(sampling.positions) for sampling in in_plane] + [slab.shape[-1]], slab.device
        )
        for first in range(self.output_count, available_count, chunk_size):
            chunk = positions[first : min(first + chunk_size, available_count)] - offset
            self.write(first, planes, [Sampling(chunk, method), *in_plane])
        self.output_count = available_count


class VolumeSink:
    """Collects the whole volume on the host, as a custom resampling function or label manager requires."""

    def __init__(self, export: Callable[[np.ndarray], None], shape: Sequence[int], axis: int) -> None:
        self.export, self.plane_count, self.axis = export, shape[axis], axis
        self.slabs: list[Tensor] = []

    def __call__(self, slab: Tensor) -> None:
        self.slabs.append(slab.cpu())
        if sum(map(len, self.slabs)) == self.plane_count:
            logits = torch.cat(self.slabs).movedim(0, self.axis).movedim(-1, 0).numpy()
            self.slabs.clear()
            if not np.isfinite(logits.sum()):
                raise FloatingPointError(NOT_FINITE_MESSAGE)
            self.export(logits)
