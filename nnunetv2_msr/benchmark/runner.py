"""Runs a benchmark: prepares, trains, predicts and scores, skipping the work whose results are stored."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from nnunetv2_msr.backends import select_device
from nnunetv2_msr.benchmark.adoption.checks import check_scans
from nnunetv2_msr.benchmark.adoption.model import write_adopted_files
from nnunetv2_msr.benchmark.data import BenchmarkData
from nnunetv2_msr.benchmark.jobs.definitions import BenchmarkJob, JobExecutor, invalidate_record
from nnunetv2_msr.benchmark.jobs.local import open_local_executor
from nnunetv2_msr.benchmark.jobs.slurm import SlurmExecutor
from nnunetv2_msr.benchmark.models import BenchmarkModel, parse_variant_request, reserve_directory
from nnunetv2_msr.benchmark.plans import PLANNERS, PreparationRecords
from nnunetv2_msr.benchmark.progress import ProgressDisplay
from nnunetv2_msr.benchmark.results import BenchmarkResults, FoldResult, ModelResult
from nnunetv2_msr.benchmark.schedule import FoldResults, FoldTask, Schedule
from nnunetv2_msr.benchmark.scoring import Scorer, choose_ensembles
from nnunetv2_msr.benchmark.selection import list_configurations, select_model
from nnunetv2_msr.benchmark.variants import Variant
from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.scoring import resolve_tolerances
from nnunetv2_msr.images.masks.labels import get_structures
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.planning.model_plans import find_data_directory
from nnunetv2_msr.planning.request import ENV_PREFIX
from nnunetv2_msr.runtime.error_reporting import describe_user_error

log = logging.getLogger(__name__)
CASCADE_SUMS = ("parameters", "steps", "training_minutes", "seconds_per_case")


def _add_stage_costs(result: FoldResult, stage: FoldResult) -> FoldResult:
    """Return a cascade's fold with the costs of both stages."""
    values = {name: (getattr(result, name), getattr(stage, name)) for name in CASCADE_SUMS}
    sums = {name: None if None in pair else sum(pair) for name, pair in values.items()}
    return msgspec.structs.replace(result, budget=f"{stage.budget}, then {result.budget}", **sums)


