"""Runs jobs on Slurm through submitit. A job that is preempted or times out resumes from its checkpoint."""

import getpass
import logging
import os
import re
import shutil
import subprocess
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import submitit

from nnunetv2_msr.benchmark.jobs.definitions import BenchmarkJob, JobOutcome
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.utils.files import compute_digest

log = logging.getLogger(__name__)
DEFAULT_OPTIONS = {"time": "1440", "cpus_per_task": "8", "mem": "64G"}
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 1, 30
SHUTDOWN_TIMEOUT_SECONDS = 60  # submitit requests a signal 90 seconds before the time limit
RESULT_TIMEOUT_SECONDS = 70  # NFS may hide another node's new file for a minute
MAX_TIMEOUTS, MAX_SUBMISSIONS = 100, 5
# Jobs in these states are resubmitted if the cluster does not requeue them.
INTERRUPTED_STATES = {"PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "TIMEOUT"}
TERMINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE", *INTERRUPTED_STATES}
# The user's configuration, as opposed to what an enclosing allocation exports.
PRESERVED_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")
FILTER_VARIABLES = ("SQUEUE_", "SCANCEL_")
# sbatch reports a submit limit only as text: per user, or shared with other users.
USER_LIMIT = re.compile(r"MaxSubmit")
SHARED_LIMIT = re.compile(r"GrpSubmit|MaxSubmitJobs?PerAccount|temporarily")
SUBMIT_RETRY_SECONDS = 300


class _Task:
    """The callable that submitit runs on the node. The job runs in a child process, which saves on SIGTERM."""

    def __init__(self, command: list[str], log_file: str) -> None:
        self.command, self.log_file = command, log_file

    def __call__(self) -> None:
        with Path(self.log_file).open("ab") as output:
            self.child = subprocess.Popen(self.command, stdout=output, stderr=output)
        while self.child.poll() is None:  # `wait` would hold a lock that `checkpoint` needs
            time.sleep(0.2)
        if self.child.returncode:
            raise SystemExit(1)

    def checkpoint(self) -> Any:
        """Stop the child, and return the task to requeue. submitit calls this on Slurm's signal."""
        self.child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(SHUTDOWN_TIMEOUT_SECONDS)
        return submitit.helpers.DelayedSubmission(_Task(self.command, self.log_file))


@contextmanager
def _clean_environment() -> Iterator[None]:
    preserved = {name: value for name, value in os.environ.items() if name.startswith(PRESERVED_VARIABLES)}
    with submitit.helpers.clean_env([name for name in os.environ if name.startswith(FILTER_VARIABLES)]):
        os.environ.update(preserved)
        yield


def _get_slurm_name(job: BenchmarkJob) -> str:
    return f"msr_{compute_digest([job.result_file, job.key])[:12]}"


@_clean_environment()
def _read_queue() -> dict[str, tuple[str, str]] | None:
    """Return the name and state of the user's jobs by ID, or None on failure. sacct would require accounting."""
    command = ["squeue", "--all", "--noheader", "--states=all", f"--user={getpass.getuser()}", "--format=%i %T %j"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        log.warning("squeue failed: %s", result.stderr.strip())
        return None
    rows = (line.split(maxsplit=2) for line in result.stdout.splitlines())
    return {row[0]: (row[2], row[1]) for row in rows if len(row) == 3}


class SlurmExecutor:
    """Submits jobs to Slurm and waits for them.

    Args:
        options: sbatch options by their long names. `time` is in minutes.
        device: "cuda" requests one GPU per job, unless `options` request GPUs.
    """

    def __init__(self, options: Mapping[str, str], device: str) -> None:
        if not (shutil.which("sbatch") and shutil.which("squeue")):
            raise UserError("Slurm jobs need sbatch and squeue, which are not on PATH.")
        user_options = {name.lstrip("-").replace("-", "_"): value for name, value in options.items()}
        defaults = DEFAULT_OPTIONS | ({"gres": "gpu:1"} if device == "cuda" else {})
        for default, alternative_prefix in (("gres", "gpus"), ("mem", "mem_per"), ("cpus_per_task", "cpus_per")):
            if any(name.startswith(alternative_prefix) for name in user_options):
                defaults.pop(default, None)
        self.options = defaults | user_options
        if not (minutes := self.options.pop("time")).isdecimal() or int(minutes) < 3:
            raise UserError(f"The Slurm option time={minutes} must be an integer number of minutes, at least 3.")
        self.minutes = int(minutes)

    @_clean_environment()
    def _submit(self, job: BenchmarkJob) -> str:
        command = job.prepare_command()
        executor = submitit.SlurmExecutor(job.get_file("").parent / "slurm", max_num_timeout=MAX_TIMEOUTS)
        # Since Slurm 22.05, srun does not inherit --cpus-per-task from sbatch.
        srun_arguments = [f"--cpus-per-task={self.options['cpus_per_task']}"] if "cpus_per_task" in self.options else []
        options = self.options | {"requeue": True}
        executor.update_parameters(
            job_name=_get_slurm_name(job), time=self.minutes, additional_parameters=options, srun_args=srun_arguments
        )
        return executor.submit(_Task(command, str(job.get_file(".log")))).job_id

    def _submit_pending(
        self, pending: deque[BenchmarkJob], active: dict[str, BenchmarkJob], queued_names: Mapping[str, str]
    ) -> None:
        """Move jobs to `active` until sbatch rejects one. `queued_names` has the user's unfinished jobs by ID."""
        ids_by_name = {name: job_id for job_id, name in queued_names.items()}
        for job in [job for job in pending if _get_slurm_name(job) in ids_by_name]:
            pending.remove(job)
            active[ids_by_name[_get_slurm_name(job)]] = job
            log.info("%s is Slurm job %s.", job.name, ids_by_name[_get_slurm_name(job)])
        has_other_jobs = bool(
            queued_names.keys() - {os.environ.get("SLURM_JOB_ID")}
        )  # our own allocation never ends first
        while pending:
            try:
                job_id = self._submit(pending[0])
            except submitit.core.utils.FailedJobError as error:
                is_at_limit = SHARED_LIMIT.search(str(error)) or (has_other_jobs and USER_LIMIT.search(str(error)))
                # All jobs have the same options, so a rejection is temporary if one was accepted.
                if not (active or is_at_limit):
                    raise UserError(f"sbatch rejected {pending[0].name}: {error}") from None
                log.info("A submit limit is reached. %d more jobs are submitted as the queue drains.", len(pending))
                return
            active[job_id] = pending.popleft()
            log.info("%s is Slurm job %s.", active[job_id].name, job_id)

    def __call__(self, jobs: Sequence[BenchmarkJob]) -> Generator[JobOutcome]:
        """Yield each job's outcome when it ends. Jobs that an earlier run left in the queue are not resubmitted."""
        if (queue := _read_queue()) is None:
            raise UserError("squeue failed, so no job was submitted.")
        pending = deque(jobs)
        active: dict[str, BenchmarkJob] = {}
        end_times: dict[str, float] = {}
        submission_counts, poll_seconds = Counter[str](), float(MIN_POLL_SECONDS)
        retry_time, blocking_jobs = 0.0, set[str]()
        try:
            while pending or active:
                if pending and queue is not None:
                    queued_names = {
                        job_id: name for job_id, (name, state) in queue.items() if state not in TERMINAL_STATES
                    }
                    if blocking_jobs - queued_names.keys() or time.monotonic() >= retry_time:
                        self._submit_pending(pending, active, queued_names)
                        blocking_jobs = {*queued_names, *active} - end_times.keys()
                        retry_time = time.monotonic() + SUBMIT_RETRY_SECONDS if pending else 0.0
                time.sleep(poll_seconds := min(1.02 * poll_seconds, MAX_POLL_SECONDS))
                if (queue := _read_queue()) is None:
                    continue
                for job_id, job in list(active.items()):
                    if (state := queue.get(job_id, ("", "COMPLETED"))[1]) not in TERMINAL_STATES:
                        end_times.pop(job_id, None)
                        continue
                    elapsed_seconds = time.monotonic() - end_times.setdefault(job_id, time.monotonic())
                    if state == "COMPLETED" and job.read_result() is None and elapsed_seconds < RESULT_TIMEOUT_SECONDS:
                        continue
                    del active[job_id]
                    submission_counts[job.path_prefix] += 1
                    failure = job.describe_failure(f"Slurm job {job_id} ended as {state}")
                    if failure and state in INTERRUPTED_STATES and submission_counts[job.path_prefix] < MAX_SUBMISSIONS:
                        pending.appendleft(job)
                    else:
                        yield job, failure
        finally:
            if active:
                with _clean_environment():
                    subprocess.run(["scancel", *active])
