"""Times trainers' steps, each in a process of its own, loading included."""

import contextlib
import math
import multiprocessing
import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch.profiler import ProfilerActivity, profile

from common import synchronize
from nnunetv2_msr.benchmark.stock_trainers import count_stock_workers, set_stock_thread_count
from nnunetv2_msr.planning.cost import GIB
from nnunetv2_msr.runtime.threads import count_allocated_cores
from nnunetv2_msr.training.base import Trainer

ALL_CORES = sorted(os.sched_getaffinity(0))


class Job(NamedTuple):
    dataset: str
    configuration: str
    trainer: str
    plans: str = "nnUNetPlans"
    epochs: str = "1000"  # a given length keeps the plans' patch and batch; empty for the trainer's default


class Measurement(NamedTuple):
    step_seconds: list[float]  # for each number of cores
    first_step_seconds: float  # from the start of the process
    step_voxel_count: int
    peak_gib: float  # reserved on a GPU; on a CPU, the proportional set size of the trainer and its workers
    estimated_gib: float | None
    total_steps: float
    kernel_milliseconds: Counter[str]


def _watch_memory(peak: list[int]) -> None:
    process = psutil.Process()
    while True:
        start = time.perf_counter()
        with contextlib.suppress(psutil.Error):
            peak[0] = max(peak[0], sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True))))
        time.sleep(50 * (time.perf_counter() - start))  # reading it walks the page tables, so keep to 2% of a core


def _restart_loaders(trainer: nnUNetTrainer, core_count: int) -> None:
    _stop_loaders(trainer)
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, ALL_CORES[:core_count])
    if isinstance(trainer, Trainer):
        trainer.worker_count = trainer.backend.configure_training(core_count)
    else:  # stock nnU-Net does not see the affinity mask
        os.environ["nnUNet_n_proc_DA"] = str(count_stock_workers(core_count))
    trainer.dataloader_train, trainer.dataloader_val = trainer.get_dataloaders()


def _stop_loaders(trainer: nnUNetTrainer) -> None:
    for loader in (trainer.dataloader_train, trainer.dataloader_val):
        loader._finish()


def _time_step(trainer: nnUNetTrainer, min_steps: int, min_seconds: float) -> float:
    step_count, start = 0, time.perf_counter()
    while step_count < min_steps or time.perf_counter() - start < min_seconds:
        trainer.train_step(next(trainer.dataloader_train))
        step_count += 1
    synchronize(trainer.device)
    return (time.perf_counter() - start) / step_count


def _profile_step(trainer: nnUNetTrainer, step_count: int = 10) -> Counter[str]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        _time_step(trainer, step_count, 0)
    return Counter({event.key: event.device_time_total / 1000 / step_count for event in profiler.key_averages()})


@contextlib.contextmanager
def _start_trainer(job: Job, device: torch.device) -> Iterator[nnUNetTrainer]:
    multiprocessing.set_start_method("fork", force=True)  # so that workers keep to the cores that they are given
    set_stock_thread_count(device, count_allocated_cores())
    torch.backends.cudnn.benchmark = True  # as nnUNetv2_train does
    with tempfile.TemporaryDirectory() as results, contextlib.redirect_stdout(None):
        os.environ.update(nnUNet_results=results, nnUNet_msr_epochs=job.epochs)
        trainer = get_trainer_from_args(job.dataset, job.configuration, 0, job.trainer, job.plans, device=device)
        trainer.on_train_start()
        trainer.on_train_epoch_start()
        yield trainer
        _stop_loaders(trainer)


def _measure(job: Job, device: torch.device, seconds: float, core_counts: Sequence[int | None]) -> Measurement:
    is_gpu, peak, step_seconds, kernels = device.type == "cuda", [0], [], Counter()
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        if job.trainer != "nnUNetTrainer":  # only stock may reuse compiled kernels
            os.environ["TRITON_CACHE_DIR"] = cache
        trainer = stack.enter_context(_start_trainer(job, device))
        is_ours = isinstance(trainer, Trainer)
        if not is_gpu:
            threading.Thread(target=_watch_memory, args=(peak,), daemon=True).start()
        _time_step(trainer, 1, 0)
        first_step_seconds = time.time() - psutil.Process().create_time()
        if is_gpu:
            _time_step(trainer, 20, 0)  # captures graphs, and drains the batches that workers prepared meanwhile
            if is_ours:
                trainer.validation_step(next(trainer.dataloader_val))
            torch.cuda.empty_cache()  # cuDNN's search is not part of a step
            torch.cuda.reset_peak_memory_stats()
        for core_count in core_counts:
            if core_count and core_count < len(ALL_CORES):
                _restart_loaders(trainer, core_count)
            _time_step(trainer, 2 * is_gpu, seconds / 4 + 1e-9)
            step_seconds.append(_time_step(trainer, 2, seconds))
            if is_gpu and len(step_seconds) == 1:
                peak[0] = torch.cuda.max_memory_reserved()
        if is_gpu:
            kernels = _profile_step(trainer, 10 if is_ours else 1)
        return Measurement(
            step_seconds,
            first_step_seconds,
            trainer.batch_size * math.prod(trainer.configuration_manager.patch_size),
            peak[0] / GIB,
            trainer.memory_plan.estimated_bytes / GIB if is_ours else None,
            trainer.num_epochs * trainer.num_iterations_per_epoch,
            kernels,
        )


def measure_steps(
    job: Job, device: torch.device, seconds: float, core_counts: Sequence[int | None] = (None,)
) -> Measurement:
    """`core_counts` must descend. None stands for all cores."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, job, device, seconds, core_counts).result()


def _run_first_step(job: Job, device: torch.device) -> None:
    os.environ["nnUNet_n_proc_DA"] = "1"
    with _start_trainer(job, device) as trainer:
        _time_step(trainer, 1, 0)


def precompile(jobs: Sequence[Job], device: torch.device, cache_directory: Path) -> None:
    """Fill Inductor's cache for all `jobs` at once. Its timings of a shared GPU are deleted, to be taken again."""
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_run_first_step, jobs, [device] * len(jobs)))
    for file in cache_directory.rglob("*.best_config"):
        file.unlink()
