"""The file through which a running job reports its progress. A thread samples it, so that no step waits."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from nnunetv2_msr.benchmark.jobs.definitions import PROGRESS_EXTENSION, BenchmarkJob
from nnunetv2_msr.utils.files import write_json

SAMPLE_SECONDS = 2
VALIDATING = "validating"


class JobProgress(msgspec.Struct, frozen=True):
    stage: str
    fraction: float  # of the stage
    stage_seconds: float | None  # of the whole stage, at the rate so far

    @property
    def remaining_seconds(self) -> float | None:
        return None if self.stage_seconds is None else (1 - self.fraction) * self.stage_seconds


def read_progress(job: BenchmarkJob) -> JobProgress | None:
    with suppress(OSError):  # the job has not started, or NFS has dropped the replaced file
        return msgspec.json.decode(job.get_file(PROGRESS_EXTENSION).read_bytes(), type=JobProgress)
    return None


@contextmanager
def call_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `function` from a thread, once every `interval_seconds` for the duration of the block."""
    stop = threading.Event()

    def repeat_calls() -> None:
        while not stop.wait(interval_seconds):
            function()

    (thread := threading.Thread(target=repeat_calls, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def report_progress(job: BenchmarkJob, stage: str, get_fraction: Callable[[], float]) -> Iterator[None]:
    """Write the job's progress during the block. The rate counts from the first advance, and so omits start-up."""
    initial_fraction = get_fraction()
    first_advance: tuple[float, float] | None = None  # its time and fraction

    def write_progress() -> None:
        nonlocal first_advance
        with suppress(OSError):  # the job itself reports a full disk
            now, fraction, stage_seconds = time.monotonic(), min(get_fraction(), 1), None
            if first_advance and fraction > first_advance[1]:
                stage_seconds = (now - first_advance[0]) / (fraction - first_advance[1])
            elif not first_advance and fraction > initial_fraction:
                first_advance = now, fraction
            progress = JobProgress(stage, fraction, stage_seconds)
            write_json(job.get_file(PROGRESS_EXTENSION), msgspec.to_builtins(progress))

    write_progress()
    with call_periodically(write_progress, SAMPLE_SECONDS):
        yield


def track_written_files(files: Sequence[Path]) -> Callable[[], float]:
    """Return a function for the fraction of `files` that have been written since this call."""

    def read_times() -> list[int | None]:
        return [file.stat().st_mtime_ns if file.exists() else None for file in files]

    initial_times = read_times()
    return lambda: sum(now != initial for now, initial in zip(read_times(), initial_times, strict=True)) / len(files)
