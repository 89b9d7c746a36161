"""Core counts, and a threaded map with bounded memory. NumPy, zlib and ITK all release the GIL."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import joblib

from nnunetv2_msr.utils.settings import Count, parse_value

MAX_THREADS = 8
MAX_LOADER_WORKERS = 12
MAX_PENDING_VOXELS = 2**27


def count_allocated_cores() -> int:
    """Return the minimum of the affinity mask, the container's quota and Slurm's grant."""
    cores = joblib.cpu_count()
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def get_max_threads() -> int:
    """Return the thread count for work that shares the cores with nothing else."""
    return min(count_allocated_cores(), MAX_THREADS)


def get_default_thread_count(core_count: int) -> int:
    return min(max(core_count // 2, 1), MAX_THREADS)


def get_count_env(variable: str, default: int) -> int:
    """Read a process or thread count from one of nnU-Net's or OpenMP's environment variables."""
    return parse_value(os.environ.get(variable) or default, Count, variable)


def get_start_method() -> str:
    """Return the start method, with fork for forkserver, whose workers re-import torch and outlive a killed parent."""
    method = multiprocessing.get_start_method()
    return "fork" if method == "forkserver" else method


@contextmanager
def limit_worker_threads() -> Iterator[Callable[[], None]]:
    """Yield an initializer that gives a worker thread one core for torch's operators.

    A second OpenMP team would exceed the cores, and then the first one sleeps between operators, which slows it down.
    """
    import torch

    thread_count = torch.get_num_threads()
    try:
        yield partial(torch.set_num_threads, 1)
    finally:
        torch.set_num_threads(thread_count)  # the initializer also sets the count of threads that start later


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    voxels: Callable[[Item], int],
    initializer: Callable[[], object] | None = None,
) -> Generator[Result]:
    """Yield `function(item)` in order. It works one item ahead, or several while their `voxels` sum to little.

    Each yielded result is replaced by a new item, so that a lead over the consumer is kept.
    """
    if threads == 0:
        yield from map(function, items)
        return
    pending: deque[tuple[Future[Result], int]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=initializer)
    try:
        for item in items:
            pending.append((pool.submit(function, item), voxels(item)))
            del item
            if len(pending) > 2 * threads or (len(pending) > 1 and pending[0][0].done()):
                yield pending.popleft()[0].result()
            while len(pending) > 1 and sum(count for _, count in pending) > MAX_PENDING_VOXELS:
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
