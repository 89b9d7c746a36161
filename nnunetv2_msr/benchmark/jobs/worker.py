"""Runs one job: python -m nnunetv2_msr.benchmark.jobs.worker JOB.json"""

import multiprocessing
import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from nnunetv2_msr.benchmark.jobs.definitions import AnyJob, PreparationJob, TrainingJob
from nnunetv2_msr.runtime.error_reporting import describe_failure, exit_on_signal
from nnunetv2_msr.runtime.imports import suspend_garbage_collection
from nnunetv2_msr.runtime.threads import get_max_threads, get_start_method


def _compute_result(job: AnyJob) -> Any:
    """Import only the implementation that `job` needs, and return its result."""
    if isinstance(job, PreparationJob):
        with suspend_garbage_collection():
            from nnunetv2_msr.benchmark.jobs.preparation import run_preparation
        return run_preparation(job)
    if isinstance(job, TrainingJob):
        with suspend_garbage_collection():
            from nnunetv2_msr.benchmark.jobs.training import run_training
        return run_training(job)
    with suspend_garbage_collection():
        from nnunetv2_msr.benchmark.jobs.prediction import run_prediction
    return run_prediction(job)


def run_job(job: AnyJob) -> None:
    """Write the job's result file, or else its error file."""
    Path(job.result_file).parent.mkdir(parents=True, exist_ok=True)
    try:
        # If another benchmark is running the same job, wait for its result.
        with FileLock(f"{job.result_file}.lock"):
            if job.read_result() is None:
                job.write_result(_compute_result(job))
    except Exception as error:
        job.get_file(".error").write_text(describe_failure(error), "utf-8", "backslashreplace")
        raise


def install_signal_handlers() -> None:
    # An orderly exit also terminates a stock trainer's loader processes.
    signal.signal(signal.SIGTERM, exit_on_signal)
    if sys.platform == "win32":
        return
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's time limit signal is for the parent process
    # nnU-Net's pools terminate their workers with SIGTERM, and hang if a Python handler misses it.
    block, unblock = (
        partial(signal.pthread_sigmask, how, [signal.SIGTERM]) for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK)
    )
    os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


def set_default_thread_count() -> None:
    """nnU-Net reads the variable when it is imported."""
    os.environ.setdefault("nnUNet_def_n_proc", str(get_max_threads()))


def main(description_file: Path) -> None:
    multiprocessing.set_start_method(get_start_method(), force=True)
    install_signal_handlers()
    set_default_thread_count()
    run_job(msgspec.json.decode(description_file.read_bytes(), type=AnyJob))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
