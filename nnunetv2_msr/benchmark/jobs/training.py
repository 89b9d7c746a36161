"""Trains or adopts one fold of any trainer, resuming from its checkpoint, and predicts its validation cases."""

import os
from pathlib import Path
from typing import Any

import msgspec
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunetv2_msr.backends import create_backend, select_device
from nnunetv2_msr.benchmark.adoption import copies
from nnunetv2_msr.benchmark.adoption.source import TrainedFold
from nnunetv2_msr.benchmark.jobs import measurements, usage
from nnunetv2_msr.benchmark.jobs.definitions import TrainingJob
from nnunetv2_msr.benchmark.jobs.progress import VALIDATING, report_progress, track_written_files
from nnunetv2_msr.benchmark.models import STARTED_MARKER
from nnunetv2_msr.benchmark.results import FoldResult
from nnunetv2_msr.benchmark.stock_trainers import create_stock_trainer
from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.inference.spool import ROUNDED
from nnunetv2_msr.model.directory import FoldDirectory, ModelDirectory
from nnunetv2_msr.runtime.threads import count_allocated_cores
from nnunetv2_msr.training.base import Trainer
from nnunetv2_msr.training.validation import run_final_validation
from nnunetv2_msr.utils.files import compute_archive_checksum, compute_digest, read_json


class SplitMixin:
    """Replaces the split that a trainer would choose."""

    benchmark_split: tuple[list[str], list[str]]

    def do_split(self) -> tuple[list[str], list[str]]:
        return self.benchmark_split


def create_trainer(job: TrainingJob, recipe: dict[str, Any]) -> Any:
    """Return the job's trainer. Its class keeps the name that nnU-Net stores in paths and checkpoints."""
    base_class = recursive_find_trainer_class_by_name(job.trainer_name)
    attributes = {"benchmark_split": (job.training_cases, job.validation_cases)}
    trainer_class: Any = type(base_class.__name__, (SplitMixin, base_class), attributes)
    arguments = {
        "plans": job.plans | {"continue_training": True},
        "configuration": job.configuration,
        "fold": job.fold,
        "dataset_json": read_json(
            get_nnunet_directory("nnUNet_preprocessed") / job.plans["dataset_name"] / "dataset.json"
        ),
        "device": select_device(job.device),
    }
    is_plugin_trainer = issubclass(base_class, Trainer)
    trainer = (
        trainer_class(**arguments) if is_plugin_trainer else create_stock_trainer(trainer_class, recipe, **arguments)
    )
    if job.previous_stage_directory:  # nnU-Net assumes that both stages have one plans name
        previous_stage = ModelDirectory(Path(job.previous_stage_directory))
        trainer.folder_with_segs_from_previous_stage = str(previous_stage.get_next_stage_directory(job.configuration))
    return trainer


def _adopt_checkpoint(job: TrainingJob, directory: FoldDirectory) -> TrainedFold | None:
    """Return the copy of the fold that was trained by hand, or None if the benchmark trains this fold."""
    directory.path.mkdir(parents=True, exist_ok=True)
    if not directory.get_checkpoint_file().exists():
        if job.source_directory:
            copies.copy_checkpoint(FoldDirectory(Path(job.source_directory)), directory)
        else:
            (directory.path / STARTED_MARKER).touch()
    return None if (directory.path / STARTED_MARKER).exists() else TrainedFold(directory)


def _train(job: TrainingJob, trainer: Any) -> None:
    def get_fraction() -> float:
        if isinstance(trainer, Trainer):
            return trainer.clock.progress if trainer.was_initialized else 0
        return trainer.get_progress()

    with report_progress(job, "training", get_fraction):
        trainer.run_training()


def _predict_cases(job: TrainingJob, trainer: Any, cases: list[str]) -> float:
    """Write the masks of `cases` to the fold's validation directory, and return the seconds per case."""
    trainer.benchmark_split = (job.training_cases, cases)
    directory, extension = FoldDirectory(Path(trainer.output_folder)), trainer.dataset_json["file_ending"]
    files = [directory.validation_directory / (case + extension) for case in cases]
    with report_progress(job, VALIDATING, track_written_files(files)):
        return run_final_validation(trainer, count_allocated_cores(), job.save_probabilities and ROUNDED) / len(cases)


def _validate(job: TrainingJob, trainer: Any, directory: FoldDirectory) -> float:
    """Predict the validation cases, or adopt the existing predictions. Return the seconds per case."""
    cases, configuration = sorted(job.validation_cases), trainer.configuration_manager
    if job.source_directory and job.mirror and not (configuration.previous_stage_name or job.feeds_next_stage):
        source, extension = FoldDirectory(Path(job.source_directory)), trainer.dataset_json["file_ending"]
        if files := copies.list_prediction_files(source, cases, extension, with_probabilities=job.save_probabilities):
            sample = sorted({cases[0], cases[-1]})  # an interrupted validation has replaced only the first ones
            seconds = _predict_cases(job, trainer, sample)
            if copies.are_reproduced(sample, source, directory):
                copies.copy_predictions(files, directory)
                trainer.print_to_log_file(f"The predictions in {source.validation_directory} are adopted.")
                return seconds
            trainer.print_to_log_file(f"The final checkpoint does not reproduce {source.validation_directory}.")
    return _predict_cases(job, trainer, cases)


def run_training(job: TrainingJob) -> dict[str, Any]:
    """Return the fold's `FoldResult` as JSON. A finished fold is only validated again."""
    root = get_nnunet_directory("nnUNet_results") / job.plans["dataset_name"]
    model_directory = ModelDirectory.from_names(root, job.trainer_name, job.plans["plans_name"], job.configuration)
    adopted = _adopt_checkpoint(job, directory := model_directory.get_fold(job.fold))
    recipe = adopted.read_recipe() if adopted else job.recipe
    trainer = create_trainer(job, recipe)
    torch.backends.cudnn.benchmark = True
    budget, budget_unit = measurements.describe_budget(trainer, recipe)
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # nnUNetTrainer_warmup and Primus omit the argument
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    training_gb = None
    if not directory.get_checkpoint_file().exists():
        _train(job, trainer)
        training_gb = usage.get_peak_memory_gb(trainer.device)
    elif (result_file := Path(job.result_file)).exists():
        training_gb = read_json(result_file)["result"]["training_gb"]

    trainer.set_deep_supervision_enabled(False)
    trainer.network = getattr(trainer.network, "_orig_mod", trainer.network).eval()
    if not job.mirror:
        trainer.inference_allowed_mirroring_axes = None
    create_backend(trainer.device).keep_freed_memory()
    checksum = compute_archive_checksum(directory.get_checkpoint_file())
    has_default_masks = job.mirror and not (adopted or job.previous_stage_directory)
    result = FoldResult(
        checkpoint=checksum,
        budget=budget,
        budget_unit=budget_unit,
        parameters=sum(parameter.numel() for parameter in trainer.network.parameters()),
        forward_gflops=measurements.count_forward_gflops(trainer),
        patch_size=[int(size) for size in trainer.configuration_manager.patch_size],
        batch_size=int(trainer.batch_size),
        training_cases=len(job.training_cases),
        training_gb=training_gb,
        seconds_per_case=_validate(job, trainer, directory),
        mirror_axes=list(trainer.inference_allowed_mirroring_axes or ()),
        is_adopted=adopted is not None,
        mask_key="" if has_default_masks else compute_digest([checksum, job.key]),
        **measurements.describe_environment(trainer.device, adopted),
        **measurements.describe_history(trainer),
    )
    return msgspec.to_builtins(result)
