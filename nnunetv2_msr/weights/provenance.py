"""Tracks the cases that a model was trained on, also through pretraining and teachers, and detects data leakage."""

import os
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunetv2_msr.datasets.patients import find_patients, find_shared_patients, read_patients
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case, find_raw_cases
from nnunetv2_msr.images.copies import find_copies
from nnunetv2_msr.model.checkpoints import PROGRESS_KEY, mmap_checkpoint
from nnunetv2_msr.model.directory import FoldDirectory
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.utils.files import read_json

CasesByDataset = Mapping[str, Sequence[str]]
TEACHER_CASES_KEY = "teachers_cases"  # in the dataset.json of a pseudo-labeled data set


def merge_cases(*mappings: CasesByDataset) -> dict[str, list[str]]:
    """Return the union of the case names of each data set, sorted."""
    dataset_names = sorted({name for cases in mappings for name in cases})
    return {name: sorted({case for cases in mappings for case in cases.get(name, ())}) for name in dataset_names}


def get_earlier_cases(progress: Mapping[str, Any]) -> CasesByDataset:
    """Return the cases of pretraining from a checkpoint's progress record. Format version 1 records none."""
    return progress.get("earlier_cases", {})


def _infer_stock_training_cases(dataset_name: str, extension: str, directory: FoldDirectory) -> list[str]:
    """Return all cases that the fold was not validated on, because nnU-Net's checkpoints list no cases."""
    mask_directory = Path(os.environ.get("nnUNet_preprocessed", ""), dataset_name, "gt_segmentations")
    if not mask_directory.is_dir():
        mask_directory = Path(os.environ.get("nnUNet_raw", ""), dataset_name, "labelsTr")
    file_names = {file.name for file in mask_directory.glob(f"*{extension}")}
    if directory.summary_file.exists() and directory != directory.model_directory.get_fold("all"):
        validated_cases = read_json(directory.summary_file)["metric_per_case"]
        file_names -= {Path(case["reference_file"]).name for case in validated_cases}
    return [name.removesuffix(extension) for name in file_names]


def _list_checkpoint_cases(
    checkpoint: Mapping[str, Any], file: Path, dataset_name: str, dataset_json: Mapping[str, Any]
) -> CasesByDataset:
    if progress := checkpoint.get(PROGRESS_KEY, {}):
        cases = progress["training_cases"]
    else:
        cases = _infer_stock_training_cases(dataset_name, dataset_json["file_ending"], FoldDirectory(file.parent))
    return merge_cases(dataset_json.get(TEACHER_CASES_KEY, {}), get_earlier_cases(progress), {dataset_name: cases})


def collect_training_cases(model: TrainedModel) -> dict[str, list[str]]:
    """Return the cases that any loaded fold of `model`, its pretrained model or its teachers were trained on."""
    dataset_name, dataset_json = model.context.plans.dataset_name, model.context.dataset
    files = model.checkpoint_files
    return merge_cases(
        *(_list_checkpoint_cases(mmap_checkpoint(file), file, dataset_name, dataset_json) for file in files)
    )


def find_checkpoint_cases(checkpoint: dict[str, Any], file: Path) -> CasesByDataset:
    """Return the training cases of `checkpoint` from any `file`, or none if nnU-Net did not write it."""
    arguments = checkpoint.get("init_args", {})
    if not {"plans", "dataset_json"} <= arguments.keys():
        return {}
    dataset_name = arguments["plans"]["dataset_name"]
    return _list_checkpoint_cases(checkpoint, file.resolve(), dataset_name, arguments["dataset_json"])


def find_stock_pretrained_weights() -> Path | None:
    """Return the value of nnUNetv2_train's -pretrained_weights, from the call stack.

    nnU-Net never passes it to the trainer, but initializes the trainer from the function that loads the weights.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "maybe_load_checkpoint" and not frame.f_locals.get("validation_only"):
            return Path(file) if (file := frame.f_locals.get("pretrained_weights_file")) else None
    return None


def _find_raw_cases(dataset_name: str, case_names: Sequence[str]) -> list[Case]:
    cases, selected_names = find_raw_cases(Path(os.environ.get("nnUNet_raw", ""), dataset_name), "Tr"), set(case_names)
    return [case for case in cases if case.name in selected_names]


def find_seen_cases(cases: Sequence[Case], seen_cases: CasesByDataset) -> dict[str, str]:
    """Map the name of each of `cases` that has the voxels of one of `seen_cases` to that one's data set."""
    return {
        name: dataset_name
        for dataset_name, seen_names in seen_cases.items()
        for name in find_copies(cases, _find_raw_cases(dataset_name, seen_names))
    }


def check_no_leakage(
    seen_cases: CasesByDataset,
    dataset_name: str,
    validation_cases: Sequence[str],
    source_name: str,
    training_cases: Sequence[str] = (),
) -> None:
    """Raise a UserError if a pretrained model was trained on a validation case.

    Args:
        seen_cases: The training cases of the pretrained model.
        dataset_name: The data set of the fold. Its cases are matched by patient, and those of others by voxel values.
        validation_cases: The validation cases of the fold.
        source_name: The name of the pretrained model, for the message.
        training_cases: The training cases of the fold. They are skipped, because the check of the splits covers them.
    """
    foreign_cases = {name: cases for name, cases in seen_cases.items() if name != dataset_name}
    leaks = find_seen_cases(_find_raw_cases(dataset_name, validation_cases), foreign_cases) if foreign_cases else {}
    local_cases = sorted(set(seen_cases.get(dataset_name, ())) - set(training_cases))
    patients = find_patients([*local_cases, *training_cases, *validation_cases], None, read_patients(dataset_name))
    leaks |= {case: dataset_name for case, _ in find_shared_patients(local_cases, validation_cases, patients)}
    if leaks:
        raise UserError(
            f"{source_name} was trained on {len(leaks)} of this fold's validation cases, such as {min(leaks)} (in "
            f"{leaks[min(leaks)]}), or on their patients, directly or through its teachers. That would inflate the "
            "Dice. Start from a model that was not trained on them, or train fold all and evaluate it on other cases."
        )