@dataclass
class _Runner:
    """One run of a benchmark. A step that fails is recorded in `failures`, and the other steps continue."""

    schedule: Schedule
    scorer: Scorer
    executor: JobExecutor
    failures: list[str] = field(default_factory=list)

    @property
    def data(self) -> BenchmarkData:
        return self.schedule.data

    def run(self) -> BenchmarkResults:
        models, scorer = self._prepare_models(), self.scorer
        if self.data.leak and models:
            self.failures.append(f"Unbiased scores: {self.data.leak}")
        fold_results = self._train_models(models)
        prediction_jobs = {
            name: self.schedule.create_prediction_job(model, fold_results[name])
            for model in models
            if self.data.test and fold_results[name := model.variant.name]
        }
        self._run_jobs(list(prediction_jobs.values()))
        scored_models, ensembles = [], list[ModelResult]()
        for model in models:
            job = prediction_jobs.get(name := model.variant.name)
            prediction_costs = job.read_result() if job else None
            with self._record_scoring_failure(name):
                scored_models.append((model, scorer.score_model(model, fold_results[name], prediction_costs)))
        for name, members in choose_ensembles(scored_models).items():
            with self._record_scoring_failure(name):
                ensembles.append(scorer.score_ensemble(name, members))
        return BenchmarkResults(
            dataset_name=self.data.name,
            dataset_json=self.data.description,
            models=[result for _, result in scored_models] + ensembles,
            training=self.data.training,
            test=self.data.test,
            splits={fold: self.data.splits[fold] for fold in self.schedule.folds},
            failures=self.failures,
            fold_count=len(self.data.splits),
            has_leak=bool(self.data.leak),
        )

    def _prepare_data(self, records: PreparationRecords, plans_name: str, configurations: list[str]) -> None:
        """One job runs at a time, because plans may share preprocessed data."""
        if not all(records.is_prepared(plans_name, configuration) for configuration in configurations):
            job = self.schedule.create_preparation_job(plans_name, configurations)
            Path(job.result_file).unlink(missing_ok=True)
            self._run_jobs([job])

    def _check_prepared(self, records: PreparationRecords, plans_name: str, configuration: str) -> None:
        if not records.is_prepared(plans_name, configuration):
            raise UserError(f"{plans_name} has no preprocessed {configuration}.")

    def _reserve_model(self, records: PreparationRecords, model: BenchmarkModel) -> None:
        if model.previous_stage:
            self._reserve_model(records, model.previous_stage)
        if not model.source:
            reserve_directory(model, self.data)
            return
        configuration = model.variant.configuration
        write_adopted_files(model, self.data)
        if model.data_plans_name == model.plans["plans_name"]:
            self._prepare_data(records, model.data_plans_name, [configuration])
        self._check_prepared(records, model.data_plans_name, configuration)
        check_scans(model.source, find_data_directory(model.plans, configuration))
        log.info("Adopting folds %s of %s.", " ".join(map(str, model.adopted_folds)), model.source.path)

    def _prepare_models(self) -> list[BenchmarkModel]:
        """Plan and preprocess where necessary, and assign each variant its model directory."""
        schedule, records = self.schedule, PreparationRecords(self.data.name)
        first_configurations = list_configurations(schedule.variants, self.data)
        for plans_name, configurations in first_configurations.items():
            self._prepare_data(records, plans_name, configurations)
        for plans_name, configurations in list_configurations(schedule.variants, self.data).items():
            if configurations != first_configurations.get(plans_name):  # new plans name a cascade's first stage
                self._prepare_data(records, plans_name, configurations)
        models: list[BenchmarkModel] = []
        for variant in schedule.variants:
            try:
                for plans_name, configurations in list_configurations([variant], self.data).items():
                    for configuration in configurations:
                        self._check_prepared(records, plans_name, configuration)
                model = select_model(variant, self.data, schedule.folds, schedule.device)
                if other := next((other for other in models if other.directory == model.directory), None):
                    raise UserError(f"It is the same model as {other.variant.name}.")
                self._reserve_model(records, model)
                models.append(model)
            except (UserError, OSError) as error:
                self.failures.append(f"{variant.name}: {describe_user_error(error)}")
        return models

    def _run_fold_tasks(self, tasks: Sequence[FoldTask]) -> dict[tuple[ModelDirectory, int], FoldResult]:
        """Return the results of the finished folds. A fold that has lost files is repeated."""
        for task in tasks:
            if not task.has_checkpoint:
                Path(task.job.result_file).unlink(missing_ok=True)
            elif not task.has_predictions:
                invalidate_record(Path(task.job.result_file))
        self._run_jobs([task.job for task in tasks])
        results = {(task.model.directory, task.job.fold): task.job.read_result() for task in tasks}
        return {key: msgspec.convert(result, FoldResult) for key, result in results.items() if result is not None}

    def _train_models(self, models: Sequence[BenchmarkModel]) -> dict[str, FoldResults]:
        """Return the results of the finished folds by variant name."""
        first_tasks, cascade_tasks = self.schedule.create_fold_tasks(models)
        results = self._run_fold_tasks(first_tasks)

        def is_ready(stage: BenchmarkModel | None) -> bool:
            return bool(stage and all((stage.directory, fold) in results for fold in self.schedule.all_folds))

        for model in models:
            if model.previous_stage and not is_ready(model.previous_stage):
                self.failures.append(f"{model.variant.name}: Its first stage lacks a fold.")
        results |= self._run_fold_tasks([task for task in cascade_tasks if is_ready(task.model.previous_stage)])

        def get_result(model: BenchmarkModel, fold: int) -> FoldResult:
            result, stage = results[model.directory, fold], model.previous_stage
            return _add_stage_costs(result, results[stage.directory, fold]) if stage else result

        return {
            model.variant.name: {
                fold: get_result(model, fold) for fold in self.schedule.folds if (model.directory, fold) in results
            }
            for model in models
        }

    def _run_jobs(self, jobs: Sequence[BenchmarkJob]) -> None:
        """Run those of `jobs` that have no stored result."""
        if not (pending := [job for job in jobs if job.read_result() is None]):
            return
        log_directory, display = self.schedule.output_directory / "jobs", ProgressDisplay(pending)
        log.info("%d of %d jobs to do. Their logs are in %s.", len(pending), len(jobs), log_directory)
        with display.show(), closing(self.executor(pending)) as outcomes:
            for count, (job, failure) in enumerate(outcomes, 1):
                display.mark_finished(job)
                log.info("[%d/%d] %s: %s", count, len(pending), job.name, failure or "done")
                if failure:
                    self.failures.append(f"{job.name}: {failure}")

    @contextmanager
    def _record_scoring_failure(self, name: str) -> Iterator[None]:
        log.info("Scoring %s.", name)
        try:
            yield
        except (UserError, OSError, MemoryError) as error:
            self.failures.append(f"{name}: {describe_user_error(error)}")


