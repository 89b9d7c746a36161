"""The batch stream for devices without Triton: worker processes crop, and torch operators transform."""

import itertools
import signal
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from nnunetv2_msr.runtime.threads import get_start_method
from nnunetv2_msr.training.clock import STOP_SIGNALS
from nnunetv2_msr.training.data.batch_stream import BatchStream
from nnunetv2_msr.training.data.reference_transforms import Crops, read_crops, transform_crops
from nnunetv2_msr.training.data.sampler import Sampler


def _ignore_stop_signals(_worker: int) -> None:
    # Schedulers and terminals signal every process, and the trainer needs its workers to finish the step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _skip_collation(crops: Any) -> Any:
    return crops


class _CropDataset(Dataset[Crops]):
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def __getitem__(self, index: int) -> Crops:
        return read_crops(self.sampler.reader, self.sampler.draw_batch(index), self.sampler.spec)


class ReferenceStream(BatchStream):
    def __init__(self, sampler: Sampler, device: torch.device, *, first_index: int, worker_count: int) -> None:
        self.spec, self.device = sampler.spec, device
        self.crops = iter(
            DataLoader(
                _CropDataset(sampler),
                batch_size=None,
                sampler=itertools.count(first_index),
                num_workers=worker_count,
                multiprocessing_context=get_start_method() if worker_count else None,
                collate_fn=_skip_collation,
                pin_memory=device.type == "cuda",
                worker_init_fn=_ignore_stop_signals,
                generator=torch.Generator(),  # the default would draw from the global generator
            )
        )

    def __next__(self) -> dict[str, Any]:
        with self._measure_wait():
            crops = next(self.crops)
        return transform_crops(crops, self.spec, self.device)

    def _finish(self) -> None:
        if hasattr(self.crops, "_shutdown_workers"):
            self.crops._shutdown_workers()
