"""Predicts the test set with each fold of a model, and with their ensemble."""

import shutil
import statistics
from pathlib import Path
from typing import Any

import torch

from nnunetv2_msr.benchmark.jobs import usage
from nnunetv2_msr.benchmark.jobs.definitions import PredictionJob
from nnunetv2_msr.benchmark.jobs.progress import report_progress, track_written_files
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.sources import RECORD_DIRECTORY
from nnunetv2_msr.inference.predictor import Predictor
from nnunetv2_msr.inference.spool import ROUNDED
from nnunetv2_msr.model.directory import DATASET_FILE, ModelDirectory

ENSEMBLE, PREVIOUS_STAGE = "ensemble", "previous_stage"


def get_prediction_name(fold: int, *, is_only_fold: bool) -> str:
    """Return the name of a fold's mask directory. A benchmark's only fold is its ensemble, and is predicted once."""
    return ENSEMBLE if is_only_fold else f"fold_{fold}"


def _list_mask_files(job: PredictionJob, name: str) -> list[Path]:
    """Return each case's record, which is replaced together with its mask."""
    return [Path(job.output_directory, name, RECORD_DIRECTORY, f"{case}.json") for case in job.cases]


def _predict_test_set(
    job: PredictionJob, name: str, model_directory: str, folds: list[int] | None, **options: Any
) -> float:
    """Write the masks to the directory `name`, and return the mean seconds per case."""
    predictor = Predictor(
        model_directory,
        folds=folds,
        device=job.device,
        mirror=job.mirror,
        assess_quality=False,
        consecutive_labels=True,
    )
    with report_progress(
        job, "first stage" if name == PREVIOUS_STAGE else "predicting", track_written_files(_list_mask_files(job, name))
    ):
        results = predictor.predict_folder(
            job.image_directory,
            Path(job.output_directory, name),
            cases=job.cases,
            resume=True,
            back_up_conflicts=True,
            **options,
        )
    if failed := [result for result in results if result.status == "failed"]:
        raise UserError(f"{len(failed)} test cases failed, such as {failed[0].case}: {failed[0].message}")
    return statistics.fmean(result.seconds or 0 for result in results)


def _prepare_fold_directory(job: PredictionJob, fold: int) -> Path:
    """Return the directory of the fold's masks, emptied unless they are those of an interrupted run of this job."""
    directory = Path(job.output_directory, get_prediction_name(fold, is_only_fold=False))
    if not (key_file := directory / f".{job.key[:16]}").exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        shutil.copyfile(ModelDirectory(Path(job.model_directory)).dataset_file, directory / DATASET_FILE)
        key_file.touch()
    return directory


def run_prediction(job: PredictionJob) -> dict[str, Any]:
    """Run each case through each fold once. The ensemble of a model that lacks a fold is not scored."""
    seconds, options = 0.0, dict[str, Any]()
    if job.previous_stage_directory:
        seconds = _predict_test_set(job, PREVIOUS_STAGE, job.previous_stage_directory, None)
        options["previous_stage"] = Path(job.output_directory, PREVIOUS_STAGE)
    if not (job.predict_ensemble and len(job.folds) == 1):
        options["fold_outputs"] = [_prepare_fold_directory(job, fold) for fold in job.folds]
    mode = job.predict_ensemble and job.save_probabilities and ROUNDED
    seconds += _predict_test_set(job, ENSEMBLE, job.model_directory, job.folds, save_probabilities=mode, **options)
    peak_gb = usage.get_peak_memory_gb(torch.device(job.device))
    return {"seconds_per_case": seconds if job.predict_ensemble else None, "gb": peak_gb}
