"""Scores models and their ensembles, out of fold and on the test set."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_msr.benchmark.data import BenchmarkData
from nnunetv2_msr.benchmark.jobs.prediction import ENSEMBLE, get_prediction_name
from nnunetv2_msr.benchmark.models import BenchmarkModel
from nnunetv2_msr.benchmark.postprocessing import apply_postprocessing, choose_postprocessing
from nnunetv2_msr.benchmark.results import (
    ENSEMBLE_KEY,
    POSTPROCESSED_KEY,
    CaseSet,
    FoldResult,
    ModelResult,
    compute_mean_dice,
)
from nnunetv2_msr.benchmark.schedule import get_prediction_directory
from nnunetv2_msr.evaluation.mask_labels import format_values
from nnunetv2_msr.evaluation.metrics import Metrics
from nnunetv2_msr.evaluation.scoring import score_directories
from nnunetv2_msr.evaluation.summary import create_score_frame
from nnunetv2_msr.images.masks.numbering import get_source_values
from nnunetv2_msr.images.sources import find_masks_by_case
from nnunetv2_msr.inference.ensembles import merge_probabilities
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.plans import Plans
from nnunetv2_msr.utils.files import compute_digest, read_json, write_json

ScoredModel = tuple[BenchmarkModel, ModelResult]


def _compute_cached(directory: Path, key: Any, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, cached as JSON under `key` in `directory`. Deleting the directory clears the cache."""
    file = directory / f".{compute_digest(key)[:16]}.json"
    if not file.exists():
        write_json(file, compute())
    return read_json(file)


