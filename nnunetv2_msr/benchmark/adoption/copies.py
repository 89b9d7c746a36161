"""Copies an adopted fold's checkpoint and out-of-fold predictions. A link would let a write reach the original."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nnunetv2_msr.benchmark.adoption.source import DEBUG_FILE
from nnunetv2_msr.images.masks.labels import read_mask
from nnunetv2_msr.images.sources import Source, find_masks_by_case
from nnunetv2_msr.inference.probabilities import PROBABILITY_EXTENSIONS, iterate_class_probabilities
from nnunetv2_msr.model.directory import FINAL_CHECKPOINT, FoldDirectory
from nnunetv2_msr.utils.files import stage_files

# Another device or precision changes a few voxels. The limit is a fraction of the foreground voxels.
MAX_CHANGED_FRACTION = 0.002
PROBABILITY_TOLERANCE = 0.05


def copy_checkpoint(source: FoldDirectory, target: FoldDirectory) -> None:
    with stage_files(target.path, last=FINAL_CHECKPOINT) as staging_directory:
        for name in (FINAL_CHECKPOINT, DEBUG_FILE, source.progress_plot_file.name):
            if (source.path / name).exists():
                shutil.copyfile(source.path / name, staging_directory / name)


def list_prediction_files(
    source: FoldDirectory, cases: Sequence[str], extension: str, *, with_probabilities: bool
) -> list[Path]:
    """Return the fold's summary and its files of `cases`, or nothing if one is missing."""
    suffixes = (extension, *PROBABILITY_EXTENSIONS) if with_probabilities else (extension,)
    files = [
        source.summary_file,
        *(source.validation_directory / (case + suffix) for case in cases for suffix in suffixes),
    ]
    return files if all(file.exists() for file in files) else []


def _is_reproduced(case: str, directories: Sequence[Path], masks: Sequence[Mapping[str, Source]]) -> bool:
    stored, predicted = (read_mask(by_case[case].open()) for by_case in masks)
    max_count = MAX_CHANGED_FRACTION * np.count_nonzero(predicted)  # an empty mask is no evidence
    if stored.shape != predicted.shape or np.count_nonzero(stored != predicted) >= max_count:
        return False
    if not (directories[1] / f"{case}.npz").exists():
        return True
    return all(
        first.shape == second.shape and np.count_nonzero(np.abs(first - second) > PROBABILITY_TOLERANCE) < max_count
        for first, second in zip(*(iterate_class_probabilities(path, case) for path in directories), strict=False)
    )


def are_reproduced(cases: Sequence[str], source: FoldDirectory, target: FoldDirectory) -> bool:
    """Return whether the predictions of `cases` in `source` are those that the final checkpoint gave in `target`.

    They may be of an earlier run, or of `--val_best`, which selects its checkpoint on these very cases.
    """
    directories = [source.validation_directory, target.validation_directory]
    masks = [find_masks_by_case(directory) for directory in directories]
    return all(_is_reproduced(case, directories, masks) for case in cases)


def copy_predictions(files: Sequence[Path], target: FoldDirectory) -> None:
    for file in files:
        shutil.copyfile(file, target.validation_directory / file.name)
