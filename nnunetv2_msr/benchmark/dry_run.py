"""Lists the jobs that a benchmark would run, and estimates their training time."""

import io
import math
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import NamedTuple

import msgspec
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels

from nnunetv2_msr.benchmark.jobs.definitions import TrainingJob
from nnunetv2_msr.benchmark.jobs.training import create_trainer
from nnunetv2_msr.benchmark.models import BenchmarkModel
from nnunetv2_msr.benchmark.plans import PreparationRecords
from nnunetv2_msr.benchmark.results import FoldResult
from nnunetv2_msr.benchmark.schedule import FoldTask, Schedule
from nnunetv2_msr.benchmark.selection import adopt_by_name, list_configurations, select_model
from nnunetv2_msr.benchmark.variants import Variant
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.plans import check_configuration, resolve_configuration
from nnunetv2_msr.networks.families import CONTROL_FAMILY
from nnunetv2_msr.planning.budget import compute_budget
from nnunetv2_msr.planning.cost import measure_cost
from nnunetv2_msr.planning.model_plans import find_data_directory
from nnunetv2_msr.planning.task import ModelScale, PlanningTask
from nnunetv2_msr.training.base import Trainer
from nnunetv2_msr.training.forecast import format_duration


class _Estimate(NamedTuple):
    seconds: float | None
    text: str


class _Row(NamedTuple):
    name: str
    text: str
    seconds: float | None = 0  # of training; None if unknown


@contextmanager
def _isolate_trainer() -> Iterator[None]:
    """A trainer's constructor creates its directory, prints, and may start a W&B run."""
    environment = dict(os.environ)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        os.environ.update(nnUNet_results=directory, nnUNet_wandb_enabled="0")
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(environment)


def _estimate_nominal_time(job: TrainingJob) -> _Estimate:
    """Divide the work of all steps by the device's nominal rate. A stock trainer is taken to run the plans' U-Net."""
    with _isolate_trainer():
        trainer = create_trainer(msgspec.structs.replace(job, device="cpu"), job.recipe)
    configuration, step_count = trainer.configuration_manager, trainer.num_epochs * trainer.num_iterations_per_epoch
    if isinstance(trainer, Trainer) and trainer.recipe.minutes:
        return _describe_time_budget(trainer.recipe.minutes)
    trainer.num_input_channels = determine_num_input_channels(
        trainer.plans_manager, configuration, trainer.dataset_json
    )
    if isinstance(trainer, Trainer):
        cost = measure_cost(trainer._build_network)
    else:
        class_count = trainer.label_manager.num_segmentation_heads
        task = PlanningTask(CONTROL_FAMILY, None, configuration.configuration, trainer.num_input_channels, class_count)
        cost = task.measure_cost(ModelScale("base", tuple(configuration.patch_size), configuration.batch_size), {})
    seconds = 60 * step_count * cost.compute_gigawork(configuration.batch_size) / compute_budget(1, job.device)
    return _Estimate(seconds, f"{step_count:,} steps, roughly {format_duration(seconds)} at a nominal rate")


def _describe_time_budget(minutes: float) -> _Estimate:
    return _Estimate(60 * minutes, f"{minutes:g} minutes")


def _read_results(tasks: Sequence[FoldTask]) -> dict[int, FoldResult]:
    return {task.job.fold: msgspec.convert(task.job.read_result(), FoldResult) for task in tasks if task.is_done}


def _estimate_fold(tasks: Sequence[FoldTask]) -> _Estimate:
    """Return the time to train one fold of the model of `tasks`."""
    if minutes := tasks[0].job.recipe.get("minutes"):
        return _describe_time_budget(minutes)
    measured = [result.training_minutes for result in _read_results(tasks).values() if not result.is_adopted]
    if known_minutes := list(filter(None, measured)):
        seconds = 60 * statistics.fmean(known_minutes)
        return _Estimate(seconds, f"{format_duration(seconds)}, as its finished folds took")
    try:
        find_data_directory(tasks[0].model.plans, tasks[0].job.configuration)
    except UserError:
        return _Estimate(None, "for a time that is known after preprocessing")
    return _estimate_nominal_time(tasks[0].job)


