"""Reads, creates and validates cross-validation splits, and detects leaks between their partitions.

Throughout, `patients` maps each case to its patient, and `copies` maps a duplicate case to its original.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from nnunetv2_msr.datasets.patients import FOLD_COUNT, MISREAD_NAMES_ADVICE, describe_patients, find_shared_patients
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.utils.files import read_json, write_json
from nnunetv2_msr.utils.settings import parse_value

SPLITS_FILE = "splits_final.json"


class Split(msgspec.Struct):
    """The cases of one fold, under nnU-Net's keys."""

    train: Annotated[list[str], msgspec.Meta(min_length=1)]
    val: Annotated[list[str], msgspec.Meta(min_length=1)]


def read_splits(file: Path) -> list[Split]:
    return parse_value(read_json(file), list[Split], f"folds in {file}")


def write_splits(file: Path, splits: Sequence[Split]) -> None:
    """Write `file` atomically, because folds and ranks start concurrently."""
    write_json(file, msgspec.to_builtins(splits))


def create_splits(cases: Sequence[str], patients: Mapping[str, str]) -> list[Split]:
    """Create nnU-Net's five folds over patients. With one case per patient, they equal nnU-Net's own."""
    from nnunetv2.utilities.crossval_split import generate_crossval_split  # slow to import

    cases = sorted(cases)
    patient_names = list(dict.fromkeys(patients[case] for case in cases))
    if len(patient_names) < FOLD_COUNT:
        raise UserError(
            f"Five folds need five patients, and there are {describe_patients(cases, patients)}. Copies of a scan "
            f"count as one patient. {MISREAD_NAMES_ADVICE}"
        )

    def select_cases(selected_patients: Collection[str]) -> list[str]:
        return [case for case in cases if patients[case] in selected_patients]

    return [
        Split(select_cases(set(fold["train"])), select_cases(set(fold["val"])))
        for fold in generate_crossval_split(patient_names)
    ]


def describe_invalid_split(split: Split, cases: Collection[str]) -> str | None:
    """Return why `split` cannot be used on `cases`, as the predicate of a sentence, or None."""
    if missing := sorted({*split.train, *split.val}.difference(cases)):
        return f"names {len(missing)} cases that are missing or not preprocessed, such as {missing[0]}."
    if overlap := sorted(set(split.train) & set(split.val)):
        return f"trains and validates on {overlap[0]}. To validate on the training cases, train fold all."
    return None


def select_fold(file: Path, splits: Sequence[Split], fold: int, cases: Collection[str]) -> Split:
    """Return the validated split of `fold`. For a fold that `file` lacks, nnU-Net would draw a random one."""
    if not 0 <= fold < len(splits):
        raise UserError(f"There is no fold {fold}: {file} has folds 0 to {len(splits) - 1}.")
    if problem := describe_invalid_split(splits[fold], cases):
        raise UserError(f"In {file}, fold {fold} {problem}")
    return splits[fold]


def find_splits_files(directories: Sequence[Path]) -> list[Path]:
    return [directory / SPLITS_FILE for directory in directories if (directory / SPLITS_FILE).exists()]


def load_cross_validation(directories: Sequence[Path], patients: Mapping[str, str]) -> list[Split]:
    """Read the splits that `directories` agree on, or create them. No case may be validated in two folds."""
    files = find_splits_files(directories)
    if not files:
        return create_splits(list(patients), patients)
    splits = read_splits(files[0])
    for file in files[1:]:
        if read_splits(file) != splits:
            raise UserError(f"{files[0]} and {file} differ. Delete the outdated one.")
    for fold in range(len(splits)):
        select_fold(files[0], splits, fold, patients)
    if not splits or max(Counter(case for split in splits for case in split.val).values()) > 1:
        raise UserError(f"{files[0]} must have at least one fold, and no case may be validated in two folds.")
    return splits


def describe_fold_leak(splits: Sequence[Split], patients: Mapping[str, str], copies: Mapping[str, str]) -> str | None:
    """Name a training and a validation case of one fold that share a scan or a patient, or return None."""
    originals = {case: copies.get(case, case) for case in patients}
    for groups, relation in ((originals, "copies of one scan"), (patients, "of one patient")):
        for fold, split in enumerate(splits):
            train, val = ([case for case in part if case in patients] for part in (split.train, split.val))
            if pairs := find_shared_patients(sorted(set(train) - set(val)), val, groups):
                return f"Fold {fold} validates on {pairs[0][0]} and trains on {pairs[0][1]}, which are {relation}."
    return None


def describe_test_leak(
    training_cases: Sequence[str], test_cases: Sequence[str], patients: Mapping[str, str]
) -> str | None:
    """Name a test and a training case that share a patient, or return None."""
    if not (pairs := find_shared_patients(training_cases, test_cases, patients)):
        return None
    return (
        f"The test case {pairs[0][0]} and the training case {pairs[0][1]} are of one patient, by their names or "
        f"voxels. Remove one of them. {MISREAD_NAMES_ADVICE}"
    )


def format_split_advice(dataset_name: str) -> str:
    return f"Run `nnUNetv2_msr split -d {dataset_name}` for folds by patient. {MISREAD_NAMES_ADVICE}"
