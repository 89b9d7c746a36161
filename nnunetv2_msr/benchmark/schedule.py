"""Creates a benchmark's jobs, and finds those whose stored result is missing or outdated. Nothing is written here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from nnunetv2_msr.benchmark.data import RECORD_FILE, BenchmarkData
from nnunetv2_msr.benchmark.jobs.definitions import PredictionJob, PreparationJob, TrainingJob
from nnunetv2_msr.benchmark.models import BenchmarkModel
from nnunetv2_msr.benchmark.results import FoldResult
from nnunetv2_msr.benchmark.variants import Variant
from nnunetv2_msr.utils.files import compute_digest

FoldResults = dict[int, FoldResult]
NO_MIRRORING = "no mirroring"  # in a job's key only with --disable_tta, so that stored keys stay valid


def get_prediction_directory(output_directory: Path, model: BenchmarkModel) -> Path:
    return output_directory / "predictions" / model.directory.name


class _JobFields(TypedDict):
    name: str
    path_prefix: str
    result_file: str
    key: str
    device: str


class FoldTask(NamedTuple):
    model: BenchmarkModel
    job: TrainingJob
    has_checkpoint: bool
    has_predictions: bool

    @property
    def is_done(self) -> bool:
        return self.has_checkpoint and self.has_predictions and self.job.read_result() is not None


@dataclass(frozen=True)
class Schedule:
    """The settings that all jobs of a benchmark share.

    Args:
        data: The cases and splits.
        variants: The models that are compared.
        output_directory: An absolute path, which receives the job logs and the test predictions.
        folds: The folds that are scored.
        device: "cpu" or "cuda".
        mirror: Whether predictions use test-time mirroring.
    """

    data: BenchmarkData
    variants: Sequence[Variant]
    output_directory: Path
    folds: list[int]
    device: str
    mirror: bool

    @property
    def all_folds(self) -> list[int]:
        return list(range(len(self.data.splits)))

    def _is_ensemble_member(self, model: BenchmarkModel) -> bool:
        members = [variant for variant in self.variants if variant.fraction == 1]
        return model.variant in members and len(members) > 1

    def _create_fields(self, name: str, file_stem: str, result_file: Path, inputs: list[Any]) -> _JobFields:
        """`inputs` is everything that determines the job's result."""
        return _JobFields(
            name=name,
            path_prefix=str(self.output_directory / "jobs" / file_stem),
            result_file=str(result_file.absolute()),
            key=compute_digest(inputs),
            device=self.device,
        )

    def create_preparation_job(self, plans_name: str, configurations: list[str]) -> PreparationJob:
        name, result_file = (
            f"Planning and preprocessing of {plans_name}",
            self.data.preprocessed / f".{plans_name}.prepared",
        )
        return PreparationJob(
            **self._create_fields(name, f"prepare_{plans_name}", result_file, configurations),
            dataset_name=self.data.name,
            plans_name=plans_name,
            configurations=configurations,
        )

    def _create_fold_task(self, model: BenchmarkModel, fold: int, next_stages: Sequence[str]) -> FoldTask:
        variant, directory, cases = model.variant, model.directory.get_fold(fold), self.data.splits[fold].val
        save_probabilities = self._is_ensemble_member(model) or any(directory.validation_directory.glob("*.npz"))
        previous_stage = model.previous_stage and model.previous_stage.directory
        inputs = [model.key, save_probabilities, *[NO_MIRRORING] * (not self.mirror)]
        inputs += [previous_stage.name] if previous_stage else []
        name = f"{variant.name if variant in self.variants else variant.stage_name}, fold {fold}"
        file_stem = f"{model.directory.name}__{directory.path.name}"
        job = TrainingJob(
            **self._create_fields(name, file_stem, directory.path / RECORD_FILE, inputs),
            trainer_name=variant.trainer,
            configuration=variant.configuration,
            plans=dict(model.plans),
            recipe=model.recipe,
            fold=fold,
            training_cases=model.training_cases[fold],
            validation_cases=cases,
            save_probabilities=save_probabilities,
            mirror=self.mirror,
            source_directory=str(model.source.get_fold(fold).path)
            if model.source and fold in model.adopted_folds
            else "",
            previous_stage_directory=str(previous_stage.path.absolute()) if previous_stage else "",
            feeds_next_stage=bool(next_stages),
        )
        suffixes = [self.data.description["file_ending"], *[".npz"] * save_probabilities]
        files = (directory.validation_directory / (case + suffix) for case in cases for suffix in suffixes)
        stage_cases = (
            {file.stem for file in model.directory.get_next_stage_directory(n).glob("*")} for n in next_stages
        )
        has_predictions = all(file.exists() for file in files) and all(set(cases) <= found for found in stage_cases)
        return FoldTask(model, job, directory.get_checkpoint_file().exists(), has_predictions)

    def create_fold_tasks(self, models: Sequence[BenchmarkModel]) -> tuple[list[FoldTask], list[FoldTask]]:
        """Return the tasks that can start at once, and those of cascades, which need all folds of their first stage.

        Both are ordered by fold, so that an interrupted benchmark has the same folds of every model.
        """
        cascades = [model for model in models if model.previous_stage]
        first_stages = {stage.directory: stage for model in cascades if (stage := model.previous_stage)}
        first_stages |= {model.directory: model for model in models if not model.previous_stage}
        first_tasks = []
        for fold in self.all_folds:
            for directory, model in first_stages.items():
                next_stages = [
                    cascade.variant.configuration
                    for cascade in cascades
                    if cascade.previous_stage and cascade.previous_stage.directory == directory
                ]
                if next_stages or fold in self.folds:
                    first_tasks.append(self._create_fold_task(model, fold, next_stages))
        return first_tasks, [self._create_fold_task(model, fold, ()) for fold in self.folds for model in cascades]

    def create_prediction_job(self, model: BenchmarkModel, results: Mapping[int, FoldResult]) -> PredictionJob:
        directory = get_prediction_directory(self.output_directory, model)
        test, is_complete = self.data.test, len(results) == len(self.folds)
        assert test
        save_probabilities = self._is_ensemble_member(model)
        inputs = [[result.checkpoint for result in results.values()], is_complete, save_probabilities, test.signature]
        inputs += [result.mask_key for result in results.values() if result.mask_key]
        name, file_stem = f"{model.variant.name}, test set", f"{model.directory.name}__test"
        return PredictionJob(
            **self._create_fields(name, file_stem, directory / RECORD_FILE, inputs),
            model_directory=str(model.directory.path.absolute()),
            folds=list(results),
            predict_ensemble=is_complete,
            save_probabilities=save_probabilities,
            image_directory=str(test.image_directory),
            cases=list(test.cases),
            output_directory=str(directory),
            mirror=self.mirror,
            previous_stage_directory=str(stage.directory.path.absolute()) if (stage := model.previous_stage) else "",
        )