def _list_fold_rows(tasks: Sequence[FoldTask]) -> Iterator[_Row]:
    estimates: dict[str, _Estimate] = {}
    for task in (task for task in tasks if not task.is_done):
        job, directory = task.job, task.model.directory
        if task.has_checkpoint:
            yield _Row(job.name, "validate")
        elif job.source_directory:
            yield _Row(job.name, f"adopt {job.source_directory}")
        else:
            if directory.name not in estimates:
                estimates[directory.name] = _estimate_fold([one for one in tasks if one.model.directory == directory])
            action = "resume, of a whole" if directory.get_fold(job.fold).list_checkpoints() else "train"
            yield _Row(job.name, f"{action} {estimates[directory.name].text}", estimates[directory.name].seconds)


def _list_test_rows(schedule: Schedule, models: Sequence[BenchmarkModel], tasks: Sequence[FoldTask]) -> Iterator[_Row]:
    for model in models if schedule.data.test else ():
        own_tasks = [
            task for task in tasks if task.model.directory == model.directory and task.job.fold in schedule.folds
        ]
        job = schedule.create_prediction_job(model, results := _read_results(own_tasks))
        if len(results) < len(own_tasks) or job.read_result() is None:
            yield _Row(job.name, f"predict {len(job.cases)} cases")


def _list_unplanned_rows(schedule: Schedule, variant: Variant) -> Iterator[_Row]:
    minutes = variant.settings["recipe"].get("minutes")
    estimate = _describe_time_budget(minutes) if minutes else _Estimate(None, "for a time that is known after planning")
    yield from (_Row(f"{variant.name}, fold {n}", f"train {estimate.text}", estimate.seconds) for n in schedule.folds)
    if test := schedule.data.test:
        yield _Row(f"{variant.name}, test set", f"predict {len(test.cases)} cases")


def _has_preprocessed_cases(variant: Variant, schedule: Schedule, records: PreparationRecords) -> bool:
    for plans_name, configurations in list_configurations([variant], schedule.data).items():
        if (plans := records.read_plans(plans_name)) is None:
            return False
        for configuration in configurations:
            check_configuration(plans, configuration)
            if not any(
                (records.preprocessed / resolve_configuration(plans, configuration)["data_identifier"]).glob("*.pkl")
            ):
                return False
    return True


def _list_rows(schedule: Schedule) -> Iterator[_Row]:
    data, records = schedule.data, PreparationRecords(schedule.data.name)
    for plans_name, configurations in list_configurations(schedule.variants, data).items():
        if not all(records.is_prepared(plans_name, configuration) for configuration in configurations):
            action = "plan and preprocess" if records.read_plans(plans_name) is None else "check or preprocess"
            yield _Row(plans_name, f"{action} {', '.join(configurations)}")
    models = []
    for variant in schedule.variants:
        if variant.source or _has_preprocessed_cases(variant, schedule, records):
            models.append(select_model(variant, data, schedule.folds, schedule.device))
        elif adopted := adopt_by_name(variant, data, schedule.folds):
            models.append(adopted)
        else:
            yield from _list_unplanned_rows(schedule, variant)
    tasks = [task for group in schedule.create_fold_tasks(models) for task in group]
    yield from _list_fold_rows(tasks)
    yield from _list_test_rows(schedule, models, tasks)


def describe_jobs(schedule: Schedule) -> str:
    """Return a line for each job that has no result yet, and the sum of their training times."""
    if not (rows := list(_list_rows(schedule))):
        return "No job is left. A run would only write the report."
    width, unknown_count = max(len(row.name) for row in rows), sum(row.seconds is None for row in rows)
    total = format_duration(math.fsum(row.seconds or 0 for row in rows))
    summary = f"{len(rows)} jobs. Training takes about {total} on one {'CPU' if schedule.device == 'cpu' else 'GPU'}"
    summary += f", plus {unknown_count} folds of unknown length" if unknown_count else ""
    lines = [f"{row.name:{width}}  {row.text}" for row in rows]
    return "\n".join([*lines, f"{summary}. Preprocessing, prediction and scoring come on top."])
