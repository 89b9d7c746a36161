"""Launches the kernels that turn uploaded inputs into a batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.ops.cuda.launch import launch
from nnunetv2_msr.training.data import kernels
from nnunetv2_msr.training.data.cascade import append_previous_stage
from nnunetv2_msr.training.data.intensity import can_reflect
from nnunetv2_msr.training.data.kernel_inputs import KernelInputs, Step
from nnunetv2_msr.training.data.spec import BatchSpec, expand_to_3d
from nnunetv2_msr.training.data.transfer import copy_to_device

POINTWISE_OPERATIONS = {
    "noise": kernels.NOISE.value,
    "brightness": kernels.BRIGHTNESS.value,
    "contrast": kernels.CONTRAST.value,
    "inverted_gamma": kernels.INVERTED_GAMMA.value,
    "gamma": kernels.GAMMA.value,
}


class KernelTransforms:
    """Equals `transform_crops`, except for the random numbers of the noise. Runs on the current stream."""

    def __init__(self, spec: BatchSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.size = expand_to_3d(spec.patch_size)
        self.voxel_count = math.prod(self.size)
        self.block_count = math.ceil(self.voxel_count / kernels.BLOCK.value)
        self.spatial_block_count = math.ceil(self.voxel_count / kernels.SPATIAL_BLOCK.value)
        self.chunk_size = math.ceil(self.block_count / kernels.MAX_CHUNKS.value) * kernels.BLOCK.value
        self.chunk_count = math.ceil(self.voxel_count / self.chunk_size)
        regions = spec.regions
        self.region_count, self.label_count = len(regions), max(map(max, regions), default=0) + 1
        membership = [np.isin(np.arange(self.label_count), region) for region in regions or [[]]]
        self.membership = copy_to_device(np.array(membership, dtype=np.uint8), device)

    def _allocate(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def __call__(self, inputs: KernelInputs) -> dict[str, Any]:
        spec, table, seed = self.spec, inputs.table, inputs.parameters.seed
        row_count = spec.batch_size * spec.channel_count
        rows = self._allocate(2 * row_count, self.voxel_count)
        labels = self._allocate(spec.batch_size, spec.label_channel_count, self.voxel_count, dtype=torch.int16)
        grid, channel_counts = (self.spatial_block_count, spec.batch_size), (spec.channel_count, labels.shape[1])
        launch(kernels.gather_kernel, grid, table, rows, labels, *channel_counts, *self.size)
        statistics = self._allocate(2, row_count, kernels.STATISTIC_COUNT.value, kernels.MAX_CHUNKS.value).unbind()
        for step in inputs.steps:
            self._run_step(step, table, rows, statistics, seed % 2**31)

        data = self._allocate(spec.batch_size, spec.channel_count, *spec.patch_size)
        coarse_sizes = spec.target_sizes[1:] if spec.target_sizes else ()
        targets = [self._write_output(table, rows, labels, spec.patch_size, data=data)]
        targets += [self._write_output(table, rows, labels, size) for size in coarse_sizes]
        if spec.is_cascaded:
            previous = self._write_output(table, rows, labels, spec.patch_size, label_channel=1)
            data = append_previous_stage(data, previous, spec, seed)
        return {"data": data, "target": targets if spec.target_sizes else targets[0], "keys": inputs.parameters.cases}

    def _run_step(self, step: Step, table: Tensor, rows: Tensor, statistics: Sequence[Tensor], seed: int) -> None:
        grid, jobs = (self.block_count, step.job_count), (step.job_offset, self.voxel_count)

        def measure_rows(output: Tensor) -> None:
            chunk_grid = (self.chunk_count, step.job_count)
            launch(kernels.measure_kernel, chunk_grid, table, rows, output, *jobs, self.chunk_size)

        def adjust_rows(operation: int) -> None:
            launch(kernels.adjust_kernel, grid, table, rows, *statistics, *jobs, self.chunk_count, operation, seed)

        if step.name == "blur":
            axis = (self.size[step.axis], math.prod(self.size[step.axis + 1 :]))
            launch(kernels.blur_kernel, grid, table, rows, *jobs, *axis, int(can_reflect(self.spec.patch_size)))
        elif step.name == "low_resolution":
            grid = (self.spatial_block_count, step.job_count)
            launch(kernels.low_resolution_kernel, grid, table, rows, step.job_offset, *self.size)
        else:
            if step.name not in ("noise", "brightness"):
                measure_rows(statistics[0])
            adjust_rows(POINTWISE_OPERATIONS[step.name])
            if step.name in ("inverted_gamma", "gamma"):
                measure_rows(statistics[1])
                adjust_rows(kernels.RESTORE_MOMENTS.value)

    def _write_output(
        self,
        table: Tensor,
        rows: Tensor,
        labels: Tensor,
        size: Sequence[int],
        *,
        data: Tensor | None = None,
        label_channel: int = 0,
    ) -> Tensor:
        """Return `label_channel` at `size`, as regions if it is the target's. Also fills `data`, if given."""
        spec, target_size = self.spec, expand_to_3d(size)
        region_count = 0 if label_channel else self.region_count
        dtype = torch.bool if region_count else torch.int16
        target = self._allocate(spec.batch_size, region_count or 1, *size, dtype=dtype)
        # An unused output gets another tensor of its dtype, which keeps the kernel to one specialization.
        outputs = (labels, target.view(torch.uint8)) if region_count else (target, self.membership)
        launch(
            kernels.output_kernel,
            (math.ceil(math.prod(size) / kernels.BLOCK.value), spec.batch_size),
            *(table, rows, labels, self.membership, rows if data is None else data, *outputs),
            spec.batch_size * kernels.SAMPLE_FIELDS.value,
            0 if data is None else spec.channel_count,
            *(label_channel, spec.label_channel_count, region_count, self.label_count),
            *self.size,
            *target_size,
            *(length / target_length for length, target_length in zip(self.size, target_size, strict=True)),
        )
        return target
