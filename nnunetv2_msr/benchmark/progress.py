"""Shows the progress of a group of jobs and the time left: as a bar on a terminal, and otherwise in the log."""

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from nnunetv2_msr.benchmark.jobs.definitions import PROGRESS_EXTENSION, BenchmarkJob, TrainingJob
from nnunetv2_msr.benchmark.jobs.progress import VALIDATING, JobProgress, call_periodically, read_progress
from nnunetv2_msr.training.forecast import format_finish

log = logging.getLogger(__name__)
REFRESH_SECONDS = 1
FIRST_LOG_SECONDS, LOG_INTERVAL_SECONDS = 60, 600
BAR_FORMAT = "{percentage:3.0f}%|{bar:10}| {desc}"
MAX_NAMED_JOBS = 2


def _get_budget_seconds(job: BenchmarkJob) -> float | None:
    minutes = job.recipe.get("minutes") if isinstance(job, TrainingJob) else None
    return minutes and 60 * minutes


class ProgressDisplay:
    """Reads the progress files of `jobs`, which run on this machine or on a cluster."""

    def __init__(self, jobs: Sequence[BenchmarkJob]) -> None:
        self.jobs, self.finished_paths = jobs, set[str]()
        self.stage_seconds: dict[str, dict[str, float]] = {}  # by job key, which a model's folds share
        self.max_running_count = 1

    def mark_finished(self, job: BenchmarkJob) -> None:
        self.finished_paths.add(job.path_prefix)

    def _estimate_job_seconds(self, job: BenchmarkJob) -> float | None:
        """Use another fold of the model, or else its budget, or else the mean of the other models."""
        totals = {key: sum(stages.values()) for key, stages in self.stage_seconds.items()}
        mean = statistics.fmean(totals.values()) if totals else None
        return totals.get(job.key) or _get_budget_seconds(job) or mean

    def _estimate_remaining_seconds(self, job: BenchmarkJob, progress: JobProgress | None) -> float | None:
        if progress and progress.remaining_seconds is not None:
            return progress.remaining_seconds
        if progress and progress.stage == VALIDATING:
            return self.stage_seconds.get(job.key, {}).get(VALIDATING, 0)
        return self._estimate_job_seconds(job)

    def read_status(self) -> tuple[float, str]:
        """Return the fraction of the jobs that is done, and a line with the time left and the running jobs."""
        states = [(job, read_progress(job)) for job in self.jobs if job.path_prefix not in self.finished_paths]
        running = [(job, progress) for job, progress in states if progress]
        self.max_running_count = max(self.max_running_count, len(running))
        for job, progress in running:
            if progress.stage_seconds:
                self.stage_seconds.setdefault(job.key, {})[progress.stage] = progress.stage_seconds
        estimates = [self._estimate_remaining_seconds(job, progress) for job, progress in states]
        known = [seconds for seconds in estimates if seconds is not None]
        parts = [f"{job.name}: {progress.stage} {progress.fraction:.0%}" for job, progress in running[:MAX_NAMED_JOBS]]
        if len(running) > MAX_NAMED_JOBS:
            parts.append(f"{len(running) - MAX_NAMED_JOBS} more are running")
        if known and len(known) == len(estimates):
            parts.insert(0, f"Expected finish: {format_finish(max(sum(known) / self.max_running_count, *known))}")
        # A job's validation follows its training, and is short beside it.
        done = sum(1 if progress.stage == VALIDATING else progress.fraction for _, progress in running)
        if states and not running:
            parts.append(f"Waiting for: {states[0][0].name}")
        return (len(self.jobs) - len(states) + done) / len(self.jobs), "; ".join(parts)

    @contextmanager
    def show(self) -> Iterator[None]:
        for job in self.jobs:  # of an earlier run. A job that is still running writes it again.
            job.get_file(PROGRESS_EXTENSION).unlink(missing_ok=True)
        log_time = time.monotonic() + FIRST_LOG_SECONDS

        def refresh() -> None:
            nonlocal log_time
            fraction, text = self.read_status()
            if not bar.disable:
                bar.n = fraction
                bar.set_description_str(text)
            elif time.monotonic() >= log_time:
                log_time = time.monotonic() + LOG_INTERVAL_SECONDS
                log.info("%.0f%% of these jobs. %s.", 100 * fraction, text)

        with (
            tqdm(total=1, bar_format=BAR_FORMAT, leave=False, dynamic_ncols=True, disable=None) as bar,
            call_periodically(refresh, REFRESH_SECONDS),
        ):
            yield
