"""Divides a run's cases among several devices. Each but the first has a worker process, and so its own GIL."""

import logging
import math
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from nnunetv2_msr.inference.configuration import ModelOptions
from nnunetv2_msr.inference.directory.options import DirectoryOptions
from nnunetv2_msr.inference.directory.records import CaseResult, ScanIdentity
from nnunetv2_msr.inference.directory.tasks import CaseTask
from nnunetv2_msr.runtime.gpus import get_gpu_environment

log = logging.getLogger(__name__)
WORKER_MODULE = "nnunetv2_msr.inference.worker"
VOXEL_PASSES_PER_DEVICE = 2**30  # a few seconds of a GPU's work, which is about what a worker takes to start


@dataclass(frozen=True)
class FurtherDevices:
    devices: Sequence[torch.device]
    model_options: ModelOptions
    pass_count: int  # the folds times the mirrors


@dataclass(frozen=True)
class Reservation:
    """What the main process has decided about a case. A `CaseTask` holds open scans, and cannot be pickled."""

    name: str
    scan: ScanIdentity
    signature: str
    may_back_up_mask: bool


@dataclass(frozen=True)
class WorkerJob:
    model_options: ModelOptions
    source: Path
    output: Path
    options: DirectoryOptions
    reservations: dict[str, Reservation]  # by the case's default name

    @classmethod
    def from_tasks(
        cls, tasks: Sequence[CaseTask], model_options: ModelOptions, output: Path, options: DirectoryOptions
    ) -> Self:
        reservations = {
            task.case.name: Reservation(task.name, task.scan, task.signature, task.may_back_up_mask) for task in tasks
        }
        options = replace(options, cases=list(reservations), format_message=str)
        return cls(model_options, tasks[0].source, output, options, reservations)


def divide_tasks(tasks: Sequence[CaseTask], further: FurtherDevices) -> list[list[CaseTask]]:
    """Return lists of similar total size: one for the first device, and one for each further one that is worth it."""
    voxel_passes = further.pass_count * sum(task.inputs.network_voxels for task in tasks)
    count = min(1 + len(further.devices), len(tasks), math.ceil(voxel_passes / VOXEL_PASSES_PER_DEVICE))
    if count <= 1:
        return [list(tasks)]
    groups, totals = [list[CaseTask]() for _ in range(count)], [0] * count
    for task in sorted(tasks, key=lambda task: -task.inputs.network_voxels):
        index = totals.index(min(totals))
        groups[index].append(task)
        totals[index] += task.inputs.network_voxels
    return groups


class Worker:
    """A process that predicts `tasks` on `device`, until `stop` is called.

    It sends None when it is ready, the result of each case that did not fail, and a message if it cannot continue.
    """

    def __init__(
        self,
        device: torch.device,
        tasks: Sequence[CaseTask],
        job: WorkerJob,
        report: Callable[[CaseTask, CaseResult], None],
    ) -> None:
        self.device, self.is_ready, self.results = device, False, list[CaseResult]()
        self._remaining, self._report = {task.name: task for task in tasks}, report
        self._failure: str | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", WORKER_MODULE, device.type],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | (get_gpu_environment(device.index or 0) if device.type == "cuda" else {}),
        )
        self._thread = threading.Thread(target=self._communicate, args=[job])
        self._thread.start()

    def _communicate(self, job: WorkerJob) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._process as process:
            assert process.stdin and process.stdout
            pickle.dump(job, process.stdin)
            process.stdin.close()
            while not isinstance(message := pickle.load(process.stdout), str):
                self.is_ready = True
                if message is not None:
                    self.results.append(message)
                    self._report(self._remaining.pop(message.case), message)
            self._failure = message

    def stop(self) -> None:
        self._process.terminate()
        self._thread.join()

    def finish(self) -> list[CaseTask]:
        """Wait for the process, or stop it if it is not ready yet. Return the tasks that have no result."""
        if not (self.is_ready or self._failure) and self._thread.is_alive():
            self.stop()
        else:
            self._thread.join()
            if self._failure or self._process.returncode:
                cause = self._failure or f"Its process ended with the status {self._process.returncode}."
                log.warning("%s has failed, so the first device predicts its remaining cases. %s", self.device, cause)
        return list(self._remaining.values())