@dataclass(frozen=True)
class Scorer:
    """Turns the masks of finished jobs into results. Scores are cached beside the masks.

    Args:
        data: The benchmark's cases and splits.
        folds: The folds that a complete model has.
        tolerances: NSD tolerances by label name or value. The empty name sets the default.
        output_directory: Holds the test predictions and the ensembles.
        paper_scoring: Whether to add the scores of the MSR-UNet paper's tables.
    """

    data: BenchmarkData
    folds: Sequence[int]
    tolerances: Mapping[str, Any]
    output_directory: Path
    paper_scoring: bool = False

    def get_prediction_directory(self, model: BenchmarkModel) -> Path:
        return get_prediction_directory(self.output_directory, model)

    def score_masks(self, directory: Path, mask_key: Any, case_set: CaseSet, cases: Sequence[str]) -> pd.DataFrame:
        """Score the masks of `cases` in `directory`. `mask_key` must change whenever those masks do."""
        labels = self.data.description["labels"]
        matching, tolerances = case_set.get_matching(labels), case_set.resolve_tolerances(self.tolerances, labels)

        def compute_columns() -> Any:
            scores = score_directories(
                case_set.labels, directory, matching, tolerances, cases, paper_scoring=self.paper_scoring
            )
            return create_score_frame(scores).to_dict("list")

        key = ["scores", mask_key, case_set.signature, cases, tolerances, matching]
        key += [Metrics.__struct_fields__, self.paper_scoring]  # scores that lack a column are computed again
        frame = pd.DataFrame(_compute_cached(directory, key, compute_columns))
        return frame.assign(patient=frame["case"].map(case_set.patients))

    def score_model(
        self, model: BenchmarkModel, fold_results: dict[int, FoldResult], prediction_costs: dict[str, Any] | None
    ) -> ModelResult:
        """Score the finished folds. `prediction_costs` is None unless the test set has been predicted."""
        variant, splits, test = model.variant, self.data.splits, self.data.test
        settings = {} if model.source else variant.settings  # an adopted model has only its own
        result = ModelResult(
            variant.name, variant.base_name, variant.fraction, model.directory.name, settings, fold_results
        )
        result.previous_stage_name = model.previous_stage.directory.name if model.previous_stage else ""
        prediction_directory, frames = self.get_prediction_directory(model), []
        for fold, fold_result in fold_results.items():
            directory = model.directory.get_fold(fold).validation_directory
            checksum = fold_result.mask_key or fold_result.checkpoint
            frames.append(self.score_masks(directory, checksum, self.data.training, splits[fold].val).assign(fold=fold))
            if test and prediction_costs:
                directory = prediction_directory / get_prediction_name(fold, is_only_fold=len(self.folds) == 1)
                result.test_scores[f"fold {fold}"] = self.score_masks(directory, [checksum], test, list(test.cases))
        result.cv_scores = pd.concat(frames, ignore_index=True) if frames else None
        if len(fold_results) < len(self.folds):
            return result

        def copy_masks(target_directory: Path) -> None:
            for fold in self.folds:
                source_directory = model.directory.get_fold(fold).validation_directory
                for name in (case + self.data.description["file_ending"] for case in splits[fold].val):
                    shutil.copyfile(source_directory / name, target_directory / name)

        # nnU-Net's own name, under which `predict --postprocess` finds the post-processing.
        cv_directory = model.directory.path / f"crossval_results_folds_{'_'.join(map(str, self.folds))}"
        self._choose_postprocessing(result, cv_directory, model.directory.read_plans(), copy_masks)
        if prediction_costs:
            result.prediction_costs = prediction_costs
            self._score_test_set(result, prediction_directory / ENSEMBLE)
        return result

    def score_ensemble(self, name: str, members: Sequence[ScoredModel]) -> ModelResult:
        """Score the mean probabilities of `members`. Out of fold, only the folds that held a case out predict it."""
        models = [model for model, _ in members]
        result = ModelResult(name, name, members=[member_result for _, member_result in members])
        splits, description = self.data.splits, self.data.description
        root = (
            self.output_directory / "ensembles" / compute_digest(sorted(model.directory.name for model in models))[:8]
        )
        cv_directory, test_directory = root / "cross_validation", root / "test"
        plans = [model.directory.read_plans() for model in models]

        def merge_cv_masks(target_directory: Path) -> None:
            for fold in self.folds:
                directories = [model.directory.get_fold(fold).validation_directory for model in models]
                sources = list(zip(directories, plans, strict=True))
                merge_probabilities(sources, splits[fold].val, description, target_directory)

        self._choose_postprocessing(result, cv_directory, plans[0], merge_cv_masks)
        fold_by_case = {case: fold for fold in self.folds for case in splits[fold].val}
        scores = self.score_masks(cv_directory, result.checksums, self.data.training, list(fold_by_case))
        result.cv_scores = scores.assign(fold=scores["case"].map(fold_by_case))
        if (test := self.data.test) and all(POSTPROCESSED_KEY in member.test_scores for member in result.members):

            def merge_test_masks() -> None:
                directories = [self.get_prediction_directory(model) / ENSEMBLE for model in models]
                # Prediction copies the model's plans beside the probabilities.
                sources = [(directory, ModelDirectory(directory).read_plans()) for directory in directories]
                merge_probabilities(sources, list(test.cases), description, self._reset_directory(test_directory))

            _compute_cached(test_directory, ["merged", result.checksums, test.signature], merge_test_masks)
            self._score_test_set(result, test_directory)
        return result

    def _reset_directory(self, directory: Path) -> Path:
        """Empty `directory`, and write the dataset.json from which `evaluate` reads the labels of its masks."""
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        write_json(directory / "dataset.json", self.data.description)
        return directory

    def _choose_postprocessing(
        self, result: ModelResult, directory: Path, plans: Plans, write_masks: Callable[[Path], None]
    ) -> None:
        """Choose the post-processing on the out-of-fold masks, which `write_masks` writes to `directory`."""

        def choose_steps() -> list[str]:
            write_masks(self._reset_directory(directory))
            references = self.data.training.labels
            pairs = [(references[case].open(), mask.open()) for case, mask in find_masks_by_case(directory).items()]
            return choose_postprocessing(pairs, PlansManager(plans).get_label_manager(self.data.description), directory)

        steps = _compute_cached(directory, ["post-processing", result.checksums], choose_steps)
        if source_values := get_source_values(self.data.description):  # the report shows the user's label values
            steps = [format_values(source_values[int(value)] for value in step.split("+")) for step in steps]
        result.postprocessing, result.cv_mask_directory = steps, directory

    def _score_test_set(self, result: ModelResult, directory: Path) -> None:
        """Score the test masks in `directory`, before and after post-processing."""
        test, cv_directory = self.data.test, result.cv_mask_directory
        assert test and cv_directory
        cases = list(test.cases)
        scores = result.test_scores[ENSEMBLE_KEY] = self.score_masks(directory, result.checksums, test, cases)
        output_directory = directory
        if result.postprocessing:
            output_directory = directory.with_name(f"{directory.name}_postprocessed")
            _compute_cached(
                output_directory,
                ["cleaned", result.checksums, test.signature],
                lambda: apply_postprocessing(cv_directory, directory, cases, self._reset_directory(output_directory)),
            )
            scores = self.score_masks(output_directory, result.checksums, test, cases)
        result.test_scores[POSTPROCESSED_KEY], result.test_mask_directory = scores, output_directory


def choose_ensembles(models: Sequence[ScoredModel]) -> dict[str, list[ScoredModel]]:
    """Return each ensemble's members by its name: all complete models on the full data, and the best two of them."""
    candidates = [(model, result) for model, result in models if result.is_complete and result.fraction == 1]
    ensembles = {"Ensemble of all": candidates} if len(candidates) > 1 else {}
    if len(candidates) > 2:
        ranked = sorted(candidates, key=lambda candidate: -compute_mean_dice(candidate[1].cv_scores))
        ensembles["Ensemble of the best two"] = ranked[:2]
    return ensembles
