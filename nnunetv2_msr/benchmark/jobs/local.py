"""Runs jobs on this machine: one per GPU, or one at a time on the CPU, so that equal time means equal compute."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import torch

from nnunetv2_msr.benchmark.jobs.definitions import BenchmarkJob, JobExecutor, JobOutcome
from nnunetv2_msr.benchmark.jobs.fork_server import ForkServer
from nnunetv2_msr.runtime.threads import count_allocated_cores

POLL_SECONDS = 0.1
SHUTDOWN_TIMEOUT_SECONDS = 120  # for saving a checkpoint


def create_slots(device: str) -> list[dict[str, str]]:
    """Return the extra environment variables of each job that may run concurrently."""
    gpu_count = torch.cuda.device_count() if device == "cuda" else 0
    if gpu_count < 2:
        return [{}]
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible_devices.split(",")[:gpu_count] if visible_devices else map(str, range(gpu_count))
    core_count = str(max(count_allocated_cores() // gpu_count, 1))
    # Our core count comes from joblib, which reads LOKY_MAX_CPU_COUNT.
    return [{"CUDA_VISIBLE_DEVICES": gpu, "LOKY_MAX_CPU_COUNT": core_count} for gpu in gpus]


class _LocalExecutor:
    def __init__(self, device: str) -> None:
        self.device = device
        self.server: ForkServer | None = None

    def _start_job(self, job: BenchmarkJob, slot: dict[str, str]) -> subprocess.Popen[bytes] | ForkServer:
        command, log_file = job.prepare_command(), job.get_file(".log")
        if self.device != "cpu" or sys.platform != "linux":
            with log_file.open("ab") as log:
                return subprocess.Popen(command, env=os.environ | slot, stdout=log, stderr=log)
        if self.server is None or self.server.has_exited:
            self.server = ForkServer(log_file)
        self.server.start_job(job)
        return self.server

    def run_jobs(self, jobs: Sequence[BenchmarkJob]) -> Generator[JobOutcome]:
        """Yield each job's outcome when it ends. Closing the generator terminates the running jobs."""
        pending, free_slots = deque(jobs), create_slots(self.device)
        running: dict[subprocess.Popen[bytes] | ForkServer, tuple[BenchmarkJob, dict[str, str]]] = {}
        try:
            while pending or running:
                while pending and free_slots:
                    job, slot = pending.popleft(), free_slots.pop()
                    running[self._start_job(job, slot)] = job, slot
                time.sleep(POLL_SECONDS)
                for process in [process for process in running if process.poll() is not None]:
                    job, slot = running.pop(process)
                    free_slots.append(slot)
                    yield job, job.describe_failure(f"Its process exited with code {process.returncode}")
        finally:
            for process in running:
                process.terminate()
            for process in running:
                try:
                    process.wait(SHUTDOWN_TIMEOUT_SECONDS)
                finally:
                    process.kill()


@contextmanager
def open_local_executor(device: str) -> Iterator[JobExecutor]:
    executor = _LocalExecutor(device)
    try:
        yield executor.run_jobs
    finally:
        if executor.server:
            executor.server.close()
