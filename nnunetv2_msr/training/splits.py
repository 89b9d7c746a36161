"""Selects a training run's fold, and decides from the model's checkpoints whether it may use splits that leak."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nnunetv2_msr.datasets.patients import FOLD_COUNT, find_patients, merge_copies, read_patients
from nnunetv2_msr.datasets.splits import (
    SPLITS_FILE,
    Split,
    create_splits,
    describe_fold_leak,
    format_split_advice,
    read_splits,
    select_fold,
    write_splits,
)
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.copies import find_preprocessed_copies
from nnunetv2_msr.model.checkpoints import PROGRESS_KEY, mmap_checkpoint
from nnunetv2_msr.model.directory import ModelDirectory


def _is_trained_on(model_directory: ModelDirectory, splits: Sequence[Split]) -> bool:
    for fold, split in enumerate(splits):
        for file in model_directory.get_fold(fold).list_checkpoints():
            with suppress(UserError):  # a damaged checkpoint
                if set(mmap_checkpoint(file)[PROGRESS_KEY]["training_cases"]) == set(split.train):
                    return True
    return False


def _load_splits(
    file: Path, cases: Sequence[str], patients: Mapping[str, str], model_directory: ModelDirectory
) -> list[Split]:
    if not file.exists():
        by_case = create_splits(cases, {case: case for case in cases}) if len(cases) >= FOLD_COUNT else []
        if _is_trained_on(model_directory, by_case):  # preprocessed again after training on nnU-Net's own folds
            return by_case
        try:
            write_splits(file, create_splits(cases, patients))
        except UserError as error:
            raise UserError(f"{error} Pass that flag to `nnUNetv2_msr split -d {file.parent.name}`.") from None
    return read_splits(file)


def read_fold(
    data_directory: Path, cases: Sequence[str], fold: int, model_directory: ModelDirectory, log: Callable[[str], None]
) -> tuple[list[str], list[str]]:
    """Return the training and validation cases. Splits that leak are accepted only for a model started on them."""
    file, dataset = data_directory.with_name(SPLITS_FILE), data_directory.parent.name
    copies = find_preprocessed_copies(data_directory)
    patients = merge_copies(find_patients(cases, None, read_patients(dataset)), copies)
    splits = _load_splits(file, cases, patients, model_directory)
    split = select_fold(file, splits, fold, cases)
    if leak := describe_fold_leak(splits, patients, copies):
        if not (model_directory.get_fold(fold).list_checkpoints() or _is_trained_on(model_directory, splits)):
            raise UserError(f"{leak} {format_split_advice(dataset)}")
        log(f"WARNING: {leak} This model keeps the folds that it was started on, so its validation Dice is too high.")
    if unused := sorted(set(cases) - {*split.train, *split.val}):
        log(f"This fold omits {len(unused)} cases that {file.name} does not name, such as {unused[0]}.")
    log(f"Fold {fold} of {file} has {len(split.train)} training and {len(split.val)} validation cases.")
    return split.train, split.val
