"""Records the patients of an existing data set, and replaces folds that split one."""

import itertools
import logging
import shutil
from pathlib import Path

from nnunetv2_msr.datasets.patients import (
    describe_patients,
    find_dataset_directories,
    find_patients,
    merge_copies,
    read_patients,
    write_patients,
)
from nnunetv2_msr.datasets.splits import (
    SPLITS_FILE,
    create_splits,
    describe_fold_leak,
    describe_invalid_split,
    find_splits_files,
    read_splits,
    write_splits,
)
from nnunetv2_msr.images.cases import find_raw_cases
from nnunetv2_msr.images.copies import find_copies_within, find_preprocessed_copies

log = logging.getLogger(__name__)


def _back_up_splits(file: Path) -> None:
    backups = (file.with_stem(f"{file.stem}_backup{number}") for number in itertools.count(1))
    backup = shutil.copyfile(file, next(path for path in backups if not path.exists()))
    log.info("The earlier folds are in %s. Models that were trained on them need them to resume or validate.", backup)


def regroup_dataset(dataset: str, pattern: str | None) -> None:
    directories = find_dataset_directories(dataset)
    training, test = ([case for root in directories for case in find_raw_cases(root, part)] for part in ("Tr", "Ts"))
    properties = [file for root in directories for file in root.glob("*/*.pkl")]
    cases = sorted({case.name for case in training} or {file.stem for file in properties})
    copies = find_copies_within(training)
    patients = find_patients([*cases, *(case.name for case in test)], pattern, read_patients(directories[0].name))
    for pairs in (copies, *map(find_preprocessed_copies, sorted({file.parent for file in properties}))):
        patients = merge_copies(patients, pairs)

    files = find_splits_files(directories)
    versions = [read_splits(file) for file in files]
    is_valid = bool(versions) and all(
        splits == versions[0]
        and not any(describe_invalid_split(split, cases) for split in splits)
        and not describe_fold_leak(splits, patients, copies)
        for splits in versions
    )
    if not is_valid:
        folds = create_splits(cases, patients)
        for file in files:
            _back_up_splits(file)
        for file in files or [directories[-1] / SPLITS_FILE]:
            write_splits(file, folds)
    for root in directories:
        write_patients(root, patients, is_declared=pattern is not None)
    outcome = "The folds split no patient, and are kept." if is_valid else "Wrote five folds by patient."
    log.info("%s. %s", describe_patients(cases, patients), outcome)