def _check_environment() -> None:
    get_nnunet_directory("nnUNet_results")
    for name, value in os.environ.items():
        if name.lower().startswith(ENV_PREFIX.lower()) and value.strip():
            raise UserError(
                f"Unset {name}={value}: it would affect only the plugin's trainers. Set a budget or a variant instead."
            )


def _check_variant(variant: Variant, data: BenchmarkData, folds: list[int], device: str) -> None:
    parse_variant_request(variant)
    if variant.source:
        select_model(variant, data, folds, device)
    elif variant.plans not in PLANNERS and not (data.preprocessed / f"{variant.plans}.json").exists():
        raise UserError(f"There are no plans {variant.plans}. Create them first, or use one of: {', '.join(PLANNERS)}.")


def create_schedule(
    data: BenchmarkData,
    variants: Sequence[Variant],
    output_directory: Path,
    *,
    folds: Sequence[int] | None,
    device: str | None,
    mirror: bool,
) -> Schedule:
    """Validate the arguments of a benchmark, and the models that it must adopt. Nothing is written.

    Args:
        data: The cases and splits, from `read_data`.
        variants: The models, from `read_variants`.
        output_directory: Receives the job logs, the test predictions and the ensembles.
        folds: The folds to train. None selects all.
        device: "cpu" or "cuda". None selects CUDA if it is available on this machine.
        mirror: Whether predictions use test-time mirroring.
    """
    _check_environment()
    all_folds = range(len(data.splits))
    folds = sorted(set(all_folds if folds is None else folds))
    if not set(folds) <= set(all_folds):
        raise UserError(f"folds={folds} is out of range: the dataset has folds 0 to {len(all_folds) - 1}.")
    device = device or select_device(None).type
    for variant in variants:
        _check_variant(variant, data, folds, device)
    return Schedule(data, variants, output_directory.resolve(), folds, device, mirror)


def run_benchmark(
    schedule: Schedule,
    *,
    tolerances: Mapping[str, Any],
    slurm_options: Mapping[str, str] | None,
    paper_scoring: bool = False,
) -> BenchmarkResults:
    """Train or adopt, and score, every variant. All arguments are validated before the first job starts.

    Args:
        schedule: From `create_schedule`.
        tolerances: NSD tolerances by label name or value. The empty name sets the default.
        slurm_options: sbatch options by their long names. None runs the jobs on this machine.
        paper_scoring: Whether to score as the MSR-UNet paper's tables do.
    """
    data, device = schedule.data, schedule.device
    resolve_tolerances(tolerances, get_structures(data.description["labels"]))
    scorer = Scorer(data, schedule.folds, tolerances, schedule.output_directory, paper_scoring)
    with (
        open_local_executor(select_device(device).type)
        if slurm_options is None
        else nullcontext(SlurmExecutor(slurm_options, device))
    ) as executor:
        schedule.output_directory.mkdir(parents=True, exist_ok=True)
        return _Runner(schedule, scorer, executor).run()
