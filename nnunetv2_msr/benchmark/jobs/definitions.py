"""The descriptions of jobs, and the files through which a job's process reports its result or error."""

import sys
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from nnunetv2_msr.utils.files import read_json, write_json

PROGRESS_EXTENSION = ".progress"


class BenchmarkJob(msgspec.Struct, frozen=True, tag=True):
    """The fields that all jobs have.

    Args:
        name: Shown to the user.
        path_prefix: The path of the job's description, log, progress and error file, without the extension.
        result_file: The JSON file that holds the result, with the key that it is valid for.
        key: The digest of everything that determines the result.
        device: "cpu" or "cuda".
    """

    name: str
    path_prefix: str
    result_file: str
    key: str
    device: str

    def get_file(self, extension: str) -> Path:
        return Path(self.path_prefix + extension)

    def read_result(self) -> Any:
        """Return the stored result, or None if there is none for this job's key."""
        record = read_json(file) if (file := Path(self.result_file)).exists() else {}
        return record["result"] if record.get("key") == self.key else None

    def write_result(self, result: Any) -> None:
        write_json(Path(self.result_file), {"key": self.key, "result": result})

    def prepare_command(self) -> list[str]:
        """Write the job's description, and return the command that runs it."""
        description_file = self.get_file(".json")
        description_file.parent.mkdir(parents=True, exist_ok=True)
        write_json(description_file, msgspec.to_builtins(self))
        self.get_file(".error").unlink(missing_ok=True)
        return [sys.executable, "-u", "-m", "nnunetv2_msr.benchmark.jobs.worker", str(description_file)]

    def describe_failure(self, exit_status: str) -> str | None:
        """Return why the job has no result, from its error file or else `exit_status`. None if it has a result."""
        if self.read_result() is not None:
            return None
        cause = file.read_text("utf-8") if (file := self.get_file(".error")).exists() else exit_status
        return f"{cause.rstrip('.')}. See {self.get_file('.log')}."


class PreparationJob(BenchmarkJob, frozen=True):
    dataset_name: str
    plans_name: str
    configurations: list[str]


class TrainingJob(BenchmarkJob, frozen=True):
    trainer_name: str
    configuration: str
    plans: dict[str, Any]
    recipe: dict[str, Any]
    fold: int
    training_cases: list[str]
    validation_cases: list[str]
    save_probabilities: bool
    mirror: bool = True
    source_directory: str = ""  # the fold that is adopted instead of trained
    previous_stage_directory: str = ""  # the model whose masks a cascade refines
    feeds_next_stage: bool = False


class PredictionJob(BenchmarkJob, frozen=True):
    model_directory: str
    folds: list[int]
    predict_ensemble: bool
    save_probabilities: bool
    image_directory: str
    cases: list[str]
    output_directory: str
    mirror: bool = True
    previous_stage_directory: str = ""


AnyJob = PreparationJob | TrainingJob | PredictionJob
JobOutcome = tuple[BenchmarkJob, str | None]  # a finished job, and its failure message if it failed
JobExecutor = Callable[[Sequence[BenchmarkJob]], Generator[JobOutcome]]


def invalidate_record(file: Path) -> None:
    """Clear the key of a job's or a model's record, so that it matches no key. Its other entries stay."""
    if file.exists():
        write_json(file, read_json(file) | {"key": None})
